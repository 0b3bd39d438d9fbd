"""Puts steps back in their order of arrival while the input is behind.

Workers catch up on their input partitions at different speeds, so in a backlog, or while one worker is away, a run's
later steps can overtake its earlier ones by minutes. Live traffic is never held.
"""

from math import inf
from operator import attrgetter

from spanwatch.common.formats import Format
from spanwatch.common.maps import SavedMap
from spanwatch.protocol.step import Step

BEHIND_SECONDS = 2.5
LONGEST_HOLD_SECONDS = 20.0  # better out of order than blind

Held = tuple[float, list[Step]]  # when they were sent
_HELD: Format[Held] = Format("held steps", Held)
_TIMES: Format[tuple[float, float, float]] = Format("clocks", tuple[float, float, float])
_CLOCKS = -1  # their key, among the offsets
in_order = attrgetter("arrival", "end", "span_id")


class Sequencer:
    """Its decisions rest on times in the records alone, so a replay makes the same ones."""

    def __init__(self, most_steps: float) -> None:
        self._most = most_steps
        # By the offset of their record.
        self._held: SavedMap[int, Held] = SavedMap(_HELD.pack, _HELD.unpack, weigh=lambda held: len(held[1]))
        self._watermark = self._moved = self._ticked = 0.0

    @property
    def waiting(self) -> bool:
        """Whether it holds steps, or would hold the next, until a tick says that the input has caught up."""
        return bool(self._held) or self._ticked - self._watermark > BEHIND_SECONDS

    def add(self, offset: int, steps: list[Step], sent: float) -> list[Step]:
        """The steps to apply now."""
        if not sent:
            return steps
        stuck = self._ticked - self._moved > LONGEST_HOLD_SECONDS
        behind = self._ticked - self._watermark > BEHIND_SECONDS or sent - steps[0].arrival > BEHIND_SECONDS
        if stuck or not behind:
            return self._release(inf) + steps if self._held else steps
        self._held.put(offset, (sent, steps))
        if self._held.weight <= self._most:
            return []
        arrivals = sorted(step.arrival for _, held in self._held.values() for step in held)
        return self._release(arrivals[len(arrivals) // 2])

    def tick(self, watermark: float, sent: float) -> list[Step]:
        if watermark > self._watermark or not self._moved:
            self._watermark, self._moved = watermark, sent
        self._ticked = sent
        self._held.touch(_CLOCKS)
        if sent - self._watermark <= BEHIND_SECONDS or sent - self._moved > LONGEST_HOLD_SECONDS:
            return self._release(inf)
        overdue = [steps[-1].arrival for since, steps in self._held.values() if sent - since > LONGEST_HOLD_SECONDS]
        return self._release(max([self._watermark, *overdue]))

    def _release(self, until: float) -> list[Step]:
        due: list[Step] = []
        for offset, (sent, steps) in list(self._held.items()):
            later = [step for step in steps if step.arrival > until]
            if len(later) < len(steps):
                due += [step for step in steps if step.arrival <= until]
                self._held.drop(offset)
                if later:
                    self._held.put(offset, (sent, later))
        return sorted(due, key=in_order)

    def changed(self) -> list[int]:
        return self._held.changed()

    def keys(self) -> list[int]:
        return [*self._held, _CLOCKS]

    def dump(self, key: int) -> bytes | None:
        return _TIMES.pack((self._watermark, self._moved, self._ticked)) if key == _CLOCKS else self._held.dump(key)

    def restore(self, key: int, value: bytes) -> None:
        if key == _CLOCKS:
            self._watermark, self._moved, self._ticked = _TIMES.unpack(value)
        else:
            self._held.restore(key, value)
