"""Narrows many silences down to the few that may match a finding."""

import re
from collections import defaultdict

from spanwatch.alerts.matching import Labels, patterns_of
from spanwatch.control.erasures import is_stand_in
from spanwatch.control.records import Silence

_WILDCARD = re.compile(r"[*?]")


class SilenceIndex:
    """Files each silence under one of its labels, by the text that a value of that label must begin with."""

    def __init__(self, silences: list[Silence]) -> None:
        self.silences = silences
        self.by_id = {silence.id: silence for silence in silences}
        self._unconditional: list[int] = []  # places in `silences`, here and below
        self._by_label: defaultdict[str, dict[str, list[int]]] = defaultdict(dict)  # and then by beginning
        for place, silence in enumerate(silences):
            self._file(place, silence)
        self._lengths = {label: set(map(len, filed)) for label, filed in self._by_label.items()}

    def _file(self, place: int, silence: Silence) -> None:
        choices = {label: set(map(_beginning, patterns)) for label, patterns in patterns_of(silence.match).items()}
        if not choices:
            self._unconditional.append(place)
            return

        def crowding(label: str) -> tuple[bool, int]:
            return "" in choices[label], sum(len(self._by_label[label].get(text, ())) for text in choices[label])

        label = min(choices, key=crowding)
        for text in choices[label]:
            self._by_label[label].setdefault(text, []).append(place)

    def candidates(self, *findings: Labels) -> list[Silence]:
        """All that match any of these, and perhaps others, in their order."""
        places = set(self._unconditional)
        for labels in findings:
            for label in self._by_label.keys() & labels.keys():
                filed, value = self._by_label[label], labels[label]
                texts = filed if is_stand_in(value) else (value[:length] for length in self._lengths[label])
                places.update(place for text in texts for place in filed.get(text, ()))
        return [self.silences[place] for place in sorted(places)]


def _beginning(pattern: str) -> str:
    """Nothing is known of a value whose pattern has been erased, or was copied masked or clipped from an alert."""
    if is_stand_in(pattern) or is_as_shown(pattern):
        return ""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def is_as_shown(pattern: str) -> bool:
    """People copy names from alerts, where they may be masked or clipped."""
    return "[" in pattern or "…" in pattern
