"""Changes that would have saved each agent money, each with its figure and its method."""

from collections import defaultdict
from functools import partial
from math import exp
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.common.figures import money, number, percent, short
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.savings import CACHE_SECONDS, RESULT_CAP
from spanwatch.history.store.schema import Sums, get_mark, total
from spanwatch.history.views.query import Window
from spanwatch.history.views.sums import within

LEAST_SHARE = 0.02  # of the agent's cost
LEAST_USD = 0.01
ALIKE = 1.25  # prompts whose sizes are within this ratio are taken to begin with the same text

AdviceKind = Literal["cap", "cache", "repeats", "failures"]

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
    period, folded = within(db, window), get_mark(db, "folded")
    caps, caches, repeats, failures = map(period.of_agents, ("cap", "cache", "repeats", "failures"))
    hits, misses = (period.of_agents(change, "name || ' ' || period") for change in ("lone hit", "lone miss"))
    found = []
    for agent, whole in period.usage("run", "agent").items():
        suggest = partial(_worded, agent, whole)
        for tool, sums in caps[agent].items():
            before = f"Capping {tool} at {number(RESULT_CAP)} tokens would have saved"
            found.append(suggest("cap", sums, before, f"Results over the cap: {number(sums.calls)}.", tool))
        sums = total([*caches[agent].values(), _shared_between_runs(hits[agent], misses[agent], folded)])
        if sums.cost > 0:
            size = short(sums.input_tokens / sums.calls)
            before = f"Caching the fixed prompt of about {size} tokens would have saved"
            after = f"Calls that read it uncached: {number(sums.calls)}."
            found.append(suggest("cache", replace(sums, input_tokens=0), before, after))
        if by_tool := repeats[agent]:
            sums = total(by_tool.values())
            tool = max(by_tool, key=lambda name: (by_tool[name].cost, by_tool[name].input_tokens))
            after = f"Repeats: {number(sums.calls)}. The repeats of {tool} cost the most."
            found.append(suggest("repeats", sums, "Not repeating tool calls would have saved", after, tool))
        for sums in failures[agent].values():
            after = f"Failed runs: {number(sums.calls)} of {number(whole.runs)}."
            found.append(suggest("failures", sums, "Runs that failed spent", after))
    worthwhile = sorted(
        filter(None, found), key=lambda each: (-(each.saved_usd or 0), -each.saved_tokens, each.agent, each.summary)
    )
    return AdviceList(period.since, worthwhile)


def _shared_between_runs(hits: dict[str, Sums], misses: dict[str, Sums], folded: float) -> Sums:
    """What a cache saves the calls that are alone in their contexts, if most have prompts of about one size.

    Each key is a prompt's size and a period.
    """
    rows = [(int(key.split()[0]), int(key.split()[1]), hits[key], misses[key]) for key in hits]
    calls: dict[int, float] = defaultdict(float)
    for size, _, hit, _ in rows:
        calls[size] += hit.calls
    alike = {least: sum(calls[size] for size in calls if least <= size <= least * ALIKE) for least in calls}
    shared = max(sorted(alike), key=alike.__getitem__, default=0)
    if not shared or alike[shared] < sum(calls.values()) / 2:
        return Sums()
    rows = [row for row in rows if shared <= row[0] <= shared * ALIKE]
    in_period: dict[int, float] = defaultdict(float)
    for _, period, hit, _ in rows:
        in_period[period] += hit.calls
    saved = Sums(input_tokens=alike[shared] * shared, calls=alike[shared])
    for size, period, hit, miss in rows:
        # The chance that another call came just before, if they come at random within the period.
        warm = 1 - exp(-(in_period[period] - 1) * CACHE_SECONDS / (DAY if period < folded else HOUR))
        saved.cost += (warm * hit.cost - (1 - warm) * miss.cost) * shared / size
    return saved


def _worded(
    agent: str, whole: Sums, kind: AdviceKind, saved: Sums, before: str, after: str, tool: str | None = None
) -> Advice | None:
    """`before` and `after` are the words around the figure. None if it is too small to be worth a change."""
    tokens, all_tokens = (sums.input_tokens + sums.output_tokens for sums in (saved, whole))
    if whole.usd:
        usd, share = saved.cost, saved.cost / whole.usd
        figure = f"{money(usd)} of {money(whole.usd)}"
    else:
        usd, share = None, tokens / (all_tokens or 1)
        figure = f"{short(tokens)} of {short(all_tokens)} tokens"
    if share < LEAST_SHARE or (usd is not None and usd < LEAST_USD):
        return None
    summary = f"{before} {figure} ({percent(share)}). {after}"
    return Advice(agent, kind, tool, summary, usd, round(tokens), whole.usd, share, METHODS[kind])
