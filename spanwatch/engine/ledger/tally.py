"""Arithmetic on calls."""

from collections import Counter
from collections.abc import Iterable
from math import log

from msgspec.structs import replace

from spanwatch.detectors.run import Call, Timings, Totals
from spanwatch.engine.ledger.merge import Entry

WHOLE_CALLS = 100
NAMES = 100
TIME_STEP = 1.02  # summed calls keep their times in steps of this ratio


def count(totals: Totals, call: Call | Entry, sign: int = 1) -> None:
    kind = call.kind
    if kind == "tool":
        totals.tool_calls += sign * call.count
        if call.failed:
            totals.tool_errors += sign * call.failed
    elif kind == "model":
        totals.llm_calls += sign * call.count
        if call.truncated:
            totals.truncated_calls += sign * call.truncated
    if call.empty:
        totals.empty_results += sign * call.empty
    if call.input_tokens or call.output_tokens:
        totals.input_tokens += sign * call.input_tokens
        totals.cached_input_tokens += sign * call.cached_input_tokens
        totals.output_tokens += sign * call.output_tokens
        if call.cost_usd is None:
            totals.unpriced_calls += sign * call.count
    elif kind == "model" and call.cost_usd is None:
        totals.uncounted_calls += sign * (call.count - call.failed)
    if call.cost_usd is not None:
        totals.cost_usd = (totals.cost_usd or 0.0) + sign * call.cost_usd


def total(calls: Iterable[Call | Entry]) -> Totals:
    totals = Totals()
    for call in calls:
        count(totals, call)
    return totals


def condense(calls: list[Call]) -> list[Call]:
    """The same totals in bounded space: the first calls whole, and the rest summed by name."""
    sums: dict[tuple[str, str, bool, bool], list[Call]] = {}
    for call in calls[WHOLE_CALLS:]:
        # Priced and unpriced calls stay apart, and so do those without usage, which count as neither.
        key = call.kind, call.name, call.cost_usd is None, not (call.input_tokens or call.output_tokens)
        if key not in sums and len(sums) >= NAMES:
            key = key[0], "(other)", key[2], key[3]
        sums.setdefault(key, []).append(call)
    return calls[:WHOLE_CALLS] + [_sum(key[1], alike) for key, alike in sums.items()]


def _sum(name: str, calls: list[Call]) -> Call:
    if len(calls) == 1:
        return replace(calls[0], name=name)
    return Call(
        calls[0].kind,
        name,
        calls[0].start,
        calls[0].start + sum([call.end - call.start for call in calls]),
        sum([call.input_tokens for call in calls]),
        sum([call.cached_input_tokens for call in calls]),
        sum([call.output_tokens for call in calls]),
        None if calls[0].cost_usd is None else sum([call.cost_usd or 0.0 for call in calls]),
        sum([call.failed for call in calls]),
        sum([call.empty for call in calls]),
        sum([call.truncated for call in calls]),
        count=sum([call.count for call in calls]),
        inferred=calls[0].inferred,
        timings=Timings(
            _rounded(seconds for call in calls for seconds in call.durations()),
            _rounded(seconds for call in calls for seconds in call.first_token_times()),
        ),
        cache_write_tokens=sum([call.cache_write_tokens for call in calls]),
        caller=calls[0].caller,
        result_size=sum([call.result_size or 0 for call in calls]) or None,
    )


def _rounded(times: Iterable[float]) -> tuple[tuple[float, int], ...]:
    counted: Counter[float] = Counter()
    for seconds, calls in Counter(times).items():
        counted[TIME_STEP ** round(log(seconds, TIME_STEP)) if seconds > 0 else 0.0] += calls
    return tuple(sorted(counted.items()))
