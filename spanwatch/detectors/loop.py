"""Finds runs that have stopped making progress."""

from typing import get_args

from xxhash import xxh3_64_intdigest

from spanwatch.detectors.base import Detector, state
from spanwatch.detectors.finding import Action, Finding
from spanwatch.detectors.loop_calls import HUNCH, WAIT, Attempt, attempt
from spanwatch.detectors.loop_track import Standing, Track, same_turn
from spanwatch.detectors.loop_wording import describe
from spanwatch.detectors.run import Run
from spanwatch.spans.step import Content, Kind, Step

PARENTS = 32  # followed at once
HELD_CALLS = 32
LINKS = 8
STRAYS = "?"  # in place of a parent that never came


class Loop(Detector):
    """Follows each agent of a run by itself, because six sub-agents that read one file are no loop.

    Many frameworks wrap each turn in a span, which arrives after its calls, just as a sub-agent's does. So a
    parent's first turn is held until the parent arrives, and shows which it is, or until a second turn does.
    """

    kinds = get_args(Kind)

    notify_at: float = 3.0
    steer_at: float = 4.0
    kill_at: float = 5.0
    polls: int = 30
    wait_seconds: float = 1800.0

    held: dict[str, list[Attempt]] = state({})  # by parent
    tracks: dict[str, Track] = state({})  # by parent
    links: dict[str, str] = state({})  # the parents of the latest spans, whose children may still come

    @classmethod
    def check_settings(cls) -> None:
        if not 0 < cls.notify_at <= cls.steer_at <= cls.kill_at:
            raise ValueError("notify_at, steer_at and kill_at must be above 0, and in that order")
        if cls.polls < 1 or cls.wait_seconds < 0:
            raise ValueError("polls must be at least 1, and wait_seconds at least 0")

    def on_step(self, run: Run, step: Step) -> Finding | None:
        kind = step.kind
        if kind == "tool" or kind == "retrieval":
            return self._on_call(run, step)
        if kind == "handoff":
            return self._on_delegation(run, step, 0)
        if kind == "agent" or kind == "workflow":
            return self._on_agent(run, step)
        span_id, links = step.span_id, self.links
        if span_id in self.held or span_id in self.tracks:
            return self._on_wrapper(run, step)
        links[span_id] = step.parent_id
        if len(links) > LINKS:
            del links[next(iter(links))]
        return None

    def on_update(self, run: Run, step: Step) -> Finding | None:
        if step.kind == "model":
            return self.on_step(run, step)
        # The first account of a call is the innermost, and often has no content. It waits under this one.
        if step.arguments is not None and (step.span_id in self.held or not (self.held or self.tracks)):
            return self._on_call(run, step)
        return self._on_wrapper(run, step)

    def on_close(self, run: Run) -> None:
        if run.rooted:
            self.held, self.tracks, self.links = {}, {}, {}

    def _on_call(self, run: Run, step: Step) -> Finding | None:
        if step.span_id in self.held or step.span_id in self.tracks:
            self._forget(step.span_id)  # the call stands for whatever went on inside it
        if step.paused or step.killed or (step.arguments is None and not (step.failed or self.held or self.tracks)):
            return None
        return self._add(run, step.parent_id, attempt(step, run.totals.llm_calls))

    def _on_agent(self, run: Run, step: Step) -> Finding | None:
        """To the agent above, a sub-agent is one call, whose arguments are all that it did."""
        if not step.parent_id or step.span_id == step.run_id:
            return None
        calls, track = self._forget(step.span_id)
        if not calls and track is None:
            return None
        done = track.seen if track else repr([(call.tool, call.arguments, call.result) for call in calls]).encode()
        return self._on_delegation(run, step, xxh3_64_intdigest(done) >> 1)

    def _on_delegation(self, run: Run, step: Step, digest: int) -> Finding | None:
        work = Content(0, digest, digest)
        call = Attempt(step.name, step.span_id, step.start, step.end, run.totals.llm_calls, work, None)
        return self._add(run, step.parent_id, call)

    def _on_wrapper(self, run: Run, step: Step) -> Finding | None:
        if step.span_id in self.tracks:
            return self._on_agent(run, step)  # what takes several turns is an agent, whatever its span says
        finding = None
        for call in self.held.pop(step.span_id, ()):
            call.start = min(call.start, step.start)  # branches that ran side by side are then one turn
            finding = self._add(run, step.parent_id, call)
        return finding

    def _forget(self, parent: str) -> tuple[list[Attempt], Track | None]:
        return self.held.pop(parent, []), self.tracks.pop(parent, None)

    def _add(self, run: Run, parent: str, call: Attempt) -> Finding | None:
        track = self.tracks.get(parent)
        if track is None:
            for _ in self.links:  # parents may form a cycle
                if parent not in self.links:
                    break
                parent = self.links[parent]
            track = self.tracks.get(parent)
        if track is None:
            calls = self.held.setdefault(parent, [])
            if not calls or (len(calls) < HELD_CALLS and same_turn(calls[-1], call)):
                calls.append(call)
                return self._shed(run) if len(self.held) > PARENTS else None
            track = self._start(parent)
        track.add(call, self.kill_at)
        now = track.now
        # A turn may yet be saved by a call that is still out.
        if now.verdict < WAIT or track.calls < track.earlier_calls:
            return None
        action = self._action(track) if parent != STRAYS else "notify" if now.level >= self.notify_at else None
        return action and describe(track, action, run.totals)

    def _start(self, parent: str) -> Track:
        calls = self.held.pop(parent)
        start = Standing()
        track = self.tracks[parent] = Track(calls[0], bytearray(), start, start)
        for call in calls:
            track.add(call, self.kill_at)
        if len(self.tracks) > PARENTS:
            del self.tracks[min(self.tracks.keys() - {parent}, key=lambda key: (self.tracks[key].latest, key))]
        return track

    def _shed(self, run: Run) -> Finding | None:
        """Calls whose parents never come may be one agent's or many's: enough to notify, and no more."""
        finding = None
        for call in self.held.pop(next(parent for parent in self.held if parent != STRAYS)):
            finding = self._add(run, STRAYS, call)
        return finding

    def _action(self, track: Track) -> Action | None:
        now, call = track.now, track.last
        if now.verdict == WAIT:
            notify, steer = now.polls >= self.polls, now.polls >= 2 * self.polls
            kill = now.polls >= 4 * self.polls and call.end - track.waiting_since >= self.wait_seconds
            sure = call.arguments is not None and call.result is not None
        elif now.verdict >= HUNCH:
            notify, steer, kill = now.level >= self.notify_at, now.level >= self.steer_at, now.level >= self.kill_at
            sure = now.verdict != HUNCH
        else:
            return None
        if not (steer and sure):
            return "notify" if notify else None
        if kill and 0 < track.steered < track.turns and not track.late:
            return "kill"
        track.steered = track.steered or track.turns
        return "steer"
