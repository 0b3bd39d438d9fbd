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
GROUP_BYTES = 128 * 1024  # a group holds up the event loop


class Gathering(Generic[T]):
    """One group at a time, in the order of arrival. A request that comes after a pause does not wait."""

    def __init__(self, deal_with: Callable[[list[T]], Awaitable[None]], seconds: float) -> None:
        """At most `seconds` pass from one group to the next."""
        self._deal_with, self._seconds = deal_with, seconds
        self._waiting: deque[tuple[T, int]] = deque()
        self._bytes = 0
        self._added = self._dealt = 0  # requests
        self._progress = asyncio.Condition()
        self._worker: asyncio.Task[None] | None = None
        self._due = asyncio.Event()

    @property
    def waiting(self) -> bool:
        return bool(self._waiting)

    async def add(self, request: T, size: int, hurry: bool) -> None:
        """Once a group is full, each sender adds one request and waits. So none is far ahead of the others."""
        self._waiting.append((request, size))
        self._bytes += size
        self._added += 1
        if not self._worker:
            self._worker = asyncio.create_task(self._work())
        if self._bytes >= GROUP_BYTES:
            await self.catch_up()
        elif hurry:
            self._due.set()

    async def catch_up(self) -> None:
        """Returns once all that has been added is dealt with."""
        added = self._added
        if self._waiting:
            self._due.set()
        async with self._progress:
            await self._progress.wait_for(lambda: self._dealt >= added)

    async def _work(self) -> None:
        began, loop = -inf, asyncio.get_running_loop()
        try:
            while self._waiting:
                previous, began = began, time.monotonic()
                group = self._next_group()
                await self._deal_with(group)
                self._dealt += len(group)
                async with self._progress:
                    self._progress.notify_all()
                seconds = min(self._seconds, (began - previous) * ENOUGH_REQUESTS / len(group))
                timer = loop.call_later(began + seconds - time.monotonic(), self._due.set)
                await (asyncio.sleep(0) if self._due.is_set() else self._due.wait())
                timer.cancel()
        finally:
            self._worker = None
            self._due.clear()

    def _next_group(self) -> list[T]:
        group, enough = [], self._bytes - GROUP_BYTES
        while self._waiting and self._bytes > enough:
            request, size = self._waiting.popleft()
            group.append(request)
            self._bytes -= size
        if not self._waiting:
            self._due.clear()
        return group
