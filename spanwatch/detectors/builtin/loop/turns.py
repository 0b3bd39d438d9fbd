"""The first step: takes a run's events in the order in which they ended, and groups them into turns.

A turn is the calls that one model call asked for, or a model call that follows another and runs no tool.
"""

from itertools import groupby

from msgspec import Struct, field

from spanwatch.detectors.builtin.loop import rows
from spanwatch.detectors.builtin.loop.rows import FORBIDDEN, NEW, Mark, Memory, Row, key_of
from spanwatch.detectors.builtin.loop.signs import NEW_CALL, NEW_RESULT, Sign
from spanwatch.detectors.builtin.loop.table import TOOLS, Counts, Habits, LoopSettings
from spanwatch.detectors.invocation import Invocation, invocation_of
from spanwatch.protocol.step import Dialogue, Finish, Kind, Step

MODEL, CALL, AGENT, HANDOFF = 1, 2, 3, 5
ROLES: dict[Kind, int] = {"model": MODEL, "tool": CALL, "retrieval": CALL, "agent": AGENT, "handoff": HANDOFF}
USD_PER_TOKEN = 10 / 4_000_000  # for a call that has no price
BARE_TOKENS = 64  # a model call that only hands over writes no more than this
GROWTH_TOKENS = 16  # a conversation grows by at least this much between two replies
OVERLAP_SECONDS = 0.002  # some exporters round to milliseconds
TOOL_SECONDS = 0.25  # a tool call fits in such a gap, even if its span has not come
MODEL_SECONDS = 0.5  # and a model call in this one
PAUSE_SECONDS = 60.0
TURNS_OF_A_WAIT = 2  # repeats that follow a wait this closely are part of it
SHOWN_SPANS = 5
UNSEEN_CALLS = 32
_NO_DIALOGUE = Dialogue()


class Event(Struct, array_like=True, gc=False):
    """A span, as far as loops care."""

    end: float
    start: float
    role: int
    span_id: str
    parent_id: str
    name: str = ""
    call: Invocation | None = None
    output_tokens: int | None = None
    input_tokens: int | None = None
    dialogue: Dialogue | None = None
    actor: str = ""
    finish: Finish = ""
    usd: float = 0.0
    again: bool = False  # another span tells of the same call


def event_of(step: Step, again: bool) -> Event | None:
    """None for the root, for a call that did not run, and for one of which a prompt tells better."""
    role = ROLES.get(step.kind)
    if role is None or step.inferred or step.whole_turn or step.paused or step.killed:
        return None
    if role == AGENT and (not step.parent_id or step.span_id == step.run_id):
        return None
    event = Event(step.end, step.start, role, step.span_id, step.parent_id, step.name)
    if role == MODEL:
        event.input_tokens, event.output_tokens, event.actor = step.input_tokens, step.output_tokens, step.actor
        event.dialogue, event.finish = (None, "error") if step.failed else (step.dialogue, step.finish)
    elif role != AGENT:
        event.call = invocation_of(step)
    tokens = (step.input_tokens or 0) + (step.output_tokens or 0)
    event.usd, event.again = tokens * USD_PER_TOKEN if step.cost_usd is None else step.cost_usd, again
    return event


class Replies(Struct, array_like=True, gc=False):
    """The model calls since the last tool call."""

    count: int = 0
    said: Sign | None = None  # by the latest; None if it can have done nothing but hand over
    answered: bool = False  # it gave an answer that may be new, to a prompt that is unknown
    echoes: int = 0  # how many in a row have failed, or seemed to repeat themselves

    def mark_of(self, event: Event, dialogue: Dialogue, last: Event | None, memory: Memory) -> Mark | None:
        """`last` is the model call straight before this one, if any."""
        reply, prompt, tokens = dialogue.reply, dialogue.observation, event.input_tokens or 0
        earlier_tokens = None if reply is None else memory.swap((rows.REPLY, reply), tokens)
        bare = event.output_tokens is not None and event.output_tokens <= BARE_TOKENS
        if earlier_tokens is not None or (reply is None and bare):
            self.said = None
        else:
            self.said = Sign.TALKING_HANDOFF if reply is None or bare else NEW_RESULT
        self.answered = event.finish == "stop" and not dialogue.requests and prompt is None and earlier_tokens is None
        echoes, self.echoes = self.echoes + 1, 0
        if reply is not None and prompt is not None:
            before = memory.see((rows.DIALOGUE, reply, prompt))
            if last is None or 0 < before < memory.news:
                return None
            return Mark(Row.ANY_REPEAT, Sign.SAME_REPLY, event.name) if before else Mark(NEW, NEW_CALL)
        echoing = False
        if last and earlier_tokens is not None:  # one conversation grows, and a task that is passed down does not
            passed_down = bool(dialogue.requests) and tokens == earlier_tokens and event.parent_id != last.parent_id
            echoing = passed_down or tokens >= earlier_tokens + GROWTH_TOKENS
        if not (echoing or event.finish == "error"):
            return None
        self.echoes = echoes
        return Mark(Row.UNCOUNTED, Sign.UNKNOWN if echoing else Sign.MODEL_FAILURE, event.name, times=echoes)


