"""Finds the calls that may have been counted twice, so that no budget kills on them."""

from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from operator import attrgetter
from typing import Protocol

from spanwatch.detectors.run import Call, Totals
from spanwatch.engine.ledger.merge import Entry
from spanwatch.engine.ledger.tally import count

# The calls below an entry's nearest ancestor that has not come. There are none if its place in the tree is known.
Siblings = Callable[[Entry], Sequence[Entry]]
Usage = tuple[str, int]  # a call's kind and output tokens
Account = tuple[Usage, str, str]  # and the instrumentor that told of it, and its name

_end = attrgetter("end")


class Books(Protocol):
    """What doubts need of a ledger."""

    timeline: list[Entry]

    def group(self, entry: Entry) -> tuple[list[Entry], list[Call]]: ...
    def past_links(self, span_id: str) -> str: ...
    def siblings(self, entry: Entry) -> Sequence[Entry]: ...


class Doubts:
    """Spans that look like one call, where nothing proves that they are.

    A budget asks at every step, and thousands of calls may be in doubt. So the sum is kept, and a call is judged
    again only when something that its verdict rests on has changed.
    """

    __slots__ = ("_echoes", "_new_echoes", "_rivals", "_stale", "_sum", "_told", "_unsure", "_watchers")

    def __init__(self) -> None:
        self._echoes: dict[str, Entry] = {}  # another instrumentor told of a call just like it
        self._rivals: dict[str, tuple[Entry, list[Entry]]] = {}  # a late span may show it to be nested with one
        self.start_over()

    def start_over(self) -> None:
        """Judge every call afresh when next asked."""
        self._stale = {span_id: entry for span_id, (entry, _) in self._rivals.items()}
        self._new_echoes = list(self._echoes.values())
        self._told: Tellings | None = None  # made once there is an echo
        self._watchers: dict[str, dict[str, Entry]] = {}  # by span id, the entries whose verdict rests on that span
        self._unsure: dict[str, list[Call]] = {}  # by one span of each group
        self._sum = Totals()

    def add(self, new: Entry, old: Entry) -> None:
        if new.source != old.source and new.output_tokens == old.output_tokens:
            self._new_echoes += [entry for entry in (new, old) if entry.span_id not in self._echoes]
            self._echoes[new.span_id], self._echoes[old.span_id] = new, old
        elif new.parent_id != old.parent_id:
            entry, rival = (old, new) if new.output_tokens > old.output_tokens else (new, old)
            self._rivals.setdefault(entry.span_id, (entry, []))[1].append(rival)
            self._stale[entry.span_id] = entry

    def note_span(self, span_id: str, ancestor: str) -> None:
        """A span has come, and the calls below this ancestor may have changed with it."""
        self._stale |= self._watchers.pop(span_id, {})
        self._stale |= self._watchers.pop(ancestor, {})

    def note_call(self, entry: Entry) -> None:
        """It has been put in the timeline."""
        if self._told:
            self._told.add(entry)
            self._stale[entry.span_id] = entry

    def note_group(self, members: Iterable[Entry]) -> None:
        for member in members:
            self._stale[member.span_id] = member
            self._stale |= self._watchers.pop(member.span_id, {})

    def forget(self, span_ids: Container[str]) -> None:
        self._echoes = {span_id: entry for span_id, entry in self._echoes.items() if span_id not in span_ids}
        self._rivals = {
            span_id: (entry, [rival for rival in rivals if rival.span_id not in span_ids])
            for span_id, (entry, rivals) in self._rivals.items()
            if span_id not in span_ids
        }
        self.start_over()

    def totals(self, books: Books) -> Totals:
        """Of the calls that are in doubt."""
        if self._echoes:
            self._told = self._told or Tellings(books.timeline)
            self._stale |= {entry.span_id: entry for entry in self._told.decide(self._new_echoes)}
            self._new_echoes = []
        stale, self._stale = self._stale.values(), {}
        for entry in stale:
            self._drop_cleared_rivals(entry, books)
        for entry in stale:
            self._judge(*books.group(entry))
        if not self._unsure:
            self._sum = Totals()  # sheds its rounding errors
        return self._sum

    def _drop_cleared_rivals(self, entry: Entry, books: Books) -> None:
        """One rival is enough to keep it in doubt, so only the last is watched."""
        _, rivals = self._rivals.get(entry.span_id, (entry, []))
        while rivals and not _may_nest(entry, rivals[-1], books.siblings):
            rivals.pop()
        if not rivals:
            self._rivals.pop(entry.span_id, None)
            return
        for span_id in rivals[-1].span_id, books.past_links(rivals[-1].parent_id), books.past_links(entry.parent_id):
            self._watchers.setdefault(span_id, {})[entry.span_id] = entry

    def _judge(self, members: list[Entry], calls: list[Call]) -> None:
        for member in members:
            for call in self._unsure.pop(member.span_id, ()):
                count(self._sum, call, -1)
        if any(member.span_id in self._rivals for member in members):
            unsure = calls
        else:
            unsure = self._told.unsure(members, calls) if self._told else []
        if unsure:
            self._unsure[members[0].span_id] = unsure
        for call in unsure:
            count(self._sum, call)


class Tellings:
    """Which span echoes which may never be known, so only the instrumentor that told of most calls is believed."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries: dict[Account, list[Entry]] = defaultdict(list)  # by end time
        self._echoed: dict[Usage, set[Account]] = defaultdict(set)
        self._believed: dict[Usage, str] = {}
        self._changed: set[Usage] = set()
        for entry in entries:
            self.add(entry)

    def add(self, entry: Entry) -> None:
        insort(self._entries[_account(entry)], entry, key=_end)
        if _usage(entry) in self._echoed:
            self._changed.add(_usage(entry))

    def decide(self, new_echoes: Iterable[Entry]) -> list[Entry]:
        """Returns the entries whose standing may have changed."""
        affected = {_account(echo) for echo in new_echoes if not self._is_echoed(echo)}
        for account in affected:
            self._echoed[account[0]].add(account)
            self._changed.add(account[0])
        for usage in self._changed:
            source = self._told_most(usage)
            if source != self._believed.get(usage):
                self._believed[usage] = source
                affected |= self._echoed[usage]
        self._changed.clear()
        return [entry for account in sorted(affected) for entry in self._entries[account]]

    def unsure(self, members: list[Entry], calls: list[Call]) -> list[Call]:
        """Those of a group's calls that no believed span stands for."""
        believed = [entry.source == self._believed[_usage(entry)] for entry in members if self._is_echoed(entry)]
        return calls[sum(believed) :] if believed else []

    def _is_echoed(self, entry: Entry) -> bool:
        return _account(entry) in self._echoed.get(_usage(entry), ())

    def _told_most(self, usage: Usage) -> str:
        """Of equals, the one whose first call ended first."""
        told: Counter[str] = Counter()
        for account in sorted(self._echoed[usage], key=lambda account: (self._entries[account][0].end, account)):
            told[account[1]] += len(self._entries[account])
        return max(told, key=told.__getitem__)


def _usage(entry: Entry) -> Usage:
    return entry.kind, entry.output_tokens


def _account(entry: Entry) -> Account:
    return _usage(entry), entry.source, entry.name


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
