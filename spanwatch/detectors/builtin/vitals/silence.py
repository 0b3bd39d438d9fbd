"""Notices when a steady agent's runs stop coming."""

from math import sqrt
from statistics import median

from msgspec import Struct

from spanwatch.common.figures import duration, number
from spanwatch.detectors.base import DAY, HOUR, WEEK
from spanwatch.detectors.finding import Chart, Finding
from spanwatch.detectors.run import Fleet
from spanwatch.detectors.trends.change import Ending
from spanwatch.detectors.trends.samples import LONGEST_NAME
from spanwatch.detectors.trends.wording import closing, since

SUBJECT = "silence"
OVERDUE = 15  # runs
OVERDUE_AN_HOUR, LONG_HOURS = 10, 8  # and more for each hour of the gap, since traffic wanders
QUARTER, QUARTERS = HOUR / 4, 7
GROWTH = 1.3
USUAL_GROWTH = 1.35  # the quieter hour of a quieter day is below the usual
SHORTEST = 600.0  # seconds: a restart is no silence
BEYOND_PRECEDENT = 1.7  # a gap must be this many times one that the agent has had twice before
MOST_GAPS = 8
LOOKS = 8  # before `OVERDUE` runs are overdue
SOONEST_LOOK = 60.0
HOURS_A_DAY, DAYS = 24, 7
CHART_HOURS = 48


class Pulse(Struct, array_like=True):
    first: float = 0.0
    last: float = 0.0
    hours: dict[int, int] = {}  # runs, by the number of the hour
    quarters: list[int] = []  # runs in the quarters of an hour up to the last
    overdue: float = 0.0  # the runs that would be usual since the last
    heard_until: float = 0.0
    gaps: list[tuple[float, float]] = []  # the longest: their overdue runs, and when they ended
    silent: bool = False
    excused: bool = False  # this silence is the new normal

    def beat(self, fleet: Fleet) -> list[Finding]:
        """A run has ended."""
        now, hour = fleet.now, int(fleet.now // HOUR)
        findings = []
        if self.silent:
            findings.append(self._end(fleet, "recovered", f"They stopped for {duration(now - self.last)}."))
        if self.overdue:
            recent = [gap for gap in self.gaps if gap[1] > now - 2 * WEEK]
            self.gaps = sorted([*recent, (self.overdue, now)], reverse=True)[:MOST_GAPS]
            self.overdue, self.excused = 0.0, False
        if (passed := int(now // QUARTER - self.last // QUARTER)) > 0 or not self.quarters:
            self.first = self.first or now
            self.quarters = [*self.quarters, *[0] * min(passed or 1, QUARTERS)][-QUARTERS:]
        if hour not in self.hours:
            self.hours = {each: runs for each, runs in self.hours.items() if 0 < hour - each <= HOURS_A_DAY * DAYS + 1}
            self.hours[hour] = 0
        self.hours[hour] += 1
        self.quarters[-1] += 1
        self.last = now
        return findings

    def patience(self, now: float) -> float:
        """Seconds until it should listen again."""
        if self.silent or self.excused or now - self.last > DAY:
            return DAY
        return max(OVERDUE / LOOKS / pace, SOONEST_LOOK) if (pace := self._pace()) else DAY

    def listen(self, fleet: Fleet) -> list[Finding]:
        now = fleet.now
        # If we were away or behind, this call comes late, and the time in between does not count.
        waited = min(now - max(self.last, self.heard_until), 2 * self.patience(now))
        self.heard_until = now
        if self.silent:
            return self.accept(fleet, SUBJECT, "lasted") if now - self.last >= WEEK else [self._finding(fleet)]
        if waited <= 0 or self.excused:
            return []
        self.overdue += waited * self._expected(now)
        precedent = self.gaps[1][0] if len(self.gaps) > 1 else 0.0
        enough = OVERDUE + OVERDUE_AN_HOUR * min((now - self.last) / HOUR, LONG_HOURS)
        if self.last - self.first >= DAY and now - self.last >= SHORTEST:
            self.silent = self.overdue >= max(enough, BEYOND_PRECEDENT * precedent)
        return [self._finding(fleet)] if self.silent else []

    def accept(self, fleet: Fleet, subject: str, why: Ending = "accepted") -> list[Finding]:
        if subject != SUBJECT or not self.silent:
            return []
        self.excused = True
        return [self._end(fleet, why, "It sends none.")]

    def _pace(self) -> float:
        """Runs a second, up to the last. A median, as one burst does not make an agent steady."""
        return median(self.quarters[:-1] or [0]) / QUARTER

    def _expected(self, now: float) -> float:
        """Runs a second: between its latest pace and its usual at this hour, but not far above either."""
        hour, pace = int(now // HOUR), self._pace()
        days = range(1, min(DAYS, int((now - self.first) // DAY)) + 1)
        earlier = [min(self.hours.get(hour - HOURS_A_DAY * day + shift, 0) for shift in (0, 1)) for day in days]
        if not earlier:
            return pace
        # One of its quieter days, which is no weekend day unless a week ago was one.
        usual = min([sorted(earlier)[len(earlier) // 3], *earlier[DAYS - 1 :]]) * USUAL_GROWTH / HOUR
        return min(sqrt(pace * usual), GROWTH * pace, GROWTH * usual)

    def _chart(self, now: float) -> Chart:
        first = max(int(self.first // HOUR), int(self.last // HOUR) - CHART_HOURS)
        points = [((hour + 0.5) * HOUR, float(self.hours.get(hour, 0))) for hour in range(first, int(now // HOUR))]
        runs = sorted(count for time, count in points if time < self.last - HOUR) or [0.0]
        return Chart("Runs per hour", "count", [*points, (now, 0.0)], runs[0], runs[-1], self.last)

    def _finding(self, fleet: Fleet) -> Finding:
        hourly = self._pace() * HOUR
        return Finding(
            f"{number(hourly)} runs an hour → none {since(self.last, fleet.now)}. It is usually busy at this hour.",
            subject=SUBJECT,
            title=f"{fleet.agent[:LONGEST_NAME]} has gone silent",
            advice="Check that the agent is running and gets work, and that its spans can reach spanwatch.",
            evidence={"sign": SUBJECT, "before": hourly, "after": 0},
            chart=self._chart(fleet.now),
        )

    def _end(self, fleet: Fleet, ending: Ending, summary: str) -> Finding:
        self.silent = False
        return closing(ending, SUBJECT, f"Runs of {fleet.agent[:LONGEST_NAME]}", summary, self._chart(fleet.now))
