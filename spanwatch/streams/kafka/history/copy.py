"""A worker's copy of the history topic: how it is brought up to date, and what happens when it cannot be."""

import asyncio
import logging
import secrets
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from spanwatch.control.erasures import Erasures
from spanwatch.history.replica.replica import NotACopy, OutOfStep, Replica
from spanwatch.history.replica.tables import RUNS, shelf_of
from spanwatch.history.store.database import Database
from spanwatch.history.store.faults import move, remove
from spanwatch.history.store.recordings import folder_beside
from spanwatch.history.store.writer import marker_beside
from spanwatch.settings import Settings
from spanwatch.streams.archive import Archive, Batch, SetAside
from spanwatch.streams.kafka.consumers import Puller

log = logging.getLogger(__name__)

CATCHING_UP = "history is catching up"


def earlier_files(history: Path) -> list[Path]:
    """Those that wait to be carried over."""
    return sorted(history.parent.glob("history.earlier-*.db"))


class HistoryCopy(Archive[Replica]):
    def __init__(self, settings: Settings) -> None:
        """The first `call` opens the file, because a migration would hold up detection."""
        super().__init__(settings, Replica)
        self._shelves_loaded = 0

    async def aclose(self) -> None:
        await asyncio.to_thread(self.close)

    async def erase_missed(self, erasures: Erasures) -> bool:
        """Carries out those that the file lacks, and says whether there were any."""
        if not erasures:
            return False
        stored = await self.call(lambda replica: Erasures(replica.orders).orders)
        if missed := [order for id, order in erasures.orders.items() if id not in stored]:
            await self.write(Batch(records=[*missed]))
        return bool(missed)

    def fall_behind(self, shelves_loaded: int = 0, progress: str = "") -> None:
        """Readers are told so, and kept from the other shelves."""
        self._shelves_loaded, self.behind = shelves_loaded, f"{CATCHING_UP}{progress}"

    @contextmanager
    def read(self) -> Iterator[Database]:
        with super().read() as db:
            if self.behind:
                db.set_authorizer(self._authorize)
            yield db

    def _authorize(self, action: int, table: str | None, column: str | None, *_: str | None) -> int:
        if action != sqlite3.SQLITE_READ:
            return sqlite3.SQLITE_OK
        is_footnote = table == "runs" and column in ("open", "cost")  # a cost table's, on open runs, can be too low
        shelf = 0 if is_footnote else shelf_of(table or "")
        return sqlite3.SQLITE_OK if shelf < self._shelves_loaded else sqlite3.SQLITE_DENY

    async def load(self, source: Puller, check_files: bool) -> None:
        """Apply all that the topic has. The caller clears `behind`, once it has done what else is needed."""
        while True:
            try:
                if check_files:
                    await self.call(Replica.check_recordings)
                return await self._load(source)
            except SetAside:
                pass
            except OutOfStep as reason:
                self.fall_behind()
                await self._start_again(reason)

    async def _load(self, source: Puller) -> None:
        ends, offsets = await source.ends(), await self.call(Replica.offsets)
        if any(offsets[partition.partition] > end for partition, end in ends.items()):
            raise NotACopy("the history topic has been emptied or replaced")
        to_read = sum(end - offsets[partition.partition] for partition, end in ends.items())
        read = 0
        for partition in sorted(ends):
            shelf = partition.partition
            unfinished: Sequence[Any] = []
            async for records, reached in source.batches({partition: offsets[shelf]}, ends):
                if any(record.value for record in records):
                    self.fall_behind(shelf, f" ({min(99, 100 * read // to_read)}% loaded from Kafka)")
                unfinished = await self._apply(shelf, [*unfinished, *records], reached[partition])
                read += reached[partition] - offsets[shelf]
                offsets[shelf] = reached[partition]
            await self.call(partial(Replica.check_tally, shelf=shelf))
        if self.behind and await self.call(Replica.lineage):
            self.fall_behind(RUNS)  # runs wait for those that were not published
        await self.call(Replica.finish_loading)

    async def _apply(self, shelf: int, records: list[Any], position: int) -> Sequence[Any]:
        return await self.call(lambda replica: replica.apply(shelf, records, position))

    async def _start_again(self, reason: OutOfStep) -> None:
        def discard(replica: Replica) -> None:
            replica.close()
            self._history = None
            if isinstance(reason, NotACopy):
                move(self.path, kept := self.path.with_suffix(f".earlier-{secrets.token_hex(8)}.db"))
                log.info("%s will be carried over from %s: %s", self.path, kept.name, reason)
            else:
                log.info("%s is loaded again from Kafka: %s", self.path, reason)
            self._remove_copy()

        await self.call(discard)

    def _dispose(self, cause: Exception) -> None:
        self.fall_behind()
        if marker_beside(self.path).exists():  # set aside, it would be out of erasure's reach
            log.error("%s is damaged (%s). It is deleted, and loaded again from Kafka", self.path, cause)
            self._remove_copy()
        else:
            super()._dispose(cause)

    def _remove_copy(self) -> None:
        shutil.rmtree(folder_beside(self.path), ignore_errors=True)
        remove(self.path)
        marker_beside(self.path).unlink(missing_ok=True)
