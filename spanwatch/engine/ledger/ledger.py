"""A run's books: each span once and each call once, in any order of arrival, in bounded space."""

from bisect import bisect_left
from collections.abc import Container, Sequence
from itertools import islice
from operator import attrgetter

from msgspec import Struct, field
from msgspec.structs import astuple, replace

from spanwatch.content.results.repeats import call_fingerprint
from spanwatch.detectors.run import Call, Totals
from spanwatch.engine.ledger.doubts import Doubts
from spanwatch.engine.ledger.inferred import Inferred
from spanwatch.engine.ledger.merge import Entry, Pricer, is_total, look_alike, merge, nests, sums_up, twins
from spanwatch.engine.ledger.replays import Replays
from spanwatch.engine.ledger.sums import RunningSums
from spanwatch.engine.ledger.tally import condense, count, total
from spanwatch.protocol.step import Step
from spanwatch.spans.running_sums import Tokens

WINDOW = 1024  # the latest spans, among which two accounts of one call find each other
REMEMBERED_IDS = 20_000  # before those, a span that is sent again is still known by its id
NEIGHBOURS = 16  # on each side, by end time
GROUP_SIZE = 64
MOST_LINKS = 32  # between a call and its wrapper; parents may form a cycle
CALLS_AN_ANSWER = 64  # so many calls are weighed for each answer of `firm_totals`, on average

# A call's entry; the parent of a span that only links the tree; or None for any other span.
Link = Entry | str | None

_end = attrgetter("end")
_start = attrgetter("start")


class SavedLedger(Struct, array_like=True, gc=False):
    links: dict[str, Link] = {}
    stated: tuple[Call, ...] = ()  # usage on agents' spans that no model call accounts for
    settled: tuple[Call, ...] = ()  # calls that have left the window
    earlier: tuple[str, ...] = ()  # and the ids of their spans
    inferred: Inferred | None = None
    sums: RunningSums | None = None
    unused: tuple[()] = ()  # it keeps its place in stored arrays
    replays: Replays | None = None  # until a response's id comes twice, the links remember all that it would


