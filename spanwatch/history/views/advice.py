"""Changes that would have saved each agent money, each with its figure and its method."""

from collections import defaultdict
from collections.abc import Iterator
from math import exp
from typing import Literal

from msgspec import Struct

from spanwatch.common.figures import money, number, percent, short
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.savings import CACHE_SECONDS, RESULT_CAP, Change
from spanwatch.history.store.schema import get_mark
from spanwatch.history.views.query import Window
from spanwatch.history.views.sums import TOTALS, Sums, start_of, total, usage, within

LEAST_SHARE = 0.02  # of the agent's cost
LEAST_USD = 0.01
ALIKE = 1.25  # prompts whose sizes are within this ratio are taken to begin with the same text

AdviceKind = Literal["cap", "cache", "repeats", "failures"]
Stored = dict[tuple[str, int], Sums]  # by name and period

METHODS: dict[AdviceKind, str] = {
    "cap": "A result's tokens are the growth of the next call's input. Those past the cap are priced in each call that "
    "read them, at that call's cache rates. The agent is assumed to make the same calls.",
    "cache": "The fixed prompt is the input of a context's first call, and no call in these contexts reported cache "
    "use. It is priced as a cache write, and then as a read in calls within five minutes of the one before. Runs of "
    "one call share a cache if their prompts are alike in size.",
    "repeats": "A repeat has the same arguments and result as a call that is still in the same context. The figure is "
    "its own price, its result in each later call, and each model call that asked for nothing else.",
    "failures": "This is the whole cost of runs that were killed, whose root span failed, or whose outcome was bad. "
    "A run with no outcome counts if it ended unfinished.",
}


class Advice(Struct):
    agent: str
    kind: AdviceKind
    tool: str | None  # the one to cap, or the one whose repeats cost most
    summary: str
    saved_usd: float | None  # None when the agent's calls have no price
    saved_tokens: int  # none for a cache, which only makes them cheaper
    agent_cost_usd: float | None
    share: float  # of the agent's cost, or of its tokens if it has none
    method: str


class AdviceList(Struct):
    since: float
    advice: list[Advice]  # largest first. Two for one agent may count the same tokens


def advice(db: Database, window: Window) -> AdviceList:
    caps, caches, hits, misses, repeats, failures = (
        _stored(db, window, change) for change in ("cap", "cache", "lone hit", "lone miss", "repeats", "failures")
    )
    folded = get_mark(db, "folded")
    found = []
    for agent, whole in usage(db, window, "run", "agent").items():
        lone = _shared_between_runs(hits[agent], misses[agent], folded)
        pieces = [
            *_capping(_by_name(caps[agent])),
            *_caching(total([*caches[agent].values(), lone])),
            *_skipping(_by_name(repeats[agent])),
            *_failing(total(failures[agent].values()), whole),
        ]
        found += [each for piece in pieces if (each := _worded(agent, piece, whole))]
    found.sort(key=lambda each: (-(each.saved_usd or 0), -each.saved_tokens, each.agent, each.summary))
    return AdviceList(start_of(db, window), found)


class _Piece(Struct):
    kind: AdviceKind
    saved: Sums
    before: str  # the words before the figure
    after: str
    tool: str | None = None


def _stored(db: Database, window: Window, change: Change) -> dict[str, Stored]:
    condition, values = within(db, window)
    query = f"SELECT agent, name, period, {TOTALS} FROM usage WHERE facet = ? AND {condition} GROUP BY 1, 2, 3"
    by_agent: dict[str, Stored] = defaultdict(dict)
    for agent, name, period, *columns in db.execute(query, [change, *values]):
        if (sums := Sums(*columns)).calls:  # else its runs were taken out again
            by_agent[agent][name, period] = sums
    return by_agent


def _by_name(stored: Stored) -> dict[str, Sums]:
    by_name: dict[str, Sums] = defaultdict(Sums)
    for (name, _), sums in stored.items():
        by_name[name] = by_name[name].plus(sums)
    return by_name


def _capping(by_tool: dict[str, Sums]) -> Iterator[_Piece]:
    for tool, sums in by_tool.items():
        before = f"Capping {tool} at {number(RESULT_CAP)} tokens would have saved"
        yield _Piece("cap", sums, before, f"Results over the cap: {number(sums.calls)}.", tool)


def _caching(sums: Sums) -> Iterator[_Piece]:
    if sums.cost > 0:
        before = f"Caching the fixed prompt of about {short(sums.input_tokens / sums.calls)} tokens would have saved"
        after = f"Calls that read it uncached: {number(sums.calls)}."
        yield _Piece("cache", sums._replace(input_tokens=0), before, after)


def _skipping(by_tool: dict[str, Sums]) -> Iterator[_Piece]:
    if by_tool:
        sums = total(by_tool.values())
        tool = max(by_tool, key=lambda name: (by_tool[name].cost, by_tool[name].input_tokens))
        after = f"Repeats: {number(sums.calls)}. The repeats of {tool} cost the most."
        yield _Piece("repeats", sums, "Not repeating tool calls would have saved", after, tool)


def _failing(sums: Sums, whole: Sums) -> Iterator[_Piece]:
    if sums.calls:
        after = f"Failed runs: {number(sums.calls)} of {number(whole.runs)}."
        yield _Piece("failures", sums, "Runs that failed spent", after)


def _shared_between_runs(hits: Stored, misses: Stored, folded: float) -> Sums:
    """What a cache saves the calls that are alone in their contexts, if most have prompts of about one size."""
    calls = {int(size): sums.calls for size, sums in _by_name(hits).items()}
    alike = {least: sum(calls[size] for size in calls if least <= size <= least * ALIKE) for least in calls}
    shared = max(sorted(alike), key=alike.__getitem__, default=0)
    if not shared or alike[shared] < sum(calls.values()) / 2:
        return Sums()
    chosen = {key: sums for key, sums in hits.items() if shared <= int(key[0]) <= shared * ALIKE}
    in_period: dict[int, float] = defaultdict(float)
    for (_, period), sums in chosen.items():
        in_period[period] += sums.calls
    parts = []
    for (size, period), sums in chosen.items():
        # The chance that another call came just before, if they come at random within the period.
        warm = 1 - exp(-(in_period[period] - 1) * CACHE_SECONDS / (DAY if period < folded else HOUR))
        saved = warm * sums.cost - (1 - warm) * misses[size, period].cost
        parts.append(sums._replace(cost=saved * shared / int(size), input_tokens=sums.calls * shared))
    return total(parts)


def _worded(agent: str, piece: _Piece, whole: Sums) -> Advice | None:
    """None if it is too small to be worth a change."""
    tokens, all_tokens = (sums.input_tokens + sums.output_tokens for sums in (piece.saved, whole))
    if whole.usd:
        usd, share = piece.saved.cost, piece.saved.cost / whole.usd
        figure = f"{money(usd)} of {money(whole.usd)}"
    else:
        usd, share = None, tokens / (all_tokens or 1)
        figure = f"{short(tokens)} of {short(all_tokens)} tokens"
    if share < LEAST_SHARE or (usd is not None and usd < LEAST_USD):
        return None
    summary = f"{piece.before} {figure} ({percent(share)}). {piece.after}"
    return Advice(agent, piece.kind, piece.tool, summary, usd, round(tokens), whole.usd, share, METHODS[piece.kind])
