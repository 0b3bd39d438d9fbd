"""Feeds the history file from a thread of its own, so that no query or write holds up a kill."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from spanwatch.detectors.run import Summary
from spanwatch.history import History
from spanwatch.records import AnyRecord
from spanwatch.settings import Settings
from spanwatch.spans.step import Step
from spanwatch.streams.checkpoint import CannotSave

PRUNE_SECONDS = 60


async def in_thread(thread: ThreadPoolExecutor, file: str, write: Callable[[], None]) -> None:
    try:
        await asyncio.get_running_loop().run_in_executor(thread, write)
    except sqlite3.OperationalError as error:
        raise CannotSave(f"cannot write {file}: {error}") from None


class Archive:
    def __init__(self, settings: Settings, file: str = "history.db") -> None:
        self.history = History(settings.server.data_dir / file, settings.history)
        self.steps: list[Step] = []
        self.summaries: list[Summary] = []
        self.records: list[AnyRecord] = []
        self._thread = ThreadPoolExecutor(1, "history")
        self._pruned = time.time()

    def take(self, positions: dict[str, int] | None = None) -> Callable[[], Awaitable[None]]:
        """What has gathered so far, as a write that may be tried again."""
        batch = self.steps, self.summaries, self.records
        self.steps, self.summaries, self.records = [], [], []
        return partial(in_thread, self._thread, self.history.path.name, partial(self._write, *batch, positions))

    def _write(
        self, steps: list[Step], summaries: list[Summary], records: list[AnyRecord], positions: dict[str, int] | None
    ) -> None:
        if (now := time.time()) > self._pruned + PRUNE_SECONDS:
            self._pruned = now
            self.history.prune(now)
        if steps or summaries or records or positions:
            self.history.write(steps, summaries, records, positions)

    def close(self) -> None:
        self._thread.shutdown()
        self.history.close()
