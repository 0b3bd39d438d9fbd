"""Puts a change into words, and draws its chart."""

from datetime import UTC, datetime
from math import exp, sqrt

from spanwatch.common.figures import measure, money, percent
from spanwatch.detectors.base import DAY, HOUR
from spanwatch.detectors.finding import NEW_NORMAL_TITLE, Chart, Finding
from spanwatch.detectors.trends.change import Change, Ending
from spanwatch.detectors.trends.samples import BLOCK, Sign, Tally, ended_by, named, summed
from spanwatch.detectors.trends.trend import WANDERS, Trend

POINTS = 20  # of a chart, on each side of the change
CONTEXT = 3  # a chart shows this many times as long before the change as after it
RANGE_SPREADS = 2  # chance moves a point by up to this many standard deviations
_WHY_NORMAL = {
    "lasted": " It has lasted a week, so this is now what is usual.",
    "accepted": " An operator has accepted this as what is usual.",
}


def closing(ending: Ending, subject: str, what: str, summary: str, chart: Chart | None) -> Finding:
    """The all-clear of a change in `what`."""
    title = f"{NEW_NORMAL_TITLE if ending in _WHY_NORMAL else 'Back to normal'}: {what}"
    return Finding(summary + _WHY_NORMAL.get(ending, ""), subject=subject, title=title, chart=chart, resolved=True)


def moment(time: float, now: float) -> str:
    """Such as "at 10:02 UTC", with the day if that is not today."""
    then = datetime.fromtimestamp(min(max(time, 0), 2.5e11), UTC)
    day = "" if time // DAY == now // DAY else f"on {then.day} {then:%b} "
    return f"{day}at {then:%H:%M} UTC"


def since(time: float, now: float) -> str:
    return "since " + moment(time, now).partition(" ")[2]


def grown(factor: float) -> str:
    if factor < 1.85:
        return f"risen by {factor - 1:.0%}"
    if abs(factor - 2) < 0.2 or abs(factor - 3) < 0.25:
        return "doubled" if factor < 2.5 else "tripled"
    return f"risen {factor:,.{1 if factor < 9.95 else 0}f}-fold"


def rounded(estimate: float) -> float:
    return float(f"{estimate:.2g}")


def about(usd: float) -> str:
    return "about " + money(rounded(usd)).removesuffix(".00")


def figures(sign: Sign, change: Change, form: str = "{before} → {after}") -> str:
    before, after = (measure(average, sign.unit) for average in change.averages(sign))
    return form.format(before=before, after=f"{after} of {sign.sample}s" if sign.unit == "share" else after)


def opening(sign: Sign, change: Change, now: float) -> str:
    """Before and after, since when, and the cause."""
    if change.bound:
        after = percent(change.after[sign.name].average)
        return f"{after} of {sign.sample}s {since(change.since, now)}, above its ceiling of {percent(change.bound)}."
    if change.released:
        canary = f", which has {change.reach:.0%} of the traffic" if change.reach < 0.9 else ""
        return f"{figures(sign, change)} since {named(change.cause)} appeared {moment(change.since, now)}{canary}."
    cause = f", mostly with {named(change.cause)}" if change.cause else ""
    return f"{figures(sign, change)} {since(change.since, now)}{cause}."


def more_a_day(extra_usd: float, trend: Trend, change: Change, now: float) -> tuple[str, float]:
    """What it comes to if each affected run costs that much more, at the agent's pace over the past week."""
    whole = summed(trend.blocks)
    usd = extra_usd * change.reach * whole.samples * DAY / max(now - whole.start, 1.0)
    return f", {'at this pace ' if now - whole.start < HOUR else ''}{about(usd)} more a day", usd


def chart(sign: Sign, trend: Trend, change: Change, now: float) -> Chart:
    usual, earlier = change.before[sign.name], ended_by(trend.blocks, change.since)
    recent = sum(block.start >= change.since - CONTEXT * (now - change.since) for block in earlier)
    before = _points(earlier[-max(recent, POINTS // 2) :] or [usual])
    # Chance moves the smallest point most.
    samples = max(min(point.samples for point in before), 1)
    variance = max(usual.mean, 1 / samples) * (1 - usual.mean) if sign.unit == "share" else trend.variance
    reach = WANDERS * trend.wander.size + RANGE_SPREADS * sqrt(variance / samples)
    if sign.unit in ("share", "score"):
        low, high = usual.average - reach, usual.average + reach
    else:
        low, high = usual.average / exp(reach), usual.average * exp(reach)
    if sign.unit == "share":
        low, high = (0.0, change.bound) if change.bound else (max(low, 0.0), min(high, 1.0))
    points = [(each.middle, each.average) for each in (*before, *_points(change.series[sign.name]))]
    return Chart(sign.label, sign.unit, points, low, high, change.since)


def _points(blocks: list[Tally]) -> list[Tally]:
    enough = max(BLOCK, sum(block.samples for block in blocks) / POINTS)
    points: list[Tally] = []
    for block in blocks:
        if points and (points[-1].samples < enough or block.samples < BLOCK):
            points[-1] = points[-1].plus(block)
        else:
            points.append(block)
    return points
