"""Whether one set of runs is worse than another, beyond what chance explains."""

from collections.abc import Collection, Mapping, Sequence
from math import hypot, sqrt
from statistics import NormalDist, fmean, variance
from typing import Literal, NamedTuple

from msgspec import Struct

from spanwatch.common.errors import UserError
from spanwatch.history.views.listing import RunLine

CONFIDENCE, TOLERANCE = 0.95, 0.05


class Sample(NamedTuple):
    mean: float
    size: float
    variance: float | None = None  # a share needs none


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
    sides = (before, after)
    pairs = {
        "success": [Sample(fmean(bool(run.succeeded) for run in runs), len(runs)) for runs in sides],
        "steps": [_sample([float(run.llm_calls + run.tool_calls) for run in runs]) for runs in sides],
        "cost_usd": [_sample([run.cost_usd for run in runs if run.cost_usd is not None]) for runs in sides],
        "tool_failure_rate": _failure_shares(before, after),
    }
    differences = compare_samples(pairs, ("success", "tool_failure_rate"), confidence, tolerance)
    worse = any(each.verdict == "worse" for each in differences)
    return Comparison(len(before), len(after), confidence, differences, worse)


def compare_samples(
    pairs: Mapping[str, Sequence[Sample]],
    shares: Collection[str],
    confidence: float = CONFIDENCE,
    tolerance: float = TOLERANCE,
) -> list[Difference]:
    """Each measure has a sample before and one after. Those named in `shares` are shares, and the rest means."""
    level = 1 - (1 - confidence) / len(pairs) / 2  # Bonferroni, two-sided
    differences = []
    for measure, (before, after) in pairs.items():
        difference = Difference(measure, before.mean if before.size else None, after.mean if after.size else None)
        interval = _of_shares if measure in shares else _of_means
        if before.size and after.size and (ends := interval(before, after, level)):
            difference.low, difference.high = ends
            least, most = sorted(-end if measure == "success" else end for end in ends)  # of the harm
            margin = (0.0 if measure in shares else tolerance * before.mean) + 1e-12
            difference.verdict = "no clear change"
            if least > margin or most < -margin:
                difference.verdict = "worse" if least > margin else "better"
        differences.append(difference)
    return differences


def _sample(values: list[float]) -> Sample:
    return Sample(fmean(values or [0]), len(values), variance(values) if len(values) > 1 else None)


def _failure_shares(*sides: Sequence[RunLine]) -> list[Sample]:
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
        Sample(share, calls**2 / (calls + correlation * count) if calls else 0)
        for share, calls, count in zip(shares, totals, pairs, strict=True)
    ]


def _of_shares(first: Sample, second: Sample, level: float) -> tuple[float, float] | None:
    """Newcombe's interval."""
    z, before, after = NormalDist().inv_cdf(level), first.mean, second.mean
    (before_low, before_high), (after_low, after_high) = _wilson(before, first.size, z), _wilson(after, second.size, z)
    low = after - before - hypot(after - after_low, before_high - before)
    high = after - before + hypot(after_high - after, before - before_low)
    return low, high


def _wilson(share: float, size: float, z: float) -> tuple[float, float]:
    centre = (share + z * z / (2 * size)) / (1 + z * z / size)
    reach = z * sqrt(share * (1 - share) / size + (z / (2 * size)) ** 2) / (1 + z * z / size)
    return centre - reach, centre + reach


def _of_means(first: Sample, second: Sample, level: float) -> tuple[float, float] | None:
    """Welch's interval."""
    from scipy.special import stdtrit

    if first.variance is None or second.variance is None:
        return None
    one, two = first.variance / first.size, second.variance / second.size
    reach = 0.0
    if weights := one * one / (first.size - 1) + two * two / (second.size - 1):
        reach = float(stdtrit((one + two) * (one + two) / weights, level)) * sqrt(one + two)
    return second.mean - first.mean - reach, second.mean - first.mean + reach
