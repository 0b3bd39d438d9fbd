"""The embedded server's journal: its input until a checkpoint has it, and all that history has yet to store."""

import asyncio
import logging
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from spanwatch.common.errors import UserError
from spanwatch.common.formats import Format
from spanwatch.control.records import AnyRecord, Receipt
from spanwatch.detectors.run import Summary
from spanwatch.history.store.database import Database, execute_rows, open_database, scrub, snapshot, transaction
from spanwatch.history.store.faults import check_whole, is_damage, may_pass, set_aside
from spanwatch.migrations.tables import JOURNAL_UPGRADES
from spanwatch.protocol.step import Step
from spanwatch.streams.checkpoint import CannotSave

log = logging.getLogger(__name__)

SYNC_SECONDS = 0.5  # with the time that the disk takes, what a power cut can lose
SMALL_BYTES = 32 * 2**20  # up to this size the file is quick to rewrite, and no threat to the disk
_LOG_PAGES, _PAGE_BYTES = 4000, 4096  # of SQLite's log, which then starts again from its beginning
_ENTRIES_AT_ONCE = 20  # dropped, when the journal is over its limit
_PAGES_AT_ONCE = 1000  # given back to the disk, after a backlog

# A change here needs a script in `migrations/tables.py`, which also gives the file its next version.
_TABLES = """
    CREATE TABLE journal (position INTEGER PRIMARY KEY, entry BLOB NOT NULL, by_operator INTEGER NOT NULL DEFAULT 0);
    CREATE TABLE checkpoint (position INTEGER);
    INSERT INTO checkpoint VALUES (-1)
"""


class JournalEntry(Struct, array_like=True, omit_defaults=True, gc=False):
    # Input, for the engine and for history.
    steps: list[Step] = []
    records: list[AnyRecord] = []
    # Output, for history alone.
    summaries: list[Summary] = []
    findings: list[AnyRecord] = []  # with their signals and incidents


_ENTRY: Format[JournalEntry] = Format("a journal entry", JournalEntry)


