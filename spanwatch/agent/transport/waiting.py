"""A short wait for what another thread does. It polls, so it suits threads, event loops and greenlets alike."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple


class Waiting(NamedTuple):
    is_over: Callable[[], object]
    seconds: float
    pause: float = 0.002

    def block(self) -> bool:
        """Returns whether it came to pass in time."""
        deadline = time.monotonic() + self.seconds
        while not (over := self.is_over()) and time.monotonic() < deadline:
            time.sleep(self.pause)
        return bool(over)

    def block_off_loop(self) -> None:
        """An event loop is never held up."""
        if not asyncio._get_running_loop():
            self.block()

    async def wait(self) -> None:
        deadline = time.monotonic() + self.seconds
        while not self.is_over() and time.monotonic() < deadline:
            await asyncio.sleep(self.pause)
