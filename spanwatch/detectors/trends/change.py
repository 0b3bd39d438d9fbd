"""A sign that has got worse, from when that is found until it is over."""

from typing import Literal

from msgspec import Struct

from spanwatch.detectors.base import WEEK
from spanwatch.detectors.trends.samples import BLOCK, Labels, Reading, Sign, Tally, thinned
from spanwatch.detectors.trends.trend import ODDS, Trend

Ending = Literal["", "recovered", "lasted", "accepted"]

NOTABLE = 1.25  # a factor of growth that people would notice
GONE = 15  # a release has been taken back once this many of its samples are overdue
# Recovery is tested against no more than this, so that a change which is only half undone is not over.
HIGHEST_SHARE, HIGHEST_LEASTS = 0.3, 2.0
REFRESH_SECONDS = 300


class Change(Struct, array_like=True):
    sign: str  # the one whose test found it
    subject: str
    number: int  # a subject that gets worse again has a second change
    since: float
    before: dict[str, Tally]  # for each sign of its family
    after: dict[str, Tally]
    cause: Labels = {}
    released: bool = False  # the cause is a release, and `after` has only its samples
    others: int = 0  # the samples that are not that release's
    missed: int = 0  # those of them since its last
    series: dict[str, list[Tally]] = {}  # `after`, over time
    score: float = ODDS  # it is over when this is down to zero
    said_at: float = 0.0
    said_samples: int = 0
    ending: Ending = ""
    bound: float = 0.0  # the share that it has passed, if it is bad whatever came before

    @property
    def samples(self) -> int:
        return self.after[self.sign].samples

    @property
    def reach(self) -> float:
        """The share of all samples that it affects."""
        return self.samples / (self.samples + self.others)

    def growth(self, name: str) -> float:
        """The factor by which a sign of its family has grown, or 0 if that is not known."""
        before = self.before[name].average if name in self.before else 0.0
        return self.after[name].average / before if before > 0 else 0.0

    def averages(self, sign: Sign) -> tuple[float, float]:
        """Before and after."""
        return self.before[sign.name].average, self.after[sign.name].average

    def follow(self, trend: Trend, now: float, readings: list[Reading], labels: Labels, weight: float) -> None:
        affected = not self.released or self.cause.items() <= labels.items()
        for sign, value, amount in readings:
            if affected and sign.name in self.after:
                self._add(sign.name, now, value, amount, weight)
            if sign.name == self.sign:
                self.others += not affected
                self.missed = 0 if affected else self.missed + 1
                if affected or self.missed * self.samples > GONE * (self.samples + self.others - self.missed):
                    self._weigh(trend, sign, value, weight, affected)
        if self.score <= 0:
            self.ending = "recovered"
        elif now - self.since >= WEEK:
            self.ending = "lasted"

    def _add(self, name: str, now: float, value: float, amount: float, weight: float) -> None:
        self.after[name].add(now, value, amount, weight)
        series = self.series[name]
        if len(series) == 1 or series[-1].samples >= BLOCK:
            series = self.series[name] = [*thinned(series), Tally(now)]
        series[-1].add(now, value, amount, weight)

    def _weigh(self, trend: Trend, sign: Sign, value: float, weight: float, affected: bool) -> None:
        low, worse = trend.range_above(sign, self.before[sign.name], 0.0)
        if self.bound:  # half way between the two, the evidence is even
            low, worse = self.bound * (1 - HIGHEST_SHARE), self.bound + HIGHEST_SHARE * min(self.bound, 1 - self.bound)
        if sign.unit == "share":
            highest = low + HIGHEST_SHARE * (1 - low)
        elif sign.hours and affected:  # its cause is still there, so a dip is more likely to be wander
            highest = worse
        else:
            highest = low + HIGHEST_LEASTS * (worse - low)
        high = max(worse, min(self.after[sign.name].mean, highest))
        self.score = min(self.score + weight * trend.bounded_evidence(sign, value, low, high), ODDS)

    def has_news(self, now: float) -> bool:
        """It is over, or else it plainly still holds and its figures are due again."""
        is_due = not 0 <= now - self.said_at < REFRESH_SECONDS or self.samples >= 2 * self.said_samples
        return bool(self.ending) or (is_due and self.score == ODDS)
