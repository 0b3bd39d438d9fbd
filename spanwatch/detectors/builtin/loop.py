"""Finds runs that have stopped making progress."""

from operator import attrgetter
from typing import get_args

import msgspec

from spanwatch.detectors.base import Detector, state
from spanwatch.detectors.builtin.loop_agents import AGENT, CALL, LINK, MODEL, SKIPPED, STRAYS, Agents, Event, delegation
from spanwatch.detectors.builtin.loop_calls import HUNCH, WAIT, ToolCall
from spanwatch.detectors.builtin.loop_track import Track
from spanwatch.detectors.builtin.loop_wording import describe
from spanwatch.detectors.finding import STRENGTH, Action, Finding
from spanwatch.detectors.run import Run
from spanwatch.spans.step import Kind, Step

WINDOW = 64  # a span is put in its place if no more than this many later ones came before it
RESULTS = 64

_ROLES = dict.fromkeys(get_args(Kind), LINK) | {"model": MODEL, "agent": AGENT, "workflow": AGENT}
_ROLES |= {"tool": CALL, "retrieval": CALL, "handoff": CALL}
_encode = msgspec.msgpack.Encoder().encode
_decode_agents = msgspec.msgpack.Decoder(Agents).decode
_decode_events = msgspec.msgpack.Decoder(list[Event]).decode


class Loop(Detector):
    """Judges a run's turns in the order of their spans' times, whatever the order of arrival.

    It keeps the latest spans, and where the run stood before them, so a late span makes it work through those again.
    Until a result comes twice, or a second call fails, no turn can be stale, and that work is put off.
    """

    kinds = get_args(Kind)
    escalates = True

    notify_at: float = 3.0
    steer_at: float = 4.0
    kill_at: float = 5.0
    polls: int = 30
    wait_seconds: float = 1800.0

    recent: bytes = state(b"")  # events, packed: as objects they would take five times the memory
    count: int = state(0)  # of those
    latest: float = state(0.0)
    settled: Agents | None = state(None)  # before `recent`
    current: Agents | None = state(None)  # after it; None while the work is put off
    results: bytes = state(b"")  # of the latest calls, until one comes twice
    said: int = state(0)  # the strength of the strongest finding so far

    @classmethod
    def check_settings(cls) -> None:
        if not 0 < cls.notify_at <= cls.steer_at <= cls.kill_at:
            raise ValueError("notify_at, steer_at and kill_at must be above 0, and in that order")
        if cls.polls < 1 or cls.wait_seconds < 0:
            raise ValueError("polls must be at least 1, and wait_seconds at least 0")

    def on_step(self, run: Run, step: Step) -> Finding | None:
        role, call, again = _ROLES[step.kind], None, False
        if role == CALL:
            if step.paused or step.killed:
                role = SKIPPED
            else:
                call = delegation(step.name) if step.kind == "handoff" else ToolCall.of(step)
                again = self.current is None and self._comes_again(call)
        elif not step.parent_id or step.span_id == step.run_id:
            return None  # the root is no sub-agent
        if self.count >= 2 * WINDOW:
            self._settle()
        event = Event(
            step.end, step.start, role, step.span_id, step.parent_id, "" if role == MODEL else step.name, call
        )
        self.recent += _encode(event)
        self.count += 1
        if step.end >= self.latest:
            self.latest = step.end
        elif self.current:
            again = True
        if again:
            return self._review(run)
        return self._judge(run, self.current, event) if self.current else None

    on_update = on_step  # the first account of a call is the innermost, which often has no content

    def on_close(self, run: Run) -> None:
        if run.rooted:
            self.recent, self.count, self.settled, self.current, self.results = b"", 0, None, None, b""

    def _comes_again(self, call: ToolCall) -> bool:
        if call.arguments is None and not call.failed:
            return False
        key = (call.result.masked if call.result and not call.failed else 0).to_bytes(8)
        known = self.results.find(key) >= 0
        self.results = b"" if known else self.results[-8 * RESULTS :] + key
        return known

    def _events(self) -> list[Event]:
        array_header = b"\xdd" + self.count.to_bytes(4)
        return sorted(_decode_events(array_header + self.recent), key=attrgetter("end"))

    def _settle(self) -> None:
        events = self._events()
        settled = self.settled = self.settled or Agents()
        for event in events[:WINDOW]:
            if track := settled.add(event, self.kill_at):
                self._action(settled, track)
        self.recent, self.count = b"".join(map(_encode, events[WINDOW:])), len(events) - WINDOW

    def _review(self, run: Run) -> Finding | None:
        """The strongest finding that the recent spans now give, if it is news."""
        agents = self.current = _decode_agents(_encode(self.settled)) if self.settled else Agents()
        strongest = None
        for event in self._events():
            # What was said of a stretch is not said again: the run may have recovered since.
            if (finding := self._judge(run, agents, event, above=self.said)) is not None:
                strongest = finding
        return strongest

    def _judge(self, run: Run, agents: Agents, event: Event, above: int = 0) -> Finding | None:
        track = agents.add(event, self.kill_at)
        if track is None or track.now.verdict < WAIT:
            return None
        action = self._action(agents, track)
        if action is None or STRENGTH[action] <= above:
            return None
        self.said = max(self.said, STRENGTH[action])
        return describe(track, action, run.totals)

    def _action(self, agents: Agents, track: Track) -> Action | None:
        now, call = track.now, track.last.call
        if track.calls < track.earlier_calls:
            return None  # the turn may yet be saved by a call that is still out
        if now.verdict == WAIT:
            notify, steer = now.polls >= self.polls, now.polls >= 2 * self.polls
            kill = now.polls >= 4 * self.polls and track.last.end - track.waiting_since >= self.wait_seconds
            sure = call.arguments is not None and call.result is not None
        elif now.verdict >= HUNCH:
            notify, steer, kill = now.level >= self.notify_at, now.level >= self.steer_at, now.level >= self.kill_at
            sure = now.verdict != HUNCH
        else:
            return None
        # Calls whose parents never came may be one agent's or many's.
        if not (steer and sure) or track is agents.tracks.get(STRAYS):
            return "notify" if notify else None
        if kill and 0 < track.steered < track.turns:
            return "kill"
        track.steered = track.steered or track.turns
        return "steer"
