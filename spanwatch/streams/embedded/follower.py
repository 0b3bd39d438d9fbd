"""Copies the journal to history, at its own pace."""

import asyncio
from contextlib import suppress

from spanwatch.history import History
from spanwatch.streams.archive import Archive, Batch, SetAside
from spanwatch.streams.checkpoint import CannotSave
from spanwatch.streams.embedded.journal import Journal

READ_ITEMS = 1000  # steps, summaries and records that are decoded while the event loop waits
WRITE_ITEMS = 30_000


class HistoryFollower:
    """After a restart it begins with the oldest entry. History takes no harm from what it is given twice."""

    def __init__(self, journal: Journal, archive: Archive[History]) -> None:
        self._journal, self._archive = journal, archive
        self.position = -1  # of the last entry that history has
        self._wanted = asyncio.Event()

    async def run(self) -> None:
        while True:
            self._wanted.clear()
            await self.catch_up()
            await self._wanted.wait()

    def wake(self) -> None:
        """Call it every few seconds at least, even if the journal has nothing new."""
        self._wanted.set()

    async def catch_up(self) -> None:
        """Store all that the journal holds now."""
        end = self._journal.flushed
        with suppress(SetAside, CannotSave):  # the next turn reads the same entries again
            while True:
                batch, position = Batch(), self.position
                while position < end and len(batch) < WRITE_ITEMS:
                    position = self._read(batch, position)
                    await asyncio.sleep(0)
                await self._archive.write(batch)
                self.position = position
                if position >= end:
                    return

    def _read(self, batch: Batch, after: int) -> int:
        """Add the next entries to the batch, and return the position of the last."""
        enough = len(batch) + READ_ITEMS
        for position, entry in self._journal.after(after):
            batch.steps += entry.steps
            batch.records += entry.records + entry.findings
            batch.summaries += entry.summaries
            if len(batch) >= enough:
                return position
        return self._journal.flushed
