"""Finds the calls that may have been counted twice, so that no budget kills on them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter

from spanwatch.engine.ledger.merge import Entry

# The calls below an entry's nearest ancestor that has not come. There are none if its place in the tree is known.
Siblings = Callable[[Entry], Sequence[Entry]]

_account = attrgetter("kind", "name", "source", "output_tokens")


class Doubts:
    """Spans that look like one call, where nothing proves that they are."""

    __slots__ = ("_echoes", "_rivals")

    def __init__(self) -> None:
        self._echoes: dict[str, Entry] = {}  # another instrumentor told of a call just like it
        self._rivals: dict[str, tuple[Entry, list[Entry]]] = {}  # a late span may show it to be nested with one

    def add(self, new: Entry, old: Entry) -> None:
        if new.source != old.source and new.output_tokens == old.output_tokens:
            self._echoes[new.span_id], self._echoes[old.span_id] = new, old
        elif new.parent_id != old.parent_id:
            entry, rival = (old, new) if new.output_tokens > old.output_tokens else (new, old)
            self._rivals.setdefault(entry.span_id, (entry, []))[1].append(rival)

    def forget(self, span_ids: Container[str]) -> None:
        self._echoes = {span_id: entry for span_id, entry in self._echoes.items() if span_id not in span_ids}
        self._rivals = {
            span_id: (entry, [rival for rival in rivals if rival.span_id not in span_ids])
            for span_id, (entry, rivals) in self._rivals.items()
            if span_id not in span_ids
        }

    def doubtful(self, entries: Sequence[Entry], siblings: Siblings) -> Iterable[tuple[Entry, int]]:
        """An entry of each group that is in doubt, and how many of the group's calls are sure."""
        return (self._echoed(entries) | self._maybe_nested(siblings)).values()

    def _maybe_nested(self, siblings: Siblings) -> dict[str, tuple[Entry, int]]:
        for span_id, (entry, rivals) in list(self._rivals.items()):
            while rivals and not _may_nest(entry, rivals[-1], siblings):
                rivals.pop()
            if not rivals:
                del self._rivals[span_id]
        return {_group_of(entry): (entry, 0) for entry, _ in self._rivals.values()}

    def _echoed(self, entries: Sequence[Entry]) -> dict[str, tuple[Entry, int]]:
        """Which span echoes which may never be known, so only the instrumentor that told of most calls is believed."""
        accounts = set(map(_account, self._echoes.values()))
        alike = [entry for entry in entries if _account(entry) in accounts] if accounts else []
        told: dict[tuple[str, int], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for entry in alike:
            told[entry.kind, entry.output_tokens][entry.source].append(_group_of(entry))
        believed = Counter(group for by_source in told.values() for group in max(by_source.values(), key=len))
        return {_group_of(entry): (entry, believed[_group_of(entry)]) for entry in alike}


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
