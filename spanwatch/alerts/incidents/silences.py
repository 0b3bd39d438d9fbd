"""The silences in force."""

from collections.abc import Callable

from spanwatch.alerts.incidents.incident import Briefing, IncidentState
from spanwatch.alerts.incidents.silence_index import SilenceIndex, is_as_shown
from spanwatch.alerts.matching import Labels, Match, labels_of, patterns_of
from spanwatch.alerts.store import Store
from spanwatch.control.erasures import DIMENSION_LABEL, is_stand_in, same
from spanwatch.control.records import Silence
from spanwatch.spans.patterns import fits

MOST_SILENCES = 1000
_KEPT_AFTER_END = 86400  # so that a repeat of an ended silence's first record cannot bring it back


class Silences:
    def __init__(self, store: Store, as_shown: Callable[[str], str]) -> None:
        self._all = store.table("silence", Silence)
        self._as_shown = as_shown
        self.active: list[Silence] = []
        self._index = SilenceIndex(self.active)

    @property
    def in_force(self) -> SilenceIndex:
        """It is made when it is needed, since many silences may come at once."""
        index, active = self._index, self.active
        if index.silences is not active:
            index = self._index = SilenceIndex(active)
        return index

    def apply(self, silence: Silence, now: float) -> None:
        old = self._all.get(silence.id)
        if old is None or (silence.time, -silence.until) > (old.time, -old.until):
            self._all.put(silence.id, silence)
            self.advance(now)

    def advance(self, now: float) -> None:
        for key in [key for key, silence in self._all.items() if silence.until + _KEPT_AFTER_END < now]:
            self._all.drop(key)
        active = [silence for silence in self._all.values() if silence.until > now]
        if active != self.active:
            self.active = active

    def get(self, silence_id: str) -> Silence | None:
        return self.in_force.by_id.get(silence_id)

    def last_known(self, silence_id: str) -> Silence | None:
        """In force, or lately ended."""
        return self._all.get(silence_id)

    def over(self, briefing: Briefing) -> Silence | None:
        """A briefing keeps only masked text, so it also remembers the silence that matched the original."""
        return (self.get(briefing.silence) or self.covering(labels_of(briefing.latest))) if self.active else None

    def over_incident(self, incident: IncidentState) -> list[Silence]:
        if not self.active:
            return []
        labels = incident.labels()
        matching = [s for s in self.in_force.candidates(*labels) if any(self.matches(s.match, each) for each in labels)]
        remembered = [self.get(briefing.silence) for briefing in list(incident.briefings.values())]
        return list({silence.id: silence for silence in (*matching, *remembered) if silence}.values())

    def covering(self, labels: Labels) -> Silence | None:
        return next((each for each in self.in_force.candidates(labels) if self.matches(each.match, labels)), None)

    def matches(self, match: Match, labels: Labels) -> bool:
        return all(
            label in labels and any(self._fits(label, labels[label], pattern) for pattern in patterns)
            for label, patterns in patterns_of(match).items()
        )

    def _fits(self, label: str, value: str, pattern: str) -> bool:
        if is_stand_in(value) or is_stand_in(pattern):
            return pattern == "*" or same(label.removeprefix(DIMENSION_LABEL), value, pattern)
        return fits(value, pattern) or (is_as_shown(pattern) and fits(self._as_shown(value), pattern))
