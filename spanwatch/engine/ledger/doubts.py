"""Finds the calls that may have been counted twice, so that no budget kills on them."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence

from spanwatch.detectors.run import Call
from spanwatch.engine.ledger.merge import Entry

Group = Callable[[Entry], tuple[list[Entry], list[Call]]]
# The calls below an entry's nearest ancestor that has not come. There are none if its place in the tree is known.
Siblings = Callable[[Entry], Sequence[Entry]]


class Doubts:
    """Spans that look like one call, where nothing proves that they are."""

    def __init__(self) -> None:
        self._echoes: dict[str, Entry] = {}  # another instrumentor told of a call just like it
        self._rivals: dict[str, list[Entry]] = {}  # by span id: a late span may show it to be nested with one of these

    def __bool__(self) -> bool:
        return bool(self._echoes or self._rivals)

    def add(self, new: Entry, old: Entry) -> None:
        if new.source != old.source and new.output_tokens == old.output_tokens:
            self._echoes[new.span_id], self._echoes[old.span_id] = new, old
        elif new.parent_id != old.parent_id:
            entry, rival = (old, new) if new.output_tokens > old.output_tokens else (new, old)
            self._rivals.setdefault(entry.span_id, []).append(rival)

    def forget(self, span_ids: Container[str]) -> None:
        self._echoes = {span_id: entry for span_id, entry in self._echoes.items() if span_id not in span_ids}
        self._rivals = {
            span_id: [rival for rival in rivals if rival.span_id not in span_ids]
            for span_id, rivals in self._rivals.items()
            if span_id not in span_ids
        }

    def calls(self, timeline: list[Entry], group: Group, siblings: Siblings) -> Iterator[Call]:
        """All of a group's calls are in doubt if it has a rival, and else those that no believed span stands for."""
        rivalled = {one.span_id for one in timeline if one.span_id in self._rivals and self._has_rival(one, siblings)}
        believed = self._believed(timeline) if self._echoes else {}
        suspects = {_group_of(one): one for one in timeline if one.span_id in rivalled or one.span_id in believed}
        for members, calls in map(group, suspects.values()):
            ids = [member.span_id for member in members]
            yield from calls[sum(believed.get(id, False) for id in ids) :] if rivalled.isdisjoint(ids) else calls

    def _has_rival(self, entry: Entry, siblings: Siblings) -> bool:
        """One is enough, and one that has been cleared stays so."""
        rivals = self._rivals[entry.span_id]
        while rivals and not _may_nest(entry, rivals[-1], siblings):
            rivals.pop()
        if not rivals:
            del self._rivals[entry.span_id]
        return bool(rivals)

    def _believed(self, timeline: list[Entry]) -> dict[str, bool]:
        """By span id, for all that are like an echo. Which echoes which may never be known.

        So only the instrumentor that told of most such calls is believed: of equals, the one whose call ended first.
        """
        echoed = {(_usage(one), one.source, one.name) for one in self._echoes.values()}
        alike = [one for one in timeline if (_usage(one), one.source, one.name) in echoed]
        told = Counter((_usage(one), one.source) for one in alike)
        believed = dict(account for account, _ in reversed(told.most_common()))
        return {one.span_id: one.source == believed[_usage(one)] for one in alike}


def _usage(entry: Entry) -> tuple[str, int]:
    return entry.kind, entry.output_tokens


def _group_of(entry: Entry) -> str:
    return entry.group or entry.span_id


def _may_nest(one: Entry, other: Entry, siblings: Siblings) -> bool:
    if _group_of(one) == _group_of(other):
        return False
    ones, others = siblings(one), siblings(other)
    return ones is not others and (_may_be_inside(one, ones, other) or _may_be_inside(other, others, one))


def _may_be_inside(inner: Entry, siblings: Sequence[Entry], outer: Entry) -> bool:
    """It is not, if its missing ancestor made another call at another time, as a sub-agent does."""
    if not siblings:
        return False
    # Lengths are compared as well as times, since the two spans may come from machines whose clocks differ.
    longest = max(inner.end - inner.start, outer.end - outer.start)
    return all(
        outer.start <= (sibling.start + sibling.end) / 2 <= outer.end
        or max(sibling.end, inner.end) - min(sibling.start, inner.start) <= longest
        for sibling in (siblings[0], siblings[-1])
    )
