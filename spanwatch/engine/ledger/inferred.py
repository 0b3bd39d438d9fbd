"""Counts the tool calls that have no spans, from the prompts that tell of them.

Spans and prompts often cannot be matched call by call, since either may lack ids or content. So each tool is counted
from one of the two: from its spans if the run has any, and otherwise from the prompts. What counts depends only on
which spans have come, never on their order.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from math import inf

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from spanwatch.content.results.repeats import call_fingerprint
from spanwatch.detectors.run import Call, Totals
from spanwatch.engine.ledger.merge import NAMELESS_TOOL, UNIQUE_ID, Entry
from spanwatch.engine.ledger.tally import condense, count, total
from spanwatch.protocol.step import Dialogue, Exchange, Step

WINDOW = 512  # the latest calls, among which two prompts that tell of one call find each other
NEIGHBOURS = 32  # and among which they do so by their times alone
MENTIONS = 16  # of one call
ASKED = 64  # the latest calls that replies have asked for
TOOLS = 1000
INSTRUMENTORS = 16

_STAND_FOR_CALLS = ("tool", "retrieval", "handoff")
_SERVER = re.compile(r".*(?:__|[./:])(?=.)")
_PUNCTUATION = re.compile(r"[\W_]")


class Mention(Struct, array_like=True, gc=False):
    """One prompt's mention of a call. The call has no times, so it is put at the start of that prompt's span."""

    call: Call
    prompt_end: float
    source: str
    place: int  # among its turn's calls
    maybe_earlier: bool  # the user has spoken since, so it may belong to an earlier run
    duplicate: bool = False

    def rank(self) -> tuple[object, ...]:
        """Of two mentions of one call, the lower counts: the one that saw more go wrong, and then the earlier."""
        call = self.call
        return -call.failed, -call.empty, self.source, self.maybe_earlier, call.start, self.prompt_end

    def coincides(self, other: "Mention") -> bool:
        """Whether two instrumentors have told of one prompt, each in its own words."""
        return (
            self.source != other.source
            and (self.place, self.call.name) == (other.place, other.call.name)
            and self.call.start < other.prompt_end
            and other.call.start < self.prompt_end
        )


class Inferred(Struct, array_like=True, gc=False):
    traced: dict[str, float] = {}  # the tools that have spans, and when the first of each ended
    named: dict[str, int] = {}  # the tools that prompts name, and how many calls detectors have heard of from those
    first_reply: float | None = None  # the earliest end of a model call
    last_reply: float = 0.0  # the latest end of one whose prompt tells of calls
    mentions: dict[int, list[Mention]] = {}  # by the call's identity
    settled: list[Call] = []  # calls that have left the window
    told: dict[str, int] = {}  # by instrumentor: how many different calls it has told of
    trusted: bool = True  # false while a tool span may be any of these calls
    totals: Totals | None = None  # of the calls that count
    asked: dict[str, Exchange] = {}  # by id: calls whose results a later prompt may hold alone

    @classmethod
    def after(cls, calls: Iterable[Call | Entry]) -> "Inferred":
        """For a run that has made these calls before the first prompt that tells of any."""
        inferred = cls()
        for call in calls:
            if call.kind == "model":
                inferred._note_reply(call.end)
            elif call.kind in _STAND_FOR_CALLS:
                inferred._note_span(call)
        return inferred

    def add_tool_span(self, step: Step) -> bool:
        """True if detectors have already heard of this call from a prompt."""
        if step.kind not in _STAND_FOR_CALLS:
            return False
        tool = tool_key(step.name)
        if self._note_span(step) and (self.mentions or self.settled):
            self.mentions = {key: same for key, same in self.mentions.items() if tool_key(same[0].call.name) != tool}
            self.settled = [call for call in self.settled if tool_key(call.name) != tool]
            self._recount()
        if self.named.get(tool) and step.end <= self.last_reply:
            self.named[tool] -= 1
            return True
        return False

    def add_model_span(self, step: Step) -> list[Step]:
        """The steps of the calls that this prompt is the first to tell of."""
        is_first = self._note_reply(step.end)
        if step.dialogue and (step.dialogue.asked or any(map(_is_bare, step.dialogue.exchanges))):
            step.dialogue = self._complete(step.dialogue)
        dialogue, untraced = step.dialogue, []
        if dialogue and dialogue.exchanges:
            self.last_reply = max(self.last_reply, step.end)
            for exchange in dialogue.exchanges:
                tool = tool_key(exchange.tool)
                if tool not in self.named and len(self.named) < TOOLS:
                    self.named[tool] = 0
                if tool not in self.traced and not exchange.turns_ago and exchange.kind == "tool":
                    untraced.append(exchange)
        if not (untraced or self.mentions or self.settled):
            return []
        if is_first or self.trusted != self._explains_every_span():
            self._recount()
        return list(self._add_turn(step, dialogue, untraced)) if dialogue and untraced else []

    def _complete(self, dialogue: Dialogue) -> Dialogue:
        """Gives bare results the calls that an earlier reply asked for.

        One that overtakes its call may have a span of its own, so it is only something that the model was shown.
        """
        exchanges, seen = [], dialogue.observation
        for exchange in dialogue.exchanges:
            if not _is_bare(exchange):
                exchanges.append(exchange)
            elif call := self.asked.get(exchange.call_id):
                exchanges.append(replace(exchange, tool=call.tool, arguments=call.arguments))
            else:
                seen = seen ^ exchange.result.exact if seen and exchange.result else None
        for call in dialogue.asked:
            self.asked.pop(call.call_id, None)
            self.asked[call.call_id] = call
        for oldest in list(islice(self.asked, max(0, len(self.asked) - ASKED))):
            del self.asked[oldest]
        return replace(dialogue, exchanges=tuple(exchanges), observation=seen)

    def calls(self) -> list[Call]:
        if not self.trusted:
            return []
        return self.settled + [one.call for same in self.mentions.values() for one in same if self._counts(one)]

    def make_firm(self, totals: Totals) -> None:
        """A call from a prompt may also have a span that is still to come, so the two are never added up."""
        self.add_to(totals, -1)
        totals.tool_calls = max(totals.tool_calls, *self.told.values(), 0)

    def add_to(self, totals: Totals, sign: int = 1) -> None:
        if own := self.totals:
            totals.tool_calls += sign * own.tool_calls
            totals.tool_errors += sign * own.tool_errors
            totals.empty_results += sign * own.empty_results

    def _note_reply(self, end: float) -> bool:
        if self.first_reply is not None and self.first_reply <= end:
            return False
        self.first_reply = end
        return True

    def _note_span(self, span: Call | Entry | Step) -> bool:
        """True if this is the tool's first span so far."""
        # No prompt needs to name a retrieval or a handoff, so these count as if they came after every prompt.
        tool, end = tool_key(span.name), span.end if span.kind == "tool" else inf
        if tool not in self.traced and len(self.traced) >= TOOLS:
            tool = ""  # which no prompt names
        if tool in self.traced and self.traced[tool] <= end:
            return False
        self.traced[tool] = end
        return True

    def _explains_every_span(self) -> bool:
        """A tool span that a later prompt does not name may be any of its calls, under another name."""
        return all(tool in self.named or end > self.last_reply for tool, end in self.traced.items())

    def _add_turn(self, step: Step, dialogue: Dialogue, exchanges: list[Exchange]) -> Iterator[Step]:
        maybe_earlier = dialogue.after_user and bool(step.parent_id)
        places: dict[str, int] = {}
        for exchange in exchanges:
            place = places[exchange.tool] = places.get(exchange.tool, -1) + 1
            empty = exchange.result is not None and exchange.result.empty and not exchange.failed
            call = Call(
                "tool", exchange.tool, step.start, step.start, failed=+exchange.failed, empty=+empty, inferred=True
            )
            if result := exchange.result:
                call = replace(call, result_size=result.size, fingerprint=call_fingerprint(exchange.arguments, result))
            mention = Mention(call, step.end, step.source, place, maybe_earlier)
            if self._add(_identity(exchange, place, dialogue), mention, len(exchanges)):
                if (tool := tool_key(exchange.tool)) in self.named:
                    self.named[tool] += 1
                yield _as_step(exchange, empty, step)
        if len(self.mentions) >= 2 * WINDOW:
            self._settle()

    def _add(self, identity: int, new: Mention, turn_size: int) -> bool:
        """True if this is a call that was not known, and it counts."""
        same = self.mentions.setdefault(identity, [])
        if len(same) >= MENTIONS:
            return False
        if new.source in self.told or len(self.told) < INSTRUMENTORS:
            is_new = all(old.source != new.source for old in same)
            self.told[new.source] = self.told.get(new.source, 0) + (is_new and self.trusted and self._counts(new))
        rivals = list(same)
        if len(self.told) > 1:
            near = islice(reversed(self.mentions.values()), NEIGHBOURS + 2 * turn_size)
            rivals += [old for others in near if others is not same for old in others if old.coincides(new)]
        was_counted = any(map(self._counts, rivals))
        for old in rivals:
            if old.rank() <= new.rank():
                new.duplicate = True
            else:
                self._count(old, -1)
                old.duplicate = True
        same.append(new)
        return self._count(new, 1) and not was_counted

    def _counts(self, mention: Mention) -> bool:
        began_here = self.first_reply is not None and self.first_reply <= mention.call.start
        return not mention.duplicate and (began_here or not mention.maybe_earlier)

    def _count(self, mention: Mention, sign: int) -> bool:
        if not (self.trusted and self._counts(mention)):
            return False
        self.totals = self.totals or Totals()
        count(self.totals, mention.call, sign)
        return True

    def _recount(self) -> None:
        self.trusted = self._explains_every_span()
        self.totals = total(self.calls())

    def _settle(self) -> None:
        leaving = [self.mentions.pop(key) for key in list(islice(self.mentions, len(self.mentions) - WINDOW))]
        self.settled = condense(self.settled + [one.call for same in leaving for one in same if self._counts(one)])


