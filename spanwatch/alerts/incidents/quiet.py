"""Keeps a channel that people read quiet: what can wait is counted, for one digest a day."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from spanwatch.alerts import metrics
from spanwatch.alerts.incidents.incident import MANY_AGENTS, Case
from spanwatch.alerts.matching import Labels
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store, digest
from spanwatch.control.records import FindingRecord

DAY = 86400
MOST_LINES = 2000
MOST_KINDS = 10_000
_OF_SET_BOUNDS = ("budget", "quality")  # all that they say of a run is that it passed a bound which the user set


class DigestLine(Struct):
    """The findings of one agent and detector that wait for a destination's next digest."""

    destination: str
    agent: str
    since: float
    latest: FindingRecord
    count: int = 0


class Quiet:
    def __init__(self, store: Store) -> None:
        self._lines = store.table("digest", DigestLine)
        # When a destination first heard, in a day, of an agent and detector.
        self._told = store.table("told", float, limit=MOST_KINDS)
        self._day: float | None = None

    def route(self, case: Case, shown: FindingRecord, labels: Labels, settings: AlertSettings, now: float) -> bool:
        """Adds to `case.to` those that hear of it at once, and counts it for the others. False if none takes it."""
        routed, asking = settings.route(labels), settings.asking_for(labels)
        is_muted = bool(case.silence or case.held)
        for name in routed:
            destination, kind = settings.destinations[name], digest(name, shown.agent, shown.detector)
            if name in case.to:
                continue
            if not destination.quiet:
                case.to.append(name)
            elif _cannot_wait(shown) or name in asking or (shown.newcomer and self._is_first(kind, now)):
                case.to.append(name)
                self._uncount(case, name)
                if shown.newcomer and not is_muted and self._is_first(kind, now):
                    self._told.put(kind, now)
            elif not (is_muted or name in case.digested) and destination.takes_digest():
                self._count(case, name, shown, now)
        return bool(routed)

    def digests(self, hour: int, now: float) -> Iterator[tuple[str, list[DigestLine]]]:
        """Each destination's lines, once the digest's hour has come since the first of them."""
        before, self._day = self._day, _day_of(now, hour)
        if before == self._day:
            return
        for kind in [kind for kind in self._told if self._is_first(kind, now)]:
            self._told.drop(kind)
        keys: defaultdict[str, list[str]] = defaultdict(list)
        for key, line in self._lines.items():
            keys[line.destination].append(key)
        for name, own in keys.items():
            lines = [self._lines[key] for key in own]
            if any(_day_of(line.since, hour) != self._day for line in lines):
                for key in own:
                    self._lines.drop(key)
                yield name, lines

    def _is_first(self, kind: str, now: float) -> bool:
        return abs(now - self._told.get(kind, now - DAY)) >= DAY

    def _count(self, case: Case, name: str, shown: FindingRecord, now: float) -> None:
        agent = shown.agent
        if len(self._lines) >= MOST_LINES and digest(name, agent, shown.detector) not in self._lines:
            metrics.LIMITS.labels("digest_lines").inc()
            agent = MANY_AGENTS
        key = digest(name, agent, shown.detector)
        self._lines.put(key, line := self._lines.get(key) or DigestLine(name, agent, now, shown))
        line.latest, line.count = shown, line.count + 1
        case.digested[name] = key, line.since

    def _uncount(self, case: Case, name: str) -> None:
        """It has become a message of its own, so the digest has nothing to add."""
        key, since = case.digested.pop(name, ("", 0.0))
        if (line := self._lines.get(key)) and line.since == since:
            line.count -= 1
            self._lines.touch(key)
            if not line.count:
                self._lines.drop(key)


def _day_of(time: float, first_hour: int) -> float:
    return (time - first_hour * 3600) // DAY


def _cannot_wait(finding: FindingRecord) -> bool:
    asked_for = finding.custom or finding.detector in _OF_SET_BOUNDS
    return finding.scope == "fleet" or finding.action == "kill" or finding.urgent or asked_for
