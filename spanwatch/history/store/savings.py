"""What one run would have saved, had its agent been changed in each of a few ways."""

from collections import defaultdict
from typing import Literal

from spanwatch.detectors.outcome import succeeded
from spanwatch.detectors.run import Call, Summary
from spanwatch.history.store.causes import Layers
from spanwatch.history.store.schema import Sums
from spanwatch.prices import PriceRatios

RESULT_CAP = 2000  # tokens
LEAST_CACHED = 1024  # tokens: providers cache no shorter prompt
CACHE_SECONDS = 300

# Whether a call that is alone in its context finds its prompt cached depends on other runs. So both outcomes are kept,
# under the size of the prompt: what a "lone hit" saves, and what a "lone miss" costs.
Change = Literal["cap", "cache", "lone hit", "lone miss", "repeats", "failures"]
Savings = dict[tuple[Change, str], Sums]  # by change, and the tool or size that it concerns


def savings(run: Summary, contexts: list[list[Layers]]) -> Savings:
    saved: Savings = defaultdict(Sums)
    fingerprints = [call.fingerprint for call in run.calls if call.fingerprint]
    has_repeats = len(set(fingerprints)) < len(fingerprints)
    for context in contexts:
        _cap_results(context, saved)
        _cache_prompt(context, run.price_ratios or {}, saved)
        if has_repeats:
            _skip_repeats(context, saved)
    if run.price_ratios is not None and not succeeded(run):
        totals = run.totals
        saved["failures", ""] = Sums(totals.input_tokens, 0, totals.cost_usd or 0.0, totals.output_tokens, calls=1)
    return saved


def _cap_results(context: list[Layers], saved: Savings) -> None:
    for turn in context:
        for tool, tokens in turn.results:
            if tokens > RESULT_CAP and tool.count == 1:
                saving = saved["cap", tool.name]
                saving.add_input(turn.lifetime, tokens - RESULT_CAP)
                saving.calls += 1


def _cache_prompt(context: list[Layers], ratios: dict[str, PriceRatios], saved: Savings) -> None:
    if context[0].prompt < LEAST_CACHED:
        return
    if any(turn.call.cached_input_tokens or turn.call.cache_write_tokens for turn in context):
        return
    last_used: dict[str, float] = {}  # each model has a cache of its own
    for turn in context:
        call = turn.call
        ratio = ratios.get(call.name)
        if ratio is None or ratio.cache_read >= 1 or turn.prompt < LEAST_CACHED:
            continue
        now = turn.prompt * turn.plain_price
        hit, miss = now * (1 - ratio.cache_read), now * (ratio.cache_write - 1)
        if len(context) == 1:
            size = f"{float(f'{turn.prompt:.2g}'):.0f}"
            _count(saved["lone hit", size], 1, turn.prompt, hit)
            _count(saved["lone miss", size], 1, turn.prompt, miss)
        else:
            misses = call.name not in last_used or call.start - last_used[call.name] > CACHE_SECONDS
            usd = (call.count - misses) * hit - misses * miss
            _count(saved["cache", ""], call.count, turn.prompt * call.count, usd)
        last_used[call.name] = call.start if call.count == 1 else call.end


def _count(saving: Sums, calls: int, tokens: float, usd: float) -> None:
    saving.calls += calls
    saving.input_tokens += tokens
    saving.cost += usd


def _skip_repeats(context: list[Layers], saved: Savings) -> None:
    """A repeat's result is gone from all later calls. A turn of nothing but repeats is gone as a whole."""
    seen: set[tuple[str, int]] = set()
    gone: dict[str, float] = {}  # tokens that are no longer in the context, by tool
    for at, turn in enumerate(context):
        if not turn.kept:
            seen, gone = set(), {}
        repeats = [(tool, tokens) for tool, tokens in turn.results if _is_repeat(tool, seen)]
        is_skipped = bool(repeats) and len(repeats) == len(turn.results) and at > 0
        if not (repeats or gone):
            continue
        gone = {name: tokens * turn.kept for name, tokens in gone.items()}
        if is_skipped:
            # The call that asked for the repeats gives this one's reply instead.
            name = repeats[0][0].name
            _save_input(turn, saved["repeats", name])
            _save_output(context[at - 1], saved["repeats", name])
            gone[name] = gone.get(name, 0) + sum(turn.others.values())
        else:
            for name, tokens in gone.items():
                saved["repeats", name].add_input(turn.older_token(), tokens)
        for tool, tokens in repeats:
            _count(saved["repeats", tool.name], 1, 0, tool.cost_usd or 0)
            gone[tool.name] = gone.get(tool.name, 0) + tokens
            if not is_skipped:
                saved["repeats", tool.name].add_input(turn.new_token(), tokens)
    _skip_last_call(context[-1], seen, sum(gone.values()), saved)


def _skip_last_call(last: Layers, seen: set[tuple[str, int]], gone: float, saved: Savings) -> None:
    """A run that is stopped in a loop ends on repeats that no model call reads."""
    repeats = [tool for tool in last.unread if _is_repeat(tool, seen)]
    for tool in repeats:
        _count(saved["repeats", tool.name], 1, 0, tool.cost_usd or 0)
    if repeats and len(repeats) == len(last.unread) and last.call.count == 1:
        saving = saved["repeats", repeats[0].name]
        _save_output(last, saving)
        # The gone tokens are saved already. The rest are taken to cost the call's mean.
        _save_input(last, saving, max(1 - gone / last.call.input_tokens, 0))


def _is_repeat(tool: Call, seen: set[tuple[str, int]]) -> bool:
    """Whether the call is among those seen, which it then joins."""
    is_repeat = (tool.name, tool.fingerprint) in seen
    if tool.fingerprint:
        seen.add((tool.name, tool.fingerprint))
    return is_repeat


def _save_input(turn: Layers, saving: Sums, share: float = 1.0) -> None:
    call = turn.call
    usd = (call.cost_usd or 0) - call.output_tokens * turn.output_price
    _count(saving, 0, share * call.input_tokens / call.count, share * usd / call.count)


def _save_output(turn: Layers, saving: Sums) -> None:
    tokens = turn.call.output_tokens / turn.call.count
    saving.output_tokens += tokens
    saving.cost += tokens * turn.output_price
