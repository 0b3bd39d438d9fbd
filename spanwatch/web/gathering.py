"""Gathers small requests, so that they are dealt with in groups.

A process that wakes for one span spends most of its time on waking and on refilling the processor's caches.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")

ENOUGH_REQUESTS = 20  # a larger group would be little cheaper, so the wait is shorter where they come faster
GROUP_BYTES = 128 * 1024  # a group holds up the event loop. One request alone may be larger
AWAKE_SECONDS = 0.1  # after a hurried request, since its sender may have another
IDLE_TURN_SECONDS = 0.0001  # a turn of the event loop that is over this soon had next to nothing to do
QUIET_TURNS = 3
MOST_TURNS = 12


class Gathering(Generic[T]):
    """One group at a time, in the order of arrival. A request that comes after a pause does not wait."""

    def __init__(self, deal_with: Callable[[list[T]], Awaitable[None]], seconds: float, may_nap: bool) -> None:
        """At most `seconds` pass from one group to the next.

        With `may_nap`, an event loop that has nothing else to do sleeps through the wait, deaf to its sockets.
        """
        self._deal_with, self._seconds, self._may_nap = deal_with, seconds, may_nap
        self._waiting: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self._due = asyncio.Event()
        self._awake_until = -inf

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    def add(self, request: T, size: int, hurry: bool) -> None:
        self._waiting.append((request, size))
        self._bytes += size
        if hurry or self._bytes >= GROUP_BYTES:
            self.stay_awake(AWAKE_SECONDS)
            self._due.set()
        if not self._worker:
            self._worker = asyncio.create_task(self._work())

    def stay_awake(self, seconds: float) -> None:
        """Requests are still gathered, but the event loop takes no nap for that long."""
        self._awake_until = max(self._awake_until, time.monotonic() + seconds)

    async def _work(self) -> None:
        began = -inf
        try:
            while self._waiting:
                previous, began = began, time.monotonic()
                group = self._next_group()
                await self._deal_with(group)
                seconds = min(self._seconds, (began - previous) * ENOUGH_REQUESTS / len(group))
                await self._wait(began + seconds)
        finally:
            self._worker = None

    def _next_group(self) -> list[T]:
        group, enough = [], self._bytes - GROUP_BYTES
        while self._waiting and self._bytes > enough:
            request, size = self._waiting.popleft()
            group.append(request)
            self._bytes -= size
        if not self._waiting:
            self._due.clear()
        return group

    async def _wait(self, until: float) -> None:
        if self._due.is_set():
            await asyncio.sleep(0)
        elif self._may_nap and await self._falls_idle():
            time.sleep(max(0, until - time.monotonic()))
            await self._falls_idle()  # so that all that came meanwhile is read
        else:
            timer = asyncio.get_running_loop().call_later(until - time.monotonic(), self._due.set)
            await self._due.wait()
            timer.cancel()
            if not self._waiting:
                self._due.clear()

    async def _falls_idle(self) -> bool:
        """Lets the event loop take turns until it has run out of work. False if it stays busy, or we are hurried."""
        quiet, now = 0, time.monotonic()
        for _ in range(MOST_TURNS):
            if now < self._awake_until:
                return False
            await asyncio.sleep(0)
            before, now = now, time.monotonic()
            quiet = quiet + 1 if now - before < IDLE_TURN_SECONDS else 0
            if quiet == QUIET_TURNS:
                return not self._due.is_set()
        return False