class Ledger(SavedLedger):
    """Its own fields are worked out from the saved ones."""

    totals: Totals = field(default_factory=Totals)
    timeline: list[Entry] = []  # by end time
    waiting: dict[str, list[Entry]] = {}  # by the id of an ancestor that has not come
    response_ids: dict[str, None] = {}
    earlier_ids: frozenset[str] = frozenset()
    groups: dict[str, tuple[list[Entry], list[Call]]] | None = None
    doubts: Doubts | None = None
    firm: Totals | None = None  # the last answer of `firm_totals`
    firm_repeats: int = 0  # how often that is yet to be given again

    def add_call(self, step: Step, price: Pricer) -> bool:
        """Price the step and count it. False if its call was known from another span."""
        if step.running_sum and step.input_tokens:
            self._take_own_share(step, price)
        elif step.kind == "tool" and step.span_id in self.waiting:
            # As when an agent's code gives the answer.
            step.final = step.final or any(inner.final for inner in self.waiting[step.span_id])
        stated = step.cost_usd
        step.cost_usd = cost = price(step)
        entry = Entry(
            step.kind,
            step.name,
            step.start,
            step.end,
            step.input_tokens or 0,
            step.cached_input_tokens,
            step.output_tokens or 0,
            cost,
            step.failed,
            step.empty,
            step.truncated,
            step.first_token_seconds,
            step.span_id,
            step.parent_id,
            step.source,
            step.call_id,
            step.provider,
            step.cache_write_tokens,
            stated,
            False,
            "",
            step.server,
            step.cache_write_1h_tokens,
            step.running_sum,
            step.final,
            step.paused,
            step.actor,
            None,
            0,
            step.dialect == "mcp",
            step.service_tier,
            step.units,
            step.dialogue.position if step.dialogue else 0,
        )
        if result := step.result:
            entry.result_size, entry.fingerprint = result.size, call_fingerprint(step.arguments, result)
        step.running_sum = False
        if step.call_id and (self.replays or step.call_id in self.response_ids) and self._is_replay(entry):
            self._link(step.span_id, step.parent_id, price)
        else:
            count(self.totals, entry)
            is_new = self._enter(entry, price)
            if step.kind != "model" or (step.call_id and self.timeline[-1] is entry):
                return is_new
            self._drop_totals(entry)
            if self.links[step.span_id] is entry:
                return is_new
        step.kind, step.dialogue, step.failed, step.empty = "other", None, False, False  # nothing has happened
        return False

    def _is_replay(self, entry: Entry) -> bool:
        replays = self._remember_responses()
        if replays.found:
            return replays.is_replay(entry)
        if entry.kind != "tool" and replays.is_replay(entry):  # the tools' replays may have overtaken this first one
            self._drop([old for old in self.timeline if old.kind == "tool" and old.call_id and replays.is_replay(old)])
        return replays.found

    def _remember_responses(self) -> Replays:
        if self.replays is None:
            self.replays = Replays()
            for entry in self.timeline:
                if entry.kind != "tool":
                    self.replays.is_replay(entry)
        return self.replays

    def _drop_totals(self, entry: Entry) -> None:
        """A run's total may look like one more model call. It ends last, so only a late span comes after it."""
        if self.timeline[-1] is not entry:
            self._drop([one for one in self.timeline[-NEIGHBOURS:] if is_total(one, self.timeline)])
        elif is_total(entry, self.timeline):
            self._drop([entry])

    def _drop(self, entries: list[Entry]) -> None:
        """These spans have turned out to be no calls. Those that are merged with others stay."""
        gone = {entry.span_id: entry for entry in entries if not entry.group}
        for entry in gone.values():
            count(self.totals, entry, -1)
            self.links[entry.span_id] = entry.parent_id
        if gone:
            self._take_out(gone)

    def _take_own_share(self, step: Step, price: Pricer) -> None:
        """Until now a late span's tokens were counted with the next one's. What that cannot give back stays there."""
        self.sums = self.sums or RunningSums()
        changes = self.sums.add(step)
        sent, received = changes.pop(step.span_id)
        for span_id, change in changes.items():
            more_sent, more_received = self._restate(span_id, change, price)
            sent, received = sent + more_sent, received + more_received
        step.input_tokens, step.output_tokens = max(sent, 0), max(received, 0)

    def _restate(self, span_id: str, change: Tokens, price: Pricer) -> Tokens:
        """Change a call's tokens as far as can be, and return the rest of the change."""
        entry = self.links.get(span_id)
        if not (self.sums and isinstance(entry, Entry)):
            return change
        old = entry.call()
        sent, received = entry.input_tokens + change[0], entry.output_tokens + change[1]
        entry.input_tokens, entry.output_tokens = max(sent, 0), max(received, 0)
        entry.running_sum = not self.sums.complete
        entry.cost_usd = price(entry.priced_as())
        if entry.group:
            self._join(entry, entry, price)
        else:
            count(self.totals, old, -1)
            count(self.totals, entry)
        return min(sent, 0), min(received, 0)

    def _set_complete(self, complete: bool, price: Pricer) -> None:
        for span_id, change in self.sums.set_complete(complete).items() if self.sums else ():
            self._restate(span_id, change, price)

    def add_other(self, step: Step, price: Pricer) -> None:
        self._link(step.span_id, step.parent_id if step.kind == "other" else None, price)
        if step.input_tokens or step.output_tokens or step.cost_usd:
            self._state_usage(step, price)

    def infer(self, step: Step) -> tuple[list[Step], bool]:
        """After the step was added: the calls that only its prompt tells of, and whether a prompt told of its own."""
        is_model = step.kind == "model"
        if self.inferred is None:
            if is_model and not (step.dialogue and (step.dialogue.exchanges or step.dialogue.asked)):
                return [], False
            self.inferred = Inferred.after([*self.settled, *self.timeline])
        self.inferred.add_to(self.totals, -1)
        news = (self.inferred.add_model_span(step), False) if is_model else ([], self.inferred.add_tool_span(step))
        self.inferred.add_to(self.totals)
        return news

    def _enter(self, entry: Entry, price: Pricer) -> bool:
        links, timeline = self.links, self.timeline
        links[entry.span_id] = entry
        if entry.call_id and entry.kind != "tool" and self.replays is None:
            self.response_ids[entry.call_id] = None
        if entry.parent_id in links:
            self._find_outer(entry, entry.parent_id, price)
        elif siblings := self.waiting.get(entry.parent_id):
            siblings.append(entry)
        else:
            self.waiting[entry.parent_id] = [entry]
        if entry.span_id in self.waiting:
            for inner in self.waiting.pop(entry.span_id):
                self._find_outer(inner, entry.span_id, price)
        if timeline and entry.start < timeline[-1].end:
            self._find_twins(entry, price)
        else:
            timeline.append(entry)
        if not (entry.group and self.groups):
            return True
        # A further attempt inside a wrapper is a new call, though it joins a group.
        members, calls = self.groups[entry.group]
        return not (entry.wraps or len(calls) == 1 or any(twins(entry, one) for one in members if one is not entry))

    def _link(self, span_id: str, link: str | None, price: Pricer) -> None:
        self.links[span_id] = link
        below = self.waiting.pop(span_id, None)
        if below and link:
            for entry in below:
                self._find_outer(entry, link, price)

    def _find_outer(self, entry: Entry, ancestor: str, price: Pricer) -> None:
        ancestor = self._past_links(ancestor)
        if ancestor not in self.links:
            self.waiting.setdefault(ancestor, []).append(entry)
        elif isinstance(outer := self.links[ancestor], Entry) and outer is not entry and nests(entry, outer):
            outer.wraps = True
            self._join(entry, outer, price)

    def _past_links(self, span_id: str) -> str:
        """This span, or its nearest ancestor that is more than a link. That may not have come."""
        for _ in range(MOST_LINKS):
            if not isinstance(parent := self.links.get(span_id), str):
                break
            span_id = parent
        return span_id

    def _siblings(self, entry: Entry) -> Sequence[Entry]:
        ancestor = self._past_links(entry.parent_id)
        return self.waiting.get(ancestor, ()) if ancestor else ()

    def _find_twins(self, entry: Entry, price: Pricer) -> None:
        timeline = self.timeline
        place = bisect_left(timeline, entry.end, key=_end)
        for other in timeline[max(0, place - NEIGHBOURS) : place + NEIGHBOURS]:
            if other.end > entry.start and other.start < entry.end and other.kind == entry.kind:
                if entry.group and entry.group == other.group:
                    continue
                if twins(entry, other):
                    self._join(entry, other, price)
                elif look_alike(entry, other) and not (self._paired(entry, other) or self._paired(other, entry)):
                    self.doubts = self.doubts or Doubts()
                    self.doubts.add(entry, other)
        timeline.insert(place, entry)

    def _paired(self, entry: Entry, other: Entry) -> bool:
        """Whether the other's instrumentor is a second one, and has already told of this entry's call."""
        members = self.groups[entry.group][0] if self.groups and entry.group else ()
        return entry.source != other.source and any(member.source == other.source for member in members)

    def _group(self, entry: Entry) -> tuple[list[Entry], list[Call]]:
        """The spans that tell of the same call as this one, and the calls behind them."""
        return self.groups[entry.group] if self.groups and entry.group else ([entry], [entry.call()])

    def _join(self, one: Entry, other: Entry, price: Pricer) -> None:
        groups = self.groups = self.groups or {}
        apart = (one,) if one.group and one.group == other.group else (one, other)
        parts = [self._group(entry) for entry in apart]
        members = [member for entries, _ in parts for member in entries]
        if len(members) > GROUP_SIZE:
            return
        for member in members:
            groups.pop(member.group, None)
            member.group = one.span_id
        calls = merge(members, price)
        groups[one.span_id] = members, calls
        for old in (call for _, calls_before in parts for call in calls_before):
            count(self.totals, old, -1)
        for new in calls:
            count(self.totals, new)

    def _state_usage(self, step: Step, price: Pricer) -> None:
        if len(self.stated) < GROUP_SIZE and step.kind != "other" and not self._has_usage_within(step.start, step.end):
            tokens = step.input_tokens or 0, step.cached_input_tokens, step.output_tokens or 0
            self.stated += (
                Call("model", step.model or step.name, step.start, step.end, *tokens, price(step), count=0),
            )

    def _has_usage_within(self, start: float, end: float) -> bool:
        later = islice(self.timeline, bisect_left(self.timeline, start, key=_end), None)
        return any(
            call.kind == "model" and (call.input_tokens or call.cost_usd) and call.start <= end and call.end >= start
            for calls in (later, self.settled)
            for call in calls
        )

    def firm_totals(self) -> Totals:
        """The totals without the calls that may have been counted twice.

        A budget asks at every step, and doubts take a pass over the timeline. So a long run's answer may lag a little.
        """
        if not (self.doubts or (self.inferred and self.inferred.told)):
            return self.totals
        if self.firm and self.firm_repeats:
            self.firm_repeats -= 1
            return self.firm
        self.firm = replace(self.totals)
        if self.doubts:
            self.firm_repeats = len(self.timeline) // CALLS_AN_ANSWER
            for call in self.doubts.calls(self.timeline, self._group, self._siblings):
                count(self.firm, call, -1)
        if self.inferred:
            self.inferred.make_firm(self.firm)
        return self.firm

    def calls(self) -> list[Call]:
        calls = self.inferred.calls() if self.inferred else []  # first, as each has the start of the call that read it
        calls += [entry.call() for entry in self.timeline if not entry.group]
        if self.groups:
            calls += [call for _, merged in self.groups.values() for call in merged]
        calls += self.settled
        calls += self._unexplained()
        calls.sort(key=_start)
        return calls

    def models(self) -> list[Step]:
        """A step for each model that was called, with what its price depends on."""
        latest = {entry.name: entry for entry in self.timeline if entry.kind == "model"}
        return [entry.priced_as() for entry in latest.values()]

    def _unexplained(self) -> list[Call]:
        """Of nested spans that state usage, the innermost count. None does that only adds up calls made elsewhere."""
        stated = sorted(self.stated, key=lambda call: (call.end - call.start, call.start, call.input_tokens))
        known: list[Call | Entry] = [*self.settled, *self.timeline] if stated else []
        made = [call for call in known if call.kind == "model"]
        kept: list[Call] = []
        for call in stated:
            covered = any(call.start <= inner.start and inner.end <= call.end for inner in kept)
            if not (covered or self._has_usage_within(call.start, call.end) or sums_up(call, made)):
                kept.append(call)
        return kept

    def close(self, price: Pricer) -> Totals:
        """Add the usage that only agents' spans stated, and shed the rounding errors of merges."""
        self.firm = None
        self._set_complete(True, price)
        if self.stated or self.groups or self.sums:
            self.totals = total(self.calls())
        return self.totals

    def reopen(self, price: Pricer) -> Totals:
        self._set_complete(False, price)
        if self.stated:
            self.totals = total(call for call in self.calls() if call.count)
        return self.totals

    def trim(self) -> None:
        """Settle all but the latest WINDOW spans."""
        if self.response_ids:
            self._remember_responses()
        old = dict.fromkeys(islice(self.links, len(self.links) - WINDOW))
        leaving = [entry for span_id in old if isinstance(entry := self.links[span_id], Entry)]
        calls = [entry.call() for entry in leaving if not entry.group]
        for entry in leaving:
            if self.replays and entry.kind == "tool" and entry.call_id:
                self.replays.is_replay(entry)  # which remembers it
            if self.groups and entry.group in self.groups:
                members, merged = self.groups.pop(entry.group)
                old |= dict.fromkeys(member.span_id for member in members)
                calls += merged
        self.settled = tuple(condense([*self.settled, *sorted(calls, key=_start)]))
        self.links = {span_id: link for span_id, link in self.links.items() if span_id not in old}
        self._take_out(old)
        self.earlier = (*self.earlier, *old)[-REMEMBERED_IDS:]
        self.earlier_ids = frozenset(self.earlier)

    def _take_out(self, ids: Container[str]) -> None:
        self.timeline = [entry for entry in self.timeline if entry.span_id not in ids]
        if self.doubts:
            self.doubts.forget(ids)
        waiting = {key: [entry for entry in below if entry.span_id not in ids] for key, below in self.waiting.items()}
        self.waiting = {key: below for key, below in waiting.items() if below}

    def dump(self) -> tuple[object, ...]:
        return astuple(self)[: len(SavedLedger.__struct_fields__)]

    @classmethod
    def restore(cls, saved: SavedLedger, price: Pricer, totals: Totals | None = None) -> "Ledger":
        """Its `totals` are counted anew, unless they are known."""
        ledger = cls(*astuple(saved))
        ledger.links, ledger.earlier_ids = {}, frozenset(saved.earlier)
        if totals is None:
            ledger.totals = total([*saved.settled, *(link for link in saved.links.values() if isinstance(link, Entry))])
            if saved.inferred:
                saved.inferred.add_to(ledger.totals)
        for span_id, link in saved.links.items():
            if isinstance(link, Entry):
                link.wraps, link.group = False, ""
                ledger._enter(link, price)
            else:
                ledger._link(span_id, link, price)
        ledger.totals = totals or ledger.totals
        return ledger
