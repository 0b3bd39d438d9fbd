"""The base of the fleet detectors that watch signs."""

from collections import Counter
from typing import ClassVar

from msgspec import Struct

from spanwatch.detectors import Finding, Fleet, FleetDetector, Verdict, state
from spanwatch.detectors.base import DAY
from spanwatch.detectors.finding import Evidence
from spanwatch.detectors.trends import wording
from spanwatch.detectors.trends.change import Change
from spanwatch.detectors.trends.monitor import Monitor
from spanwatch.detectors.trends.samples import LONGEST_NAME, Labels, Reading, Sign, key_from
from spanwatch.detectors.wording import count

ERRORS = 9  # the latest errors whose class is kept
_ROLL_BACK = "Compare the release with the one before, or roll it back."


class Details(Struct):
    """What one detector adds to the alert of a change."""

    evidence: Evidence = {}
    sentence: str = ""  # before the count of samples
    clause: str = ""  # after it


class TrendDetector(FleetDetector):
    """A subclass passes its samples to `watch`."""

    signs: ClassVar[dict[str, Sign]] = {}
    resolve_after = DAY  # what nobody calls has not recovered, but cannot stay open for ever

    monitor: Monitor = state(Monitor())
    errors: tuple[str, ...] = state(())

    def sign(self, name: str) -> Sign:
        return self.signs[name]

    def headline(self, fleet: Fleet, change: Change) -> Sign:
        """The sign of the change's family that people are told of."""
        return self.sign(change.sign)

    def details(self, fleet: Fleet, change: Change) -> Details:
        return Details()

    def note_error(self, error: str) -> None:
        self.errors = (*self.errors[1 - ERRORS :], error)

    def usual_error(self, latest: int = ERRORS) -> Details:
        errors = self.errors[-latest:]
        for error, times in Counter(filter(None, errors)).most_common(1):
            which = "The error" if times == len(errors) else "The commonest error"
            return Details({"error_type": error}, f"{which} is {error[:LONGEST_NAME]}.")
        return Details()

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
        names = {"agent": fleet.agent[:LONGEST_NAME], "subject": fleet.subject[:LONGEST_NAME]}
        chart = wording.chart(sign, self.monitor.trends[sign.name], change, fleet.now)
        chart.label = sign.label.format_map(names)
        if change.ending:
            what = f"{chart.label} in {names['agent']}" if fleet.agent else chart.label
            summary = wording.figures(sign, change, "During the incident it averaged {after}, against {before} before.")
            finding = wording.closing(change.ending, "", what, summary, chart)
        else:
            finding = self._alert(fleet, change, sign, names)
        finding.subject, finding.since, finding.chart = self._subject(fleet, change), change.since, chart
        finding.dimensions, finding.tool = dict(change.cause), fleet.subject if self.sign(change.sign).outage else ""
        return finding

    def _alert(self, fleet: Fleet, change: Change, sign: Sign, names: dict[str, str]) -> Finding:
        details, tested, (before, after) = self.details(fleet, change), self.sign(change.sign), change.averages(sign)
        some = f"{change.after[change.sign].amount:,.0f} of " if sign.unit == "share" and sign is tested else ""
        so_far = f"{some}{count(change.samples, tested.sample)} so far{details.clause}."
        return Finding(
            " ".join(filter(None, (wording.opening(sign, change, fleet.now), details.sentence, so_far))),
            title=sign.title.format(**names, grown=wording.grown(change.growth(sign.name))),
            advice=f"{_ROLL_BACK} {sign.advice}" if change.released else sign.advice,
            evidence={"sign": sign.name, "before": before, "after": after, **change.cause, **details.evidence},
        )

    def _subject(self, fleet: Fleet, change: Change) -> str:
        again = f"({change.number})" if change.number > 1 else ""
        return " ".join(filter(None, (fleet.subject, change.subject, again)))
