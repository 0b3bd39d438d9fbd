"""Gives each call to the agent that made it, because six sub-agents that read one file are no loop.

Many frameworks wrap each turn in a span, which ends after its calls, just as a sub-agent's does. So a parent's
first turn is held until the parent ends, and shows which it is, or until a second turn does.
"""

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from spanwatch.detectors.builtin.loop.events import AGENT, SKIPPED, CourseEvent
from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.memory import Memory
from spanwatch.detectors.builtin.loop.track import Standards, Track
from spanwatch.detectors.builtin.loop.turns import Attempt, Participant, same_turn
from spanwatch.spans.step import Content

PARENTS = 32  # followed at once
HELD_CALLS = 32
LINKS = 8
STRAYS = "?"  # in place of a parent that never came


class Agents(Struct, array_like=True, omit_defaults=True, gc=False):
    """Each of these is by the id of a parent span."""

    links: dict[str, str] = {}  # the parents of the latest spans: a parent may seem to end before its child
    held: dict[str, list[Attempt]] = {}
    workers: dict[str, Participant] = {}

    def has(self, span_id: str) -> bool:
        return span_id in self.held or span_id in self.workers

    def link(self, event: CourseEvent) -> None:
        self.links[event.span_id] = event.parent_id
        if len(self.links) > LINKS:
            del self.links[next(iter(self.links))]

    def close(self, event: CourseEvent, standards: Standards) -> Invocation | Track | None:
        """A parent has ended. Returns the one call that stands for it, or the track that its calls have joined."""
        inside, worker = self.held.pop(event.span_id, []), self.workers.pop(event.span_id, None)
        if worker:
            worker.track.teach(standards)
        if event.role == SKIPPED or (event.call and event.call.arguments):
            return event.call
        if worker or event.role == AGENT:  # what takes several turns is an agent, whatever its span says
            return _sum_up(event.name, inside, worker)
        track = None
        for attempt in inside:
            attempt.opened = min(attempt.opened, event.start)  # branches side by side are then one turn
            track = self.give(event.parent_id, attempt, standards)
        return track

    def give(self, parent: str, attempt: Attempt, standards: Standards) -> Track | None:
        """The track that has gained the call, unless it is held."""
        if parent not in self.workers:
            parent = self._outermost(parent)
        worker = self.workers.get(parent)
        if worker is None:
            held = self.held.setdefault(parent, [])
            if not held or (len(held) < HELD_CALLS and same_turn(held[-1], attempt)):
                held.append(attempt)
                return self._shed(standards) if len(self.held) > PARENTS else None
            worker = self._start(parent, standards)
        worker.add(attempt, standards)
        return worker.track

    def are_strays(self, track: Track) -> bool:
        """Calls whose parents never came may be one agent's or many's."""
        return STRAYS in self.workers and self.workers[STRAYS].track is track

    def _outermost(self, parent: str) -> str:
        for _ in self.links:  # parents may form a cycle
            if parent not in self.links:
                break
            parent = self.links[parent]
        return parent

    def _start(self, parent: str, standards: Standards) -> Participant:
        if len(self.workers) >= PARENTS:
            del self.workers[min(self.workers, key=lambda key: self.workers[key].last.end)]
        held = self.held.pop(parent)
        worker = self.workers[parent] = Participant(held[0], Memory(), Track())
        for attempt in held:
            worker.add(attempt, standards)
        return worker

    def _shed(self, standards: Standards) -> Track | None:
        track = None
        for attempt in self.held.pop(next(parent for parent in self.held if parent != STRAYS)):
            track = self.give(STRAYS, attempt, standards)
        return track


def _sum_up(name: str, inside: list[Attempt], worker: Participant | None) -> Invocation:
    """To the agent above, a sub-agent is one call with no known result, whose arguments are all that it did."""
    calls = [worker.last.call] if worker else [attempt.call for attempt in inside]
    known = [(call.arguments, call.result) for call in calls if call.arguments]
    if not known:
        return Invocation(name, None, None)
    digest = xxh3_64_intdigest(worker.memory.keys if worker else repr(known).encode()) >> 1
    return Invocation(name, Content(0, digest, digest), None)
