"""Whether one set of runs is worse than another, beyond what chance explains."""

from collections.abc import Sequence
from math import hypot, sqrt
from statistics import NormalDist, fmean, variance
from typing import Literal

from msgspec import Struct

from spanwatch.errors import UserError
from spanwatch.history.views.listing import RunLine

MEASURES = ("success", "steps", "cost_usd", "tool_failure_rate")


class Difference(Struct):
    measure: str
    before: float | None = None
    after: float | None = None
    low: float | None = None  # the interval for after - before
    high: float | None = None
    verdict: Literal["worse", "better", "no clear change", "unknown"] = "unknown"


class Comparison(Struct):
    runs_before: int
    runs_after: int
    confidence: float
    differences: list[Difference]
    worse: bool


def compare(before: Sequence[RunLine], after: Sequence[RunLine], confidence: float, tolerance: float) -> Comparison:
    """The intervals hold all together with `confidence`. Steps and cost may move by the share `tolerance`."""
    for side, runs in (("baseline", before), ("candidate", after)):
        if len(runs) < 2:
            raise UserError(f"the {side} has {len(runs)} closed runs, and a comparison needs at least 2 on each side")
    level = 1 - (1 - confidence) / len(MEASURES) / 2  # Bonferroni, two-sided
    sides = (before, after)
    successes = [(sum(bool(run.succeeded) for run in runs) / len(runs), len(runs)) for runs in sides]
    steps = [[float(run.llm_calls + run.tool_calls) for run in runs] for runs in sides]
    costs = [[run.cost_usd for run in runs if run.cost_usd is not None] for runs in sides]
    failures = _failure_shares(before, after)
    differences = [
        _judged(_of_shares("success", successes[0], successes[1], level), -1, 0),
        _judged(_of_means("steps", steps[0], steps[1], level), 1, tolerance),
        _judged(_of_means("cost_usd", costs[0], costs[1], level), 1, tolerance),
        _judged(_of_shares("tool_failure_rate", failures[0], failures[1], level), 1, 0),
    ]
    worse = any(each.verdict == "worse" for each in differences)
    return Comparison(len(before), len(after), confidence, differences, worse)


def _judged(difference: Difference, bad: int, tolerance: float) -> Difference:
    if difference.low is not None and difference.high is not None:
        margin = tolerance * (difference.before or 0) + 1e-12
        least, most = sorted([bad * difference.low, bad * difference.high])
        difference.verdict = "worse" if least > margin else "better" if most < -margin else "no clear change"
    return difference


def _failure_shares(*sides: Sequence[RunLine]) -> list[tuple[float, float]]:
    """Each side's share of tool calls that failed, and how many independent calls it is worth.

    Failures come in runs. How much they do shows in how seldom two calls of one run differ, against chance.
    """
    totals = [sum(run.tool_calls for run in runs) for runs in sides]
    shares = [sum(run.tool_errors for run in runs) / (calls or 1) for runs, calls in zip(sides, totals, strict=True)]
    pairs = [sum(run.tool_calls * (run.tool_calls - 1) for run in runs) for runs in sides]
    by_chance = sum(share * (1 - share) * count for share, count in zip(shares, pairs, strict=True))
    differing = sum(run.tool_errors * (run.tool_calls - run.tool_errors) for runs in sides for run in runs)
    correlation = max(0.0, 1 - differing / by_chance) if by_chance else 1.0
    return [
        (share, calls**2 / (calls + correlation * count) if calls else 0)
        for share, calls, count in zip(shares, totals, pairs, strict=True)
    ]


def _of_shares(measure: str, first: tuple[float, float], second: tuple[float, float], level: float) -> Difference:
    """Newcombe's interval, from a share and a sample size for each side."""
    (before, before_size), (after, after_size) = first, second
    if not (before_size and after_size):
        return Difference(measure, before if before_size else None, after if after_size else None)
    z = NormalDist().inv_cdf(level)
    (before_low, before_high), (after_low, after_high) = _wilson(*first, z), _wilson(*second, z)
    low = after - before - hypot(after - after_low, before_high - before)
    high = after - before + hypot(after_high - after, before - before_low)
    return Difference(measure, before, after, low, high)


def _wilson(share: float, size: float, z: float) -> tuple[float, float]:
    centre = (share + z * z / (2 * size)) / (1 + z * z / size)
    reach = z * sqrt(share * (1 - share) / size + (z / (2 * size)) ** 2) / (1 + z * z / size)
    return centre - reach, centre + reach


def _of_means(measure: str, first: list[float], second: list[float], level: float) -> Difference:
    """Welch's interval."""
    from scipy.special import stdtrit

    if min(len(first), len(second)) < 2:
        return Difference(measure, fmean(first) if first else None, fmean(second) if second else None)
    before, after = fmean(first), fmean(second)
    one, two = variance(first) / len(first), variance(second) / len(second)
    reach = 0.0
    if weights := one**2 / (len(first) - 1) + two**2 / (len(second) - 1):
        reach = float(stdtrit((one + two) ** 2 / weights, level)) * sqrt(one + two)
    return Difference(measure, before, after, after - before - reach, after - before + reach)
