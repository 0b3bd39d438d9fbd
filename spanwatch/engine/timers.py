"""Deadlines for many keys, on a clock that the caller moves."""

from collections.abc import Iterator
from heapq import heappop, heappush
from math import ceil, inf
from typing import Generic, TypeVar

T = TypeVar("T")

SLOTS_A_SECOND = 16  # all that is in one slot fires at once, and a kill may have to wait for that


class Timers(Generic[T]):
    """A timer wheel: unlike in a heap of items, a cancelled timer leaves nothing behind."""

    def __init__(self) -> None:
        self.due = inf  # nothing fires before this
        self._slots: dict[int, dict[T, None]] = {}
        self._order: list[int] = []

    def set(self, item: T, when: float) -> int:
        """Returns the slot, which `cancel` needs."""
        slot = ceil(when * SLOTS_A_SECOND)
        items = self._slots.get(slot)
        if items is None:
            items = self._slots[slot] = {}
            heappush(self._order, slot)
            self.due = self._order[0] / SLOTS_A_SECOND
        items[item] = None
        return slot

    def cancel(self, item: T, slot: int) -> None:
        if items := self._slots.get(slot):
            items.pop(item, None)

    def fire(self, now: float) -> Iterator[tuple[T, float]]:
        """Each item that is due, with its time, in order. Timers that are set meanwhile take part."""
        while self.due <= now:
            when = self.due
            items = self._slots.pop(heappop(self._order))
            self.due = self._order[0] / SLOTS_A_SECOND if self._order else inf
            for item in items:
                yield item, when
