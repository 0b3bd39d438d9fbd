"""Puts a run's spans in order, and reports what its course shows."""

from operator import attrgetter
from typing import get_args

import msgspec
from msgspec.structs import replace

from spanwatch.detectors.base import Detector, state
from spanwatch.detectors.builtin.loop.course import Course
from spanwatch.detectors.builtin.loop.events import CALL, HANDOFF, LINK, MODEL, ROLES, SKIPPED, CourseEvent
from spanwatch.detectors.builtin.loop.habits import Habit, LoopHabits
from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.requeue import LoopRequeue, report_failure
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.builtin.loop.track import TOOLS, Standards, Track
from spanwatch.detectors.builtin.loop.wording import describe
from spanwatch.detectors.finding import STRENGTH, Action, Finding
from spanwatch.detectors.run import Run
from spanwatch.spans.repeats import result_essence
from spanwatch.spans.step import Dialogue, Exchange, Kind, Step

WINDOW = 64  # a span is put in its place if no more than this many later ones came before it
RECENT_BYTES = 64 * 1024  # prompts that tell of many calls shorten that window
WATCHED_BYTES = 64 * 8

_encode = msgspec.msgpack.Encoder().encode
_decode_course = msgspec.msgpack.Decoder(Course).decode
_decode_events = msgspec.msgpack.Decoder(list[CourseEvent]).decode


