"""Runs views of history off the event loop, and keeps them from crowding out intake."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from math import inf
from typing import TypeVar

from spanwatch.history.store.database import Database
from spanwatch.streams.host import Host

T = TypeVar("T")

SHARE = 0.04  # of a core, for reading, while the rest of the process is busy
BURST_SECONDS = 0.4
BUSY = 0.2  # of a core
_LOOK_BACK_SECONDS = 2.0  # intake pauses whenever it waits for the disk, which is not the same as being idle


class Pace:
    """Reading shares the GIL with intake. It runs freely in a quiet process, and on an allowance in a busy one."""

    def __init__(self) -> None:
        self._allowance = BURST_SECONDS
        self._samples = deque([(time.monotonic(), time.process_time())])  # of the CPU time of all other threads

    def run(self, work: Callable[[], T]) -> T:
        while self._refill() < 0:
            time.sleep(0.05)
        spent = time.thread_time()
        try:
            return work()
        finally:
            self._allowance -= time.thread_time() - spent

    def _refill(self) -> float:
        samples, now, others = self._samples, time.monotonic(), time.process_time() - time.thread_time()
        while len(samples) > 1 and samples[0][0] < now - _LOOK_BACK_SECONDS:
            samples.popleft()
        busy = others - samples[0][1] > BUSY * (now - samples[0][0])
        earned = SHARE * (now - samples[-1][0]) if busy else inf
        samples.append((now, others))
        self._allowance = min(BURST_SECONDS, self._allowance + earned)
        return self._allowance


_thread = ThreadPoolExecutor(1, "history-reader")
_pace = Pace()


async def read_history(host: Host, view: Callable[[Database], T]) -> T:
    """Raises Unreadable."""
    await host.history_current()

    def work() -> T:
        with host.history.read() as db:
            return view(db)

    return await asyncio.get_running_loop().run_in_executor(_thread, copy_context().run, _pace.run, work)