class Placed(Struct, array_like=True, gc=False):
    mark: Mark
    start: float
    end: float
    parent_id: str = ""

    def is_part_of(self, call: "Placed") -> bool:
        """Calls of different tools under one parent only run side by side."""
        overlaps = self.start <= call.end and call.start <= self.end
        return overlaps and (self.parent_id != call.parent_id or self.mark.tool == call.mark.tool)


class Turn(Struct, array_like=True, gc=False):
    start: float = 0.0
    end: float = 0.0
    usd: float = 0.0
    paused: bool = False  # time has been let pass before it
    expected: int = 0  # calls. Until they have come, one of them may yet be new
    calls: int = 0
    unseen: list[Placed] = []  # calls with no content. Each is new, unless it is part of a call that has some
    best: Placed | None = None  # of the others
    duplicate: Mark | None = None  # its latest call, if that is one: it may alert however good the others are
    doubled: bool = False  # two spans tell of some call in it
    handoff: bool = False
    recalled: bool = False  # it took place in an earlier trace, and a prompt tells of it
    before: Counts = field(default_factory=Counts)

    @property
    def mark(self) -> Mark:
        """A turn is as good as its best call, unless it repeats what must not be repeated."""
        if self.best and (not self.unseen or self.best.mark.row is FORBIDDEN):
            return self.best.mark
        return min(each.mark for each in (self.best, *self.unseen) if each)

    def counts(self, habits: Habits) -> Counts:
        return self.before.after(self.mark, self.start, self.usd, habits)

    def add(self, call: Placed, known: bool) -> None:
        self.calls, best = self.calls + 1, self.best
        if call.end > self.end:
            self.end = call.end
        if not (known or call.mark.row is FORBIDDEN):
            if not (best and call.is_part_of(best)):
                self.unseen = [*self.unseen[-UNSEEN_CALLS:], call]
            return
        self.absorb(call)
        worst_wins = best and FORBIDDEN in (best.mark.row, call.mark.row)
        if best is None or (call.mark > best.mark if worst_wins else call.mark < best.mark):
            self.best = call

    def absorb(self, call: Placed) -> None:
        if self.unseen:
            self.unseen = [each for each in self.unseen if not each.is_part_of(call)]

    def add_unknown(self, sign: Sign, name: str, start: float = 0.0, end: float = 0.0) -> None:
        """Something that no span tells of, and that may be new."""
        self.unseen = [Placed(Mark(NEW, sign, name), start, end)]


