"""Puts a run's spans in order, and reports what its turns call for."""

from functools import partial
from math import inf
from operator import attrgetter

import msgspec

from spanwatch.content.results.repeats import essence, result_essence
from spanwatch.detectors import Detector, Finding, Run, Step, Totals, state
from spanwatch.detectors.builtin.loop.fleet import LoopHabits, LoopRequeue, habit_of, report_failure
from spanwatch.detectors.builtin.loop.rows import Mark, Row
from spanwatch.detectors.builtin.loop.signs import SIMILAR_CALL, exemption
from spanwatch.detectors.builtin.loop.table import TOOLS, Counts, LoopSettings, decide, decide_duplicate
from spanwatch.detectors.builtin.loop.turns import HANDOFF, ROLES, Course, Event, event_of
from spanwatch.detectors.finding import STRENGTH
from spanwatch.detectors.outcome import went_badly
from spanwatch.detectors.wording import amount, count

WINDOW = 64  # a span is put in its place if no more than this many later ones came before it
RECENT_BYTES = 64 * 1024  # prompts that tell of many calls shorten that window

_encode = msgspec.msgpack.Encoder().encode
_decode_course = msgspec.msgpack.Decoder(Course).decode
_decode_events = msgspec.msgpack.Decoder(list[Event]).decode


class Loop(LoopSettings, Detector):
    """Judges a run's turns in the order of their spans' times, whatever the order of arrival.

    It keeps the latest spans, and where the run stood before them, so a late span makes it work through those again.
    Until something fails or comes twice there is nothing to find, and that work is put off.
    """

    kinds = tuple(ROLES)
    escalates = True
    companions = (LoopHabits, LoopRequeue)

    recent: bytes = state(b"")  # events, packed: as objects they would take five times the memory
    count: int = state(0)  # of those
    latest: float = state(0.0)
    before: bytes = state(b"")  # the course before `recent`, packed too
    present: Course | None = state(None)  # after it; None while the work is put off
    seen: set[int] = state(set())  # the fingerprints of the calls and replies until then
    accounts: dict[str, bool] = state({})  # the tools whose own spans have content
    said: int = state(0)  # the strength of the strongest finding so far
    hinted: float = state(inf)  # the start of the earliest turn that called for a hint
    taught: bool = state(False)

    @classmethod
    def _warns_of_kill(cls, finding: Finding) -> bool:
        return finding.evidence.get("row") != Row.NEW.label

    def on_step(self, run: Run, step: Step, again: bool = False) -> Finding | None:
        event = event_of(step, again)
        if event is None:
            return None
        if step.arguments and step.result and len(self.accounts) < TOOLS:
            self.accounts[step.name] = True
        if self.count >= 2 * WINDOW or len(self.recent) > RECENT_BYTES:
            self._settle(run)
        self.recent += _encode(event)
        self.count += 1
        if in_order := step.end >= self.latest:
            self.latest = step.end
        if not (self.present or self.before or step.failed or self._may_repeat(event)):
            return None
        finding = self._judge(run, self.present, event) if self.present and in_order else self._review(run)
        if finding:
            self.said = max(self.said, STRENGTH[finding.action])
        return finding

    def on_update(self, run: Run, step: Step) -> Finding | None:
        """The first account of a call is the innermost, which often has no content."""
        return self.on_step(run, step, again=True)

    def on_close(self, run: Run) -> None:
        if not self.taught:
            self.taught = True
            if not (self.said == STRENGTH["kill"] or run.killed or went_badly(run)):
                self._teach(run)
            if (run.totals.tool_errors or run.failed) and "session" in run.dimensions:
                report_failure(run, [event.call for event in self._events() if event.call], self)
        if run.rooted:
            self.recent, self.count, self.before, self.present, self.accounts, self.seen = b"", 0, b"", None, {}, set()

    def _may_repeat(self, event: Event) -> bool:
        prints: tuple[int | None, ...] = ()
        if call := event.call:
            prints = (result_essence(call.result), call.result.core) if call.result else ()
            prints += (essence(call.arguments),) if call.arguments else ()
        elif dialogue := event.dialogue:
            for exchange in dialogue.exchanges:
                if exchange.failed or not self.accounts.get(exchange.tool):
                    return True
            prints = (dialogue.reply,)
        if event.role == HANDOFF or not self.seen.isdisjoint(prints):
            return True
        self.seen.update(filter(None, prints))
        return False

    def _events(self) -> list[Event]:
        array_header = b"\xdd" + self.count.to_bytes(4)  # msgspec reads no stream of values
        return sorted(_decode_events(array_header + self.recent), key=attrgetter("end"))

    def _settle(self, run: Run) -> None:
        events, habits = self._events(), partial(habit_of, run)
        course = _decode_course(self.before) if self.before else Course()
        half = (len(events) + 1) // 2
        for event in events[:half]:
            course.add(event, self, habits)
        self.before = _encode(course)
        self.recent, self.count = b"".join(map(_encode, events[half:])), len(events) - half

    def _review(self, run: Run) -> Finding | None:
        """The strongest finding of the recent spans, unless it has been said: the run may have recovered since."""
        self.seen = set()
        course = self.present = _decode_course(self.before) if self.before else Course()
        findings = filter(None, [self._judge(run, course, event, above=self.said) for event in self._events()])
        return max(findings, key=lambda finding: (STRENGTH[finding.action], finding.urgent), default=None)

    def _judge(self, run: Run, course: Course, event: Event, above: int = 0) -> Finding | None:
        habits = partial(habit_of, run)
        turn = course.add(event, self, habits)
        if turn is None or ((mark := turn.mark).sign <= SIMILAR_CALL and not turn.duplicate):
            return None
        counts = turn.counts(habits)
        finding = decide(counts, mark, turn.end, course.total_usd, habits(mark.tool), self)
        # No kill without an earlier hint. A turn that a prompt recalls got its hint with an earlier request.
        was_hinted = turn.recalled or (self.hinted < turn.start and self.said >= STRENGTH["steer"])
        if finding.action == "kill" and not (was_hinted and turn.calls >= turn.expected):
            finding.action = "steer"
        if turn.duplicate:
            other = decide_duplicate(turn.duplicate, habits(turn.duplicate.tool))
            if STRENGTH[other.action] > STRENGTH[finding.action]:
                mark, finding = turn.duplicate, other
            finding.urgent |= other.urgent
        if finding.action == "steer":
            self.hinted = min(self.hinted, turn.start)
        if STRENGTH[finding.action] <= (0 if finding.urgent else above):
            return None
        return _describe(finding, mark, counts, run.totals, course.span_ids)

    def _teach(self, run: Run) -> None:
        if course := self.present:
            course.end_turn(partial(habit_of, run))
        duplicated, repeats = (course.duplicated, course.most_repeats) if course else ({}, {})
        for tool in self.accounts | duplicated | repeats:
            run.report(LoopHabits, tool, (repeats.get(tool, 0), tool in duplicated))


