"""Gives each call to the agent that made it, because six sub-agents that read one file are no loop.

Many frameworks wrap each turn in a span, which ends after its calls, just as a sub-agent's does. So a parent's
first turn is held until the parent ends, and shows which it is, or until a second turn does.
"""

from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from spanwatch.detectors.builtin.loop_calls import ToolCall
from spanwatch.detectors.builtin.loop_track import Attempt, Standing, Track, same_turn
from spanwatch.spans.step import Content

LINK: Final = 0
MODEL: Final = 1
CALL: Final = 2
AGENT: Final = 3
SKIPPED: Final = 4  # a call that was paused or killed

PARENTS = 32  # followed at once
HELD_CALLS = 32
LINKS = 8
STRAYS = "?"  # in place of a parent that never came


class Event(Struct, array_like=True, omit_defaults=True, gc=False):
    """A span, as far as loops care."""

    end: float
    start: float
    role: int
    span_id: str
    parent_id: str
    name: str = ""
    call: ToolCall | None = None


def delegation(name: str, digest: int = 0) -> ToolCall:
    """To the agent above, a sub-agent is one call with no known result, whose arguments are all that it did."""
    return ToolCall(name, Content(0, digest, digest), None)


def _sum_up(name: str, inside: list[Attempt], track: Track | None) -> ToolCall:
    known = [(each.call.arguments, each.call.result) for each in inside if each.call.arguments]
    if not known and not (track and track.seen):
        return ToolCall(name, None, None)
    return delegation(name, xxh3_64_intdigest(track.seen if track else repr(known).encode()) >> 1)


class Agents(Struct, array_like=True, omit_defaults=True, gc=False):
    """Takes a run's events in the order in which they ended."""

    models: int = 0
    thought: float = 0.0
    thinking: float = 0.0  # the middle of the latest model call
    links: dict[str, str] = {}  # the parents of the latest spans: a parent may seem to end before its child
    held: dict[str, list[Attempt]] = {}  # by parent
    tracks: dict[str, Track] = {}  # by parent

    def add(self, event: Event, ceiling: float) -> Track | None:
        """The track that has gained a call, if any."""
        role, span_id, call = event.role, event.span_id, event.call
        if role == MODEL and event.start >= self.thinking:  # else it is a second account of the same call
            self.models += 1
            self.thought += event.end - event.start
            self.thinking = (event.start + event.end) / 2
        if span_id in self.held or span_id in self.tracks:
            inside, track = self.held.pop(span_id, []), self.tracks.pop(span_id, None)
            if role == SKIPPED or (call and call.arguments):
                pass  # the call stands for whatever went on inside it
            elif track or role == AGENT:  # what takes several turns is an agent, whatever its span says
                call = _sum_up(event.name, inside, track)
            else:
                for attempt in inside:
                    attempt.opened = min(attempt.opened, event.start)  # branches side by side are then one turn
                    track = self._give(event.parent_id, attempt, ceiling)
                return track
        if call:
            attempt = Attempt(call, span_id, event.start, event.end, event.start, self.models, self.thought)
            return self._give(event.parent_id, attempt, ceiling)
        if role <= MODEL:
            self.links[span_id] = event.parent_id
            if len(self.links) > LINKS:
                del self.links[next(iter(self.links))]
        return None

    def _give(self, parent: str, attempt: Attempt, ceiling: float) -> Track | None:
        if parent not in self.tracks:
            for _ in self.links:  # parents may form a cycle
                if parent not in self.links:
                    break
                parent = self.links[parent]
        track = self.tracks.get(parent)
        if track is None:
            held = self.held.setdefault(parent, [])
            if not held or (len(held) < HELD_CALLS and same_turn(held[-1], attempt)):
                held.append(attempt)
                return self._shed(ceiling) if len(self.held) > PARENTS else None
            track = self._start(parent, ceiling)
        track.add(attempt, ceiling)
        return track

    def _start(self, parent: str, ceiling: float) -> Track:
        if len(self.tracks) >= PARENTS:
            del self.tracks[min(self.tracks, key=lambda key: self.tracks[key].last.end)]
        held, start = self.held.pop(parent), Standing()
        track = self.tracks[parent] = Track(held[0], bytearray(), start, start)
        for attempt in held:
            track.add(attempt, ceiling)
        return track

    def _shed(self, ceiling: float) -> Track | None:
        track = None
        for attempt in self.held.pop(next(parent for parent in self.held if parent != STRAYS)):
            track = self._give(STRAYS, attempt, ceiling)
        return track
