"""Copies the journal to history, at its own pace."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from spanwatch.streams.archive import Archive, SetAside
from spanwatch.streams.checkpoint import CannotSave
from spanwatch.streams.embedded.journal import Journal, JournalEntry

READ_ITEMS = 1000  # steps, summaries and records that are decoded while the event loop waits
WRITE_ITEMS = 30_000
HELD_ITEMS = 100_000


class HistoryFollower:
    """After a restart it begins with the oldest entry. History takes no harm from what it is given twice."""

    def __init__(self, journal: Journal, archive: Archive) -> None:
        self._journal, self._archive = journal, archive
        self.position = -1  # of the last entry that history has
        # The journal's latest entries, by position. While history keeps up, they need not be read back.
        self._held: dict[int, JournalEntry] = {}
        self._held_items = 0
        self._wanted = asyncio.Event()

    def hold(self, entry: JournalEntry) -> None:
        """Take the entry that was just added to the journal."""
        if self._held_items < HELD_ITEMS:
            self._held[self._journal.position] = entry
            self._held_items += _items(entry)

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
                batch, position = JournalEntry(), self.position
                while position < end and _items(batch) < WRITE_ITEMS:
                    position = self._read(batch, position)
                    await asyncio.sleep(0)
                await self._archive.write(batch.steps, batch.summaries, batch.records + batch.findings)
                self.position = position
                self._held = {at: entry for at, entry in self._held.items() if at > position}
                self._held_items = sum(map(_items, self._held.values()))
                if position >= end:
                    return

    def _read(self, batch: JournalEntry, after: int) -> int:
        """Add the next entries to the batch, and return the position of the last."""
        enough = _items(batch) + READ_ITEMS
        for position, entry in self._entries(after):
            batch.steps += entry.steps
            batch.records += entry.records
            batch.summaries += entry.summaries
            batch.findings += entry.findings
            if _items(batch) >= enough:
                return position
        return self._journal.flushed

    def _entries(self, position: int) -> Iterator[tuple[int, JournalEntry]]:
        while position < self._journal.flushed and position + 1 in self._held:
            position += 1
            yield position, self._held[position]
        yield from self._journal.after(position)


def _items(entry: JournalEntry) -> int:
    return len(entry.steps) + len(entry.records) + len(entry.summaries) + len(entry.findings)