@lru_cache(maxsize=4096)
def tool_key(name: str) -> str:
    """What a span and a prompt have in common when they spell a tool's name differently.

    >>> tool_key("mcp__shop__search_orders") == tool_key("Search Orders")
    True
    """
    return _PUNCTUATION.sub("", _SERVER.sub("", name, 1)).lower() or name


def _identity(exchange: Exchange, place: int, dialogue: Dialogue) -> int:
    """The same in each prompt that tells of this call: a second instrumentor's, a retry's or a sub-agent's."""
    parts: tuple[object, ...] = exchange.tool, exchange.call_id, place, exchange.arguments and exchange.arguments.exact
    if len(exchange.call_id) < UNIQUE_ID or exchange.tool in exchange.call_id:
        parts += dialogue.position, exchange.result and exchange.result.exact
    return xxh3_64_intdigest(repr(parts).encode())


def _as_step(exchange: Exchange, empty: bool, prompt: Step) -> Step:
    """It has the ids of the model's span, so that a finding points to a span that exists."""
    return Step(
        prompt.trace_id,
        prompt.span_id,
        prompt.parent_id,
        prompt.agent,
        "tool",
        exchange.tool,
        start=prompt.start,
        end=prompt.start,
        arrival=prompt.arrival,
        source=prompt.source,
        dialect=prompt.dialect,
        run_id=prompt.run_id,
        call_id=exchange.call_id,
        failed=exchange.failed,
        arguments=exchange.arguments,
        result=exchange.result,
        empty=empty,
        actor=prompt.actor,
        dimensions=prompt.dimensions,
        inferred=True,
    )


def _is_bare(exchange: Exchange) -> bool:
    """A result that came without its call."""
    return exchange.arguments is None and exchange.tool == NAMELESS_TOOL
