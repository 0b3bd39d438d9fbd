"""Sorts a run's model calls into contexts: the conversations that each call rereads and adds to.

A run has one for its main agent, and one for each sub-agent or side call. Spans do not say which call continues which,
so this goes by who made the call, and then by which context its number of input tokens fits best.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from msgspec import Struct

from spanwatch.detectors.run import Call

CHARACTERS_A_TOKEN = 4
CANDIDATES = 32  # the latest contexts, among which a call looks for its own
LOOK_AHEAD = 50  # model calls, within which a context must be taken up again to have been only set aside
SHARP_FALL = 0.8  # of a context's size. A smaller fall is old messages being trimmed
LEAP = 2  # times a context's size

_SLACK = 0.002  # seconds by which a call may seem to start before the one that it waited for has ended
_ANYONE = 0  # the caller of calls whose parent tells nothing, because each has a parent of its own


class ModelTurn(Struct, gc=False):
    """A model call, and the tool results that it was the first to read."""

    call: Call
    results: list[Call]
    unread: Sequence[Call] = ()  # tools that it asked for, if it is the run's last


class _OpenContext(Struct, gc=False, eq=False):
    turns: list[ModelTurn]
    caller: int
    place: int  # of its latest model call among the run's calls


def has_context(call: Call) -> bool:
    """Usage that only an agent's span stated, with a `count` of 0, is of an unknown number of calls."""
    return call.kind == "model" and call.input_tokens > 0 and call.count > 0


def contexts_of(calls: list[Call]) -> list[list[ModelTurn]]:
    """The turns of each context, in order."""
    return _Sorter(calls).sort()


class _Sorter:
    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self.models = [call for call in calls if has_context(call)]
        self.done = 0  # of `models`
        made = Counter([call.caller for call in self.models])
        self.to_come = {caller: number for caller, number in made.items() if number > 1}
        self.unread: dict[int, list[tuple[int, Call]]] = defaultdict(list)  # by caller, each with its place
        self.recent: list[_OpenContext] = []  # the latest last

    def sort(self) -> list[list[ModelTurn]]:
        contexts: list[list[ModelTurn]] = []
        for place, call in enumerate(self.calls):
            caller = call.caller if call.caller in self.to_come else _ANYONE
            if call.kind in ("tool", "retrieval"):
                self.unread[caller].append((place, call))
            elif has_context(call):
                self.done += 1
                if context := self._continued_by(call, caller):
                    self.recent.remove(context)
                else:
                    # Only the run's first call is taken to read what was fetched before its context began.
                    context = _OpenContext([], caller, place if contexts else -1)
                    contexts.append(context.turns)
                    del self.recent[:-CANDIDATES]
                context.turns.append(ModelTurn(call, self._read(context, call, caller)))
                context.caller, context.place = caller, place
                self.recent.append(context)
                if caller:
                    self.to_come[caller] -= 1
        if self.recent:
            last = self.recent[-1]
            last.turns[-1].unread = self._since(last, last.caller)
        return contexts

    def _continued_by(self, call: Call, caller: int) -> _OpenContext | None:
        if call.count > 1:
            return next((each for each in reversed(self.recent) if each.turns[-1].call.name == call.name), None)
        possible = [each for each in reversed(self.recent) if self._may_continue(each, call, caller)]
        if len(possible) > 1:
            possible = [each for each in possible if each.caller == caller] or possible
            return min(possible, key=lambda context: self._misfit(context, call, caller))
        return possible[0] if possible else None

    def _may_continue(self, context: _OpenContext, call: Call, caller: int) -> bool:
        last = context.turns[-1].call
        size = last.input_tokens / last.count
        if last.count == 1 and last.end > call.start + _SLACK:
            return False
        # Another agent or model that begins with far more, when no tool has run, has a prompt of its own.
        is_leap = call.input_tokens > LEAP * (size + last.output_tokens)
        if is_leap and (context.caller, last.name) != (caller, call.name) and not self._since(context, caller):
            return False
        if context.caller != caller:
            # A handoff, or the user's next turn: the earlier caller is done, and the new one reads all that it had.
            is_done = not context.caller or not self.to_come[context.caller]
            return is_done and call.input_tokens >= size and not self._is_waiting(context, call)
        if not caller and self._is_waiting(context, call):
            return False
        return call.input_tokens >= SHARP_FALL * size or (call.name == last.name and not self._resumes(size, call))

    def _is_waiting(self, context: _OpenContext, call: Call) -> bool:
        """Whether the call is made inside one of the context's tools, which is then a sub-agent."""
        return any(tool.end >= call.end > call.start and tool.count == 1 for tool in self._since(context, _ANYONE))

    def _resumes(self, size: float, call: Call) -> bool:
        """Whether later calls leap back to a context of this size. After compaction they climb back."""
        before = call.input_tokens
        for later in self.models[self.done : self.done + LOOK_AHEAD]:
            if later.input_tokens >= size:
                return later.input_tokens - size < size - before
            before = later.input_tokens
        return False

    def _misfit(self, context: _OpenContext, call: Call, caller: int) -> float:
        last = context.turns[-1].call
        characters = sum(tool.result_size or 0 for tool in self._since(context, caller))
        expected = (last.input_tokens + last.output_tokens) / last.count + characters / CHARACTERS_A_TOKEN
        return abs(call.input_tokens - expected)

    def _since(self, context: _OpenContext, caller: int) -> list[Call]:
        """The latest unread tool calls that began after the context's last model call."""
        pools = [islice(reversed(self.unread[each]), CANDIDATES) for each in {_ANYONE, caller, context.caller}]
        return [tool for pool in pools for place, tool in pool if place > context.place]

    def _read(self, context: _OpenContext, call: Call, caller: int) -> list[Call]:
        """Take the results that have come since the context's last model call."""
        results = []
        for each in {_ANYONE, caller, context.caller}:
            unread, running = self.unread[each], []
            while unread and unread[-1][0] > context.place:
                place, tool = unread.pop()
                if tool.count > 1:
                    continue
                if tool.end <= call.start + _SLACK:
                    results.append(tool)
                else:
                    running.append((place, tool))
            if running:
                unread += reversed(running)
        results.reverse()
        results = _outermost(results) if len(results) > 1 else results
        if call.count > 1 or (context.turns and context.turns[-1].call.count > 1):
            # Summed calls have no order, so their results come in partly before the summed model calls, partly after.
            results[:0] = [tool for tool in self.calls if tool.count > 1 and tool.kind in ("tool", "retrieval")]
        return results


def _outermost(results: list[Call]) -> list[Call]:
    """A retrieval inside a tool reaches the model as that tool's result."""
    kept, busy_until = [], 0.0
    for call in results:
        if call.kind == "tool":
            busy_until = max(busy_until, call.end)
        if call.kind == "tool" or call.end > busy_until:
            kept.append(call)
    return kept
