"""The base of the fleet detectors that watch signs."""

from typing import ClassVar

from spanwatch.detectors.base import FleetDetector, state
from spanwatch.detectors.finding import Evidence, Finding, Verdict
from spanwatch.detectors.run import Fleet
from spanwatch.detectors.trends import wording
from spanwatch.detectors.trends.change import Change
from spanwatch.detectors.trends.monitor import Monitor
from spanwatch.detectors.trends.samples import Labels, Reading, Sign, key_from
from spanwatch.detectors.trends.trend import DAY

# A sentence to go before the count of samples, a clause to follow it, and evidence.
Details = tuple[str, str, Evidence]

_ROLL_BACK = "Compare the release with the one before, or roll it back."


class TrendDetector(FleetDetector):
    """A subclass passes its samples to `watch`."""

    signs: ClassVar[dict[str, Sign]] = {}
    resolve_after = DAY  # what nobody calls has not recovered, but cannot stay open for ever

    monitor: Monitor = state(Monitor())

    def sign(self, name: str) -> Sign:
        return self.signs[name]

    def headline(self, fleet: Fleet, change: Change) -> Sign:
        """The sign of the change's family that people are told of."""
        return self.sign(change.sign)

    def details(self, fleet: Fleet, change: Change) -> Details:
        return "", "", {}

    def watch(self, fleet: Fleet, readings: list[Reading], labels: Labels, weight: float = 1.0) -> list[Finding] | None:
        monitor = self.monitor
        if monitor.changes:
            for change in [each for each in monitor.changes if fleet.now - each.said_at > self.resolve_after]:
                monitor.end(change, "recovered")  # the engine has said so already
        news = monitor.add(fleet.now, readings, labels, weight)
        return [self.finding(fleet, change) for change in news] if news else None

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> list[Finding]:
        """To accept a change, or to call its finding wrong, makes it the new normal."""
        if verdict.right and not verdict.accepted:
            return []
        meant = [
            change
            for change in self.monitor.changes
            if self._subject(fleet, change) == verdict.subject and change.since <= verdict.time
        ]
        for change in meant:
            self.monitor.end(change, "accepted")
        return [self.finding(fleet, change) for change in meant]

    def _erase(self, digests: list[str]) -> bool:
        return self.monitor.forget(set(map(key_from, digests)))

    def finding(self, fleet: Fleet, change: Change) -> Finding:
        sign = self.headline(fleet, change)
        names = {"agent": fleet.agent[: wording.LONGEST_NAME], "subject": fleet.subject[: wording.LONGEST_NAME]}
        chart = wording.chart(sign, self.monitor.trends[sign.name], change, fleet.now)
        chart.label = sign.label.format_map(names)
        if change.ending:
            what = f"{chart.label} in {names['agent']}" if fleet.agent else chart.label
            summary = wording.figures(sign, change, "During the incident it averaged {after}, against {before} before.")
            finding = wording.closing(change.ending, "", what, summary, chart)
        else:
            finding = self._alert(fleet, change, sign, names)
        finding.subject, finding.since, finding.chart = self._subject(fleet, change), change.since, chart
        finding.dimensions = dict(change.cause)
        return finding

    def _alert(self, fleet: Fleet, change: Change, sign: Sign, names: dict[str, str]) -> Finding:
        sentence, clause, evidence = self.details(fleet, change)
        so_far = ", ".join(filter(None, (wording.so_far(sign, self.sign(change.sign), change), clause)))
        figures = {"before": change.before[sign.name].average, "after": change.after[sign.name].average}
        return Finding(
            " ".join(filter(None, (wording.opening(sign, change, fleet.now), sentence, f"{so_far}."))),
            title=sign.title.format(**names, grown=wording.grown(change.growth(sign.name))),
            advice=f"{_ROLL_BACK} {sign.advice}" if change.released else sign.advice,
            evidence={"sign": sign.name, **figures, **change.cause, **evidence},
        )

    def _subject(self, fleet: Fleet, change: Change) -> str:
        again = f"({change.number})" if change.number > 1 else ""
        return " ".join(filter(None, (fleet.subject, change.subject, again)))


class ToolTrend(TrendDetector):
    """Its subject is the tool or model at fault."""

    def finding(self, fleet: Fleet, change: Change) -> Finding:
        finding = super().finding(fleet, change)
        finding.tool = fleet.subject
        return finding
