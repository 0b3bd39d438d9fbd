"""Shares the event loop among long jobs, so that none of them holds up a kill."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

TURN_SECONDS = 0.01
# A kill takes many short turns of the event loop, which must not each wait for another piece of a long job.
REST_SHARE, LONGEST_REST_SECONDS = 0.2, 0.05
SHORTEST_PAUSE_SECONDS = 0.25


class Turns:
    def __init__(self) -> None:
        self._queue = asyncio.Lock()  # it is fair, so the jobs take turns
        self._busy = 0.0  # the seconds that they have worked since the last rest

    async def share(self, pieces: Iterable[T]) -> AsyncIterator[T]:
        """Gives the pieces of a job, each when it is that job's turn."""
        began = time.monotonic()
        for piece in pieces:
            self._busy += time.monotonic() - began
            async with self._queue:
                if self._busy > TURN_SECONDS:
                    await asyncio.sleep(min(REST_SHARE * self._busy, LONGEST_REST_SECONDS))
                    self._busy = 0.0
            began = time.monotonic()
            yield piece
        self._busy += time.monotonic() - began


def next_pause(pause: float, load: float, longest: float) -> float:
    """For a chore that grows with the input. `load` is what came in the last pause, in chores of a good size.

    A long pause saves round trips, and a short one keeps a kill from waiting for a big chore.
    """
    return min(max(pause / load, SHORTEST_PAUSE_SECONDS), longest) if load else longest
