"""The embedded server's files: a journal of its input, and its checkpoints."""

import json
import os
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from spanwatch.errors import UserError
from spanwatch.formats import Format
from spanwatch.history.database import Database, open_database, transaction
from spanwatch.records import AnyRecord
from spanwatch.spans.step import Step
from spanwatch.streams.archive import in_thread
from spanwatch.streams.host import Unavailable

Entry = tuple[list[Step], list[AnyRecord]]
_ENTRY: Format[Entry] = Format("a journal entry", Entry)


class Journal:
    """Input since the last checkpoint. It is written on the event loop: a commit is one write, and no fsync."""

    def __init__(self, folder: Path) -> None:
        path = folder / "journal.db"
        _check_unused(path)
        self._db = open_database(path, ["CREATE TABLE journal (position INTEGER PRIMARY KEY, entry BLOB NOT NULL)"])
        # The lock lasts as long as this process, so two servers cannot share a folder.
        self._db.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL;"
            "PRAGMA wal_autocheckpoint = 4000; BEGIN IMMEDIATE; COMMIT"
        )
        self.position = -1
        self._released = -1

    def after(self, position: int) -> Iterator[Entry]:
        """The entries that a checkpoint at `position` does not include."""
        self.position = position
        rows = self._db.execute("SELECT position, entry FROM journal WHERE position > ? ORDER BY 1", (position,))
        for self.position, entry in rows:
            yield _ENTRY.unpack(entry)

    def append(self, steps: list[Step], records: list[AnyRecord]) -> None:
        try:
            self._db.execute("INSERT INTO journal VALUES (?, ?)", (self.position + 1, _ENTRY.pack((steps, records))))
        except sqlite3.OperationalError as error:
            raise Unavailable(f"cannot write journal.db: {error}") from None
        self.position += 1

    def release(self, position: int) -> None:
        if position > self._released:
            with suppress(sqlite3.OperationalError):  # on a full disk, the next release does it
                self._db.execute("DELETE FROM journal WHERE position <= ?", (position,))
                self._released = position

    def scrub(self) -> None:
        _scrub(self._db)

    def close(self) -> None:
        self._db.close()


def _scrub(db: Database) -> None:
    """Deleted rows stay in free pages and in the log until the file is rewritten."""
    with suppress(sqlite3.OperationalError):
        db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def _check_unused(path: Path) -> None:
    if os.access(path, os.W_OK):
        try:
            with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", timeout=1, uri=True)) as db:
                db.execute("PRAGMA user_version")
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise UserError(f"another spanwatch is using {path.parent}: give this one its own --data-dir") from None


class StateFile:
    """Checkpoints, each under the name of its log."""

    def __init__(self, folder: Path) -> None:
        table = "CREATE TABLE state (log TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (log, key))"
        self._db = open_database(folder / "state.db", [table])
        self._thread = ThreadPoolExecutor(1, "state")

    def read(self, log: str) -> dict[str, bytes]:
        return dict(self._db.execute("SELECT key, value FROM state WHERE log = ?", (log,)))

    async def write(self, log: str, items: dict[str, bytes | None]) -> None:
        await in_thread(self._thread, "state.db", partial(self._write, log, items))

    def _write(self, log: str, items: dict[str, bytes | None]) -> None:
        with transaction(self._db):
            if gone := [key for key, value in items.items() if value is None]:
                keys = "SELECT value FROM json_each(?)"
                self._db.execute(f"DELETE FROM state WHERE log = ? AND key IN ({keys})", (log, json.dumps(gone)))
            rows = [(log, key, value) for key, value in items.items() if value is not None]
            self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", rows)

    async def scrub(self) -> None:
        await in_thread(self._thread, "state.db", partial(_scrub, self._db))

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()