class Course(Struct, array_like=True, gc=False):
    memory: Memory = field(default_factory=Memory)
    counts: Counts = field(default_factory=Counts)  # before `turn`
    turn: Turn | None = None
    next: Turn = field(default_factory=Turn)  # gathers what comes before its first call
    replies: Replies = field(default_factory=Replies)
    model: Event | None = None  # the latest
    asked_at: float = 0.0  # when the one before it ended
    told: tuple[str, int, int] | None = None  # what tells the latest exchanges from others
    giver: int = 0  # of the latest handoff, if no tool has run since
    last_wait: int = -TURNS_OF_A_WAIT  # a turn
    latest: float = 0.0
    total_usd: float = 0.0
    span_ids: list[str] = []  # of the latest turns since anything new worked
    traced: dict[str, bool] = {}  # the tools whose own spans have content, and so tell more than a prompt
    most_repeats: dict[str, int] = {}  # by tool, for habits to learn
    duplicated: dict[str, bool] = {}  # likewise

    def add(self, event: Event, settings: LoopSettings, habits: Habits) -> Turn | None:
        """The turn that has gained something, if any."""
        if 0 < self.latest <= event.start - PAUSE_SECONDS:
            self.next.paused = True
        if event.end > self.latest:
            self.latest = event.end
        if len(self.memory.turns) > rows.KEYS:
            self.memory.forget_oldest()
        if event.role == MODEL:
            return self._add_model(event, settings, habits)
        if call := event.call:
            if call.arguments and call.result and len(self.traced) < TOOLS:
                self.traced[event.name] = True
            return self._add_call(self._turn_of(event, habits), event, call, settings)
        if event.role == AGENT and self.replies.answered:  # the next sub-agent's task is unknown
            self.next.add_unknown(Sign.UNKNOWN, event.name, event.start, event.start)
        return None

    def end_turn(self, habits: Habits) -> None:
        if turn := self.turn:
            self._count(turn.mark, turn.start, turn.usd, habits)
        self.turn = None
        self.memory.turn += 1

    def _count(self, mark: Mark, start: float, usd: float, habits: Habits) -> None:
        memory, self.counts = self.memory, self.counts.after(mark, start, usd, habits)
        if mark.row is NEW:
            memory.news = memory.turn
        if mark.sign <= NEW_CALL:
            memory.new_call = memory.turn
        else:
            self._learn(mark.tool, self.counts.repeats.get(mark.tool, 0))
        if mark.sign is NEW_RESULT:
            memory.new_result = memory.turn

    def _learn(self, tool: str, repeats: int) -> None:
        if repeats > self.most_repeats.get(tool, 0) and (tool in self.most_repeats or len(self.most_repeats) < TOOLS):
            self.most_repeats[tool] = repeats

    def _begin_turn(self, event: Event, habits: Habits) -> Turn:
        last, turn, self.next = self.turn, self.next, Turn(before=self.counts)
        asked = len(self.model.dialogue.requests) if self.model and self.model.dialogue else 0
        turn.start, turn.end, turn.expected = event.start, event.end, asked or (last.calls if last else 0)
        turn.paused |= bool(last and self.model and not self.replies.count)  # no model asked: a program has waited
        self.end_turn(habits)
        self.span_ids = [*self.span_ids[1 - SHOWN_SPANS :], event.span_id] if self.counts.repeats else [event.span_id]
        self.turn, turn.before = turn, self.counts
        return turn

    def _turn_of(self, event: Event, habits: Habits) -> Turn:
        """Frameworks run the calls of a turn at once, or one straight after another."""
        turn = self.turn
        if turn and turn.calls:
            most_gap = MODEL_SECONDS if self.model and not self.replies.count else -OVERLAP_SECONDS
            if event.start < max(turn.start, turn.end + most_gap):
                return turn
        elif turn and self.model and turn.end == self.model.end:
            self.turn, self.next = None, Turn(usd=turn.usd, paused=turn.paused, unseen=turn.unseen)  # a tool did run
        return self._begin_turn(event, habits)

    def _is_waiting(self, turn: Turn) -> bool:
        return turn.paused or self.memory.turn - self.last_wait <= TURNS_OF_A_WAIT

    def _add_call(self, turn: Turn, event: Event, call: Invocation, settings: LoopSettings) -> Turn | None:
        treatment, memory, duplicate = settings.tools and settings.treatment(call.tool), self.memory, None
        turn.doubled |= event.again
        turn.usd, self.total_usd = turn.usd + event.usd, self.total_usd + event.usd
        if event.role == HANDOFF:
            if turn.handoff:
                return None  # a second account of it
            giver, turn.handoff = key_of(call.actor or call.tool), True
            said = NEW_RESULT if self.replies.count > 1 else self.replies.said  # someone has answered
            mark = rows.mark_of_handoff(call, memory, giver != self.giver if self.giver else None, said)
            self.giver = giver
        else:
            self.last_wait = memory.turn if call.waits() else self.last_wait
            self.giver = self.giver if turn.handoff else 0
            mark = rows.mark_of(call, memory, self._is_waiting(turn))
            duplicate = rows.duplicate_of(call, mark, memory, event.parent_id, not turn.doubled, treatment == "proof")
        if treatment == "never":
            mark, duplicate = min(mark, Mark(NEW, NEW_CALL, call.tool)), None
        elif duplicate and duplicate.row is FORBIDDEN:
            mark, duplicate = duplicate, None
        elif duplicate and len(self.duplicated) < TOOLS:
            self.duplicated[call.tool] = True
            self._learn(call.tool, duplicate.times - 1 if duplicate.sign is Sign.COPIES else 0)
        placed = Placed(mark, event.start, event.end, event.parent_id)
        turn.add(placed, known=event.role == HANDOFF or bool(call.arguments and call.result))
        self.next.absorb(placed)
        turn.duplicate, self.replies = duplicate, Replies()
        return turn

    def _add_model(self, event: Event, settings: LoopSettings, habits: Habits) -> Turn | None:
        last, dialogue, memory = self.model or event, event.dialogue or _NO_DIALOGUE, self.memory
        overlaps = last is not event and event.start < last.end - OVERLAP_SECONDS
        twin = overlaps and (event.again or last.again)  # both tell of one call
        if not twin:
            self.asked_at = event.start if last is event else last.end
            if self.next.usd > last.usd:  # earlier model calls were work of their own
                self.next.usd = last.usd
            asked = last.finish == "tool_calls" or (last.dialogue and last.dialogue.requests)
            if asked and self.replies.count and event.start - last.end >= TOOL_SECONDS:  # that call has no span
                self.next.add_unknown(NEW_CALL, "", last.end, event.start)
        turn = self._add_exchanges(event, dialogue, overlaps, settings, habits) if dialogue.exchanges else None
        if self.turn and self.turn.calls < self.turn.expected and not overlaps:
            turn, self.turn.expected = self.turn, 0  # no more will come
        usd = max(0.0, event.usd - last.usd) if twin else event.usd
        self.next.usd, self.total_usd = self.next.usd + usd, self.total_usd + usd
        if not memory.see((rows.PARENT, key_of(event.parent_id))) and overlaps and not (twin or dialogue.exchanges):
            self.next.add_unknown(Sign.UNKNOWN, event.name)  # a sub-agent has begun
        if dialogue.observation is not None and not memory.see((rows.PROMPT, dialogue.observation)):
            self.end_turn(habits)
            self._count(Mark(NEW, NEW_RESULT), event.start, 0.0, habits)
        self.model, self.replies.count = event, self.replies.count + (not twin) or 1
        if twin and (last.dialogue or not event.dialogue):
            return turn
        idle = self.replies.count > 1 and (twin or not overlaps)
        mark = self.replies.mark_of(event, dialogue, last if idle else None, memory)
        if mark is None or settings.treatment(event.name) == "never":
            return turn
        turn = self._begin_turn(event, habits)
        for each in turn.unseen if mark.row is not NEW else ():
            each.mark = Mark(NEW, Sign.UNKNOWN, event.name)
        if mark.sign is Sign.SAME_REPLY and self._is_waiting(turn):
            mark = Mark(Row.WAITING, Sign.WAITING, event.name)
        turn.best, turn.expected = Placed(mark, event.start, event.end), 0
        return turn

    def _add_exchanges(
        self, event: Event, dialogue: Dialogue, overlaps: bool, settings: LoopSettings, habits: Habits
    ) -> Turn | None:
        """Calls that a prompt tells of. They ran between the last model call and this one."""
        last = dialogue.exchanges[-1]
        told, self.told = self.told, (last.call_id, dialogue.position, last.result.exact if last.result else 0)
        if told == self.told and (last.call_id or overlaps):
            return None  # a retry, or a second account
        recalls, turn = not (self.model or self.turn), None
        untraced = [one for one in dialogue.exchanges if one.kind == "rejected" or one.tool not in self.traced]
        for turns_ago, exchanges in groupby(untraced, lambda one: one.turns_ago):
            if recalls or not turns_ago:
                at = Event(event.start, self.asked_at, CALL, event.span_id, event.span_id)
                turn = self._begin_turn(at, habits) if recalls else self._turn_of(at, habits)
                turn.recalled, turn.unseen, at.again = recalls, [], turn.calls > 0
                for one in exchanges:  # a prompt does not say who handed over
                    at.role, actor = (HANDOFF, "") if one.kind == "handoff" else (CALL, event.actor)
                    call = Invocation(one.tool, one.arguments, one.result, one.failed, actor=actor)
                    self._add_call(turn, at, call, settings)
        return turn
