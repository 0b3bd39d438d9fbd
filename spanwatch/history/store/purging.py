"""Gets the bytes of erased rows out of the history file.

SQLite overwrites a deleted row, but not the copies that it left behind when it moved that row between pages. Only a
rewrite of the whole file reaches those.
"""

import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from spanwatch.history.store.database import LOCK_SECONDS, Database

SMALL_BYTES = 64 * 2**20
GATHER_SECONDS = 600  # a larger file is rewritten once for all the erasures of that time
_CHECK_EVERY = 100_000  # of SQLite's instructions


class Purge:
    def __init__(self, path: Path) -> None:
        self._path, self._note = path, path.with_suffix(".to-rewrite")  # the note outlasts a restart
        self.cancelled = False  # may be set from any thread

    def is_pending(self) -> bool:
        return self._note.exists()

    def ask(self) -> None:
        if not self.is_pending():
            self._note.touch(0o600)

    def carry_on(self, db: Database, at_once: bool = False) -> None:
        """Does what is due. Whatever a lock or a full disk prevents is tried again at the next call."""
        if not self.is_pending():
            return
        with suppress(sqlite3.OperationalError):
            rewritten = (at_once or self._is_due()) and self._rewrite()
            blocked, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()  # the log keeps old pages too
            if rewritten and not blocked:
                self._note.unlink()

    def _is_due(self) -> bool:
        waited = abs(time.time() - self._note.stat().st_mtime)  # both are the machine's time
        return self._path.stat().st_size < SMALL_BYTES or waited > GATHER_SECONDS

    def _rewrite(self) -> bool:
        # The writer's own connection would build the new file in memory.
        with closing(sqlite3.connect(self._path, timeout=LOCK_SECONDS, isolation_level=None)) as db:
            db.set_progress_handler(lambda: self.cancelled, _CHECK_EVERY)
            with suppress(sqlite3.OperationalError):
                db.execute("VACUUM")
                return True
        return False