class Loop(LoopSettings, Detector):
    """Judges a run's turns in the order of their spans' times, whatever the order of arrival.

    It keeps the latest spans, and where the run stood before them, so a late span makes it work through those again.
    Until a result or a reply comes twice no turn can be a repeat, and that work is put off.
    """

    kinds = get_args(Kind)
    escalates = True
    companions = (LoopHabits, LoopRequeue)

    recent: bytes = state(b"")  # events, packed: as objects they would take five times the memory
    count: int = state(0)  # of those
    latest: float = state(0.0)
    earlier_course: Course | None = state(None)  # before `recent`
    course: Course | None = state(None)  # after it; None while the work is put off
    results: bytes = state(b"")  # the latest results and replies, until one comes twice
    accounts: dict[str, bool] = state({})  # by tool: whether its content is on its own spans, or only in prompts
    most_repeats: dict[str, int] = state({})  # by tool, in the turns that are over
    said: int = state(0)  # the strength of the strongest finding so far
    taught: bool = state(False)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        # The prompts tell more of a whole turn than its own span does.
        role, out_of_date = LINK if step.whole_turn else ROLES[step.kind], False
        event = CourseEvent(step.end, step.start, role, step.span_id, step.parent_id)
        if role == MODEL:
            event.output_tokens = step.output_tokens
            if step.dialogue and not step.failed:
                out_of_date = self._add_dialogue(event, step, step.dialogue)
        elif role in (CALL, HANDOFF):
            if step.inferred:
                return None  # the prompt that told of it has been judged
            out_of_date = self._add_call(event, step)
        elif not step.parent_id or step.span_id == step.run_id:
            return None  # the root is no sub-agent
        else:
            event.name = step.name
        if self.count >= 2 * WINDOW or len(self.recent) > RECENT_BYTES:
            self._settle(run)
        self.recent += _encode(event)
        self.count += 1
        if step.end >= self.latest:
            self.latest = step.end
        elif self.course:
            out_of_date = True
        if out_of_date:
            return self._review(run)
        return self._judge(run, self.course, event) if self.course else None

    on_update = on_step  # the first account of a call is the innermost, which often has no content

    def on_close(self, run: Run) -> None:
        if not self.taught:
            self.taught = True
            self._teach(run)
            if (run.totals.tool_errors or run.failed) and "session" in run.dimensions:
                report_failure(run, [event.call for event in self._events() if event.call], self)
        if run.rooted:
            self.recent, self.count, self.earlier_course, self.course, self.results = b"", 0, None, None, b""
            self.accounts, self.most_repeats = {}, {}

    def _add_call(self, event: CourseEvent, step: Step) -> bool:
        """Whether the course must be worked out afresh."""
        event.name, tool, result = step.name, step.name, step.result
        if step.paused or step.killed:
            event.role = SKIPPED
            return False
        event.call = Invocation.of_step(step)
        if event.role == HANDOFF:
            return self.course is None
        if step.arguments and result and not self.accounts.get(tool) and len(self.accounts) < TOOLS:
            was_read_from_prompts = tool in self.accounts
            self.accounts[tool] = True
            if was_read_from_prompts:
                return True
        if self.course or (step.arguments is None and not step.failed):
            return False
        if step.failed and result and result.gist != result.masked and self._comes_again(result.masked):
            return True  # a failure's gist keeps its ids
        return self._comes_again(result_essence(result) if result else 0) or bool(self.tools)

    def _add_dialogue(self, event: CourseEvent, step: Step, dialogue: Dialogue) -> bool:
        """Whether the course must be worked out afresh."""
        event.name, event.actor, event.input_tokens, event.dialogue = step.name, step.actor, step.input_tokens, dialogue
        exchanges = self._drop_known_exchanges(event)
        new_tools = {exchange.tool: False for exchange in exchanges if exchange.tool not in self.accounts}
        if new_tools and len(self.accounts) < TOOLS:
            self.accounts |= new_tools
            return True
        if self.course:
            return False
        return bool(exchanges) or (dialogue.reply is not None and self._comes_again(dialogue.reply))

    def _drop_known_exchanges(self, event: CourseEvent) -> tuple[Exchange, ...]:
        """Returns the rest. A tool's own spans tell more than a prompt does, if they have its content."""
        if not (event.dialogue and event.dialogue.exchanges):
            return ()
        rest = tuple(each for each in event.dialogue.exchanges if not self.accounts.get(each.tool))
        if any(self.accounts.values()):  # a history without those tools' calls would make the others look like repeats
            rest = tuple(each for each in rest if not each.turns_ago)
        event.dialogue = replace(event.dialogue, exchanges=rest)
        return rest

    def _comes_again(self, fingerprint: int) -> bool:
        key = fingerprint.to_bytes(8)
        known = key in self.results
        self.results = b"" if known else self.results[-WATCHED_BYTES:] + key
        return known

    def _events(self) -> list[CourseEvent]:
        array_header = b"\xdd" + self.count.to_bytes(4)
        return sorted(_decode_events(array_header + self.recent), key=attrgetter("end"))

    def _settle(self, run: Run) -> None:
        events = self._events()
        course = self.earlier_course = self.earlier_course or Course()
        half = (len(events) + 1) // 2
        for event in events[:half]:
            self._follow(run, course, event)
        self.recent, self.count = b"".join(map(_encode, events[half:])), len(events) - half

    def _review(self, run: Run) -> Finding | None:
        """The strongest finding that the recent spans now give, if it is news."""
        course = self.course = _decode_course(_encode(self.earlier_course)) if self.earlier_course else Course()
        strongest = None
        for event in self._events():
            # What was said of a stretch is not said again: the run may have recovered since.
            strongest = self._judge(run, course, event, above=self.said) or strongest
        return strongest

    def _follow(self, run: Run, course: Course, event: CourseEvent) -> Track | None:
        self._drop_known_exchanges(event)
        if event.role == CALL and self.accounts.get(event.name) is False:
            event.role, event.call = SKIPPED, None  # this span has no content, and a prompt has
        return course.add(event, Standards(self, run, self.most_repeats))

    def _judge(self, run: Run, course: Course, event: CourseEvent, above: int = 0) -> Finding | None:
        track = self._follow(run, course, event)
        if not (track and track.now and track.now.action and track.turn and track.complete):
            return None
        action: Action = "notify" if course.agents.are_strays(track) else track.now.action
        if STRENGTH[action] <= above:
            return None
        tool, streak = track.turn.tool, track.now
        if action == "kill" and self.said < STRENGTH["kill"]:
            ending = "killed by habit" if streak.ground == "habit" else "killed"
            run.report(LoopHabits, tool, (streak.repeats[tool], ending))
        self.said = max(self.said, STRENGTH[action])
        return describe(
            track.turn, streak, action, streak.excuse or Habit.of(run, tool), self, run.totals, track.span_ids
        )

    def _teach(self, run: Run) -> None:
        """A run that was killed, or would have been, teaches nothing."""
        if self.said == STRENGTH["kill"]:
            return
        for track in self.course.tracks() if self.course else ():
            track.teach(Standards(self, run, self.most_repeats))
        ending = "failed" if run.failed or run.killed else "finished"
        for tool in self.accounts | self.most_repeats:
            run.report(LoopHabits, tool, (self.most_repeats.get(tool, 0), ending))