class Journal:
    """It is used on the event loop: a flush is a few writes, and no fsync."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "journal.db"
        try:
            self._db = self._open()
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"cannot open {self.path}: {getattr(error, 'strerror', error)}") from None
        # The position of the latest checkpoint that it was told of, and that of its latest entry.
        self.saved: int = self._number("SELECT position FROM checkpoint")
        self.position: int = max(self.saved, self._number("SELECT coalesce(max(position), -1) FROM journal"))
        self.problem: str | None = None  # why the latest flush failed
        self._unsynced = False
        self._released = self._dropped = self._kept_within = -1
        self._unflushed: list[tuple[int, bytes, int]] = []
        self._damage: UserError | None = None
        # What a former process left for history may include an order to erase.
        self._scrub_after: int | None = self.position
        self._log = Path(f"{self.path}-wal")  # SQLite holds no lock on this file, so we may open it too
        self._reserve()

    def _open(self) -> Database:
        try:
            return _open_alone(self.path)
        except sqlite3.DatabaseError as error:
            if not is_damage(error):
                raise
            log.error(
                "%s is damaged (%s). It is set aside as %s, which you may delete. The server goes on from its last "
                "checkpoint: later spans, and what history had not stored yet, are lost",
                *(self.path, error, set_aside(self.path).name),
            )
            return _open_alone(self.path)

    def _reserve(self) -> None:
        """Take the log's room now, so that operators' orders can still be saved when something else fills the disk."""
        if sys.platform == "linux":
            with suppress(OSError), self._log.open("r+b") as file:
                os.posix_fallocate(file.fileno(), 0, _LOG_PAGES * _PAGE_BYTES)

    def after(self, position: int) -> Iterator[tuple[int, JournalEntry]]:
        """The later entries, with their positions. Do not write to the journal before this is closed."""
        later = "SELECT position, entry FROM journal WHERE position > ? ORDER BY position"
        with self._naming_faults(), closing(self._db.execute(later, (position,))) as rows:
            for at, packed in rows:
                try:
                    yield at, _ENTRY.unpack(packed)
                except ValueError as error:
                    log.error("%s is damaged at entry %d, which is skipped: %s", self.path, at, error)
                    yield at, JournalEntry()

    def add(self, entry: JournalEntry) -> None:
        """It is in the file after the next `flush`."""
        by_operator = any(not isinstance(record, Receipt) for record in entry.records)
        self._unflushed.append((self.position + 1, _ENTRY.pack(entry), int(by_operator)))
        self.position += 1

    def flush(self) -> None:
        """Raises CannotSave, and then the next one tries again."""
        if not self._unflushed:
            return
        try:
            # An entry may be there already, from a flush that failed half way.
            execute_rows(self._db, "INSERT OR REPLACE INTO journal VALUES {}", self._unflushed)
        except sqlite3.DatabaseError as error:
            self.problem = str(failure := self._named(error))
            raise failure from None
        self._unflushed, self.problem, self._unsynced = [], None, True

    async def keep_synced(self) -> None:
        """Makes what was flushed survive a power cut."""
        while True:
            await asyncio.sleep(SYNC_SECONDS)
            if self._unsynced:
                self._unsynced = False
                try:
                    with self._log.open("r+b") as file:
                        await asyncio.to_thread(os.fsync, file.fileno())
                except OSError as error:
                    log.error("%s may not survive a power cut: %s", self.path, error.strerror)

    @property
    def flushed(self) -> int:
        """The position of the latest entry in the file."""
        return self.position - len(self._unflushed)

    def release(self, saved: int, stored: int) -> None:
        """Delete what both a checkpoint and history have. Raises UserError once the file has proved damaged."""
        released = min(saved, stored)
        with suppress(CannotSave), self._naming_faults():  # on a full disk, the next release does it
            if saved != self.saved or released > self._released:
                with transaction(self._db):
                    self._db.execute("UPDATE checkpoint SET position = ?", (saved,))
                    self._db.execute("DELETE FROM journal WHERE position <= ?", (released,))
                self.saved, self._released = saved, released
            if self._scrub_after is not None and released >= self._scrub_after and self._bytes() < SMALL_BYTES:
                self._scrub_after = None
                scrub(self._db)
                self._reserve()
            if self._bytes_of("freelist_count") > SMALL_BYTES:
                self._db.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
        if self._damage:
            raise self._damage

    def keep_within(self, most_bytes: int) -> int:
        """Drop the oldest entries that only history still needs, though no operator's. Returns how many."""
        if self._kept_within == self.saved:  # only a checkpoint makes more entries free to go
            return 0
        self._kept_within = self.saved
        oldest = (
            "SELECT position FROM journal WHERE position > ? AND position <= ? AND NOT by_operator ORDER BY 1 LIMIT ?"
        )
        dropped = 0
        with suppress(CannotSave), self._naming_faults():
            if self._bytes() > SMALL_BYTES:  # so that a backlog is never what fills the disk
                most_bytes = min(most_bytes, max(SMALL_BYTES, shutil.disk_usage(self.path).free))
            while self._bytes() > most_bytes:
                if not (rows := self._db.execute(oldest, (self._dropped, self.saved, _ENTRIES_AT_ONCE)).fetchall()):
                    break
                with transaction(self._db):
                    self._db.executemany("DELETE FROM journal WHERE position = ?", rows)
                self._dropped, dropped = rows[-1][0], dropped + len(rows)
        return dropped

    def scrub(self) -> None:
        """Overwrite all that the file holds now, as soon as it is released."""
        self._scrub_after = self.position

    def _bytes(self) -> int:
        return self._bytes_of("page_count") - self._bytes_of("freelist_count")

    def _bytes_of(self, pages: str) -> int:
        return self._number(f"PRAGMA {pages}") * _PAGE_BYTES

    def _number(self, query: str) -> int:
        return int(self._db.execute(query).fetchone()[0])

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise self._named(error) from None

    def _named(self, error: sqlite3.DatabaseError) -> CannotSave:
        if not may_pass(error):
            self._damage = UserError(f"{self.path} is damaged ({error}). Start the server again to set it aside")
        return CannotSave(f"cannot use {self.path}: {error}")

    def close(self) -> None:
        self._db.close()


def _open_alone(path: Path) -> Database:
    db = open_database(path, _TABLES, JOURNAL_UPGRADES)
    try:
        # The lock lasts as long as this process, so two servers cannot share a folder.
        db.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL;"
            f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}; BEGIN IMMEDIATE; COMMIT"
        )
        check_whole(db)
    except sqlite3.Error:
        db.close()
        raise
    return db


def check_unused(folder: Path) -> None:
    if os.access(path := folder / "journal.db", os.W_OK):
        try:
            with snapshot(path) as db:
                db.execute("PRAGMA user_version")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UserError(f"another spanwatch is using {folder}: give this one its own --data-dir") from None