def _describe(finding: Finding, mark: Mark, counts: Counts, totals: Totals, span_ids: list[str]) -> Finding:
    repeats, (advice, hint) = max(counts.repeats.get(mark.tool, 0), mark.times), mark.sign.remedy
    what = mark.sign.words.format(
        tool=mark.tool,
        repeats=count(repeats, "time"),
        calls=count(mark.times or repeats + 1, "time"),  # a call's first time is no repeat, but a reader counts it
        turns=count(sum(counts.repeats.values()), "time"),
    )
    spent = amount(totals.cost_usd, "usd") if totals.cost_usd else amount(totals.tokens, "tokens")
    finding.summary = f"{what}{f' ({spent} spent so far)' if totals.tokens else ''}. {finding.summary}".strip()
    finding.subject = mark.tool if finding.urgent else ""  # or an earlier finding of the run would hide it
    finding.advice = f"{advice} {exemption(mark.tool)}"
    finding.hint = "" if finding.action == "notify" else hint
    finding.tool = mark.tool
    finding.span_ids = list(dict.fromkeys(span_ids))
    finding.evidence = {"pattern": mark.sign.name.lower(), "row": mark.row.label, "repeats": repeats}
    finding.evidence |= {"leeway": counts.leeway} if counts.leeway > 1 else {}
    finding.evidence |= {"tokens": totals.tokens, "cost_usd": totals.cost_usd}
    return finding
