"""The file that holds the embedded server's checkpoints."""

import asyncio
import json
import logging
import sqlite3
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from pathlib import Path

import msgspec

from spanwatch.common.errors import UserError
from spanwatch.engine.stage import State
from spanwatch.history.store.database import open_database, scrub, transaction
from spanwatch.history.store.faults import check_whole, is_damage, may_pass
from spanwatch.streams.checkpoint import CannotSave, Checkpoint, Damaged

log = logging.getLogger(__name__)

_TABLE = "CREATE TABLE state (log TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (log, key))"


class StateFile:
    """Checkpoints, each under the name of its log. Without them a spared run could be killed, so damage stops us."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "state.db"
        try:
            if not self.path.exists():
                if (folder / "journal.db").exists():
                    raise self.lost("is missing")
                if (folder / "history.db").exists():
                    log.warning("there is no %s beside the history, so detection starts afresh", self.path)
            self._db = open_database(self.path, _TABLE)
            check_whole(self._db)
        except (OSError, sqlite3.Error) as error:
            if is_damage(error):
                raise self.lost(f"is damaged ({error})") from None
            raise UserError(f"cannot open {self.path}: {getattr(error, 'strerror', error)}") from None
        self._thread = ThreadPoolExecutor(1, "state")

    def lost(self, how: str) -> UserError:
        return UserError(
            f"{self.path} {how}. Restore the data folder from a backup. Or move state.db and journal.db, with any -wal "
            "files, out of the folder: history then stays, but open runs, baselines, what budgets have counted, "
            "standing orders, silences and unsent alerts are lost"
        )

    def checkpoint(self, log: str, states: Mapping[str, State], slice_seconds: float = inf) -> Checkpoint:
        """Restores `states` from that log."""
        try:
            return Checkpoint(states, self.read(log), partial(self._write, log), slice_seconds=slice_seconds)
        except (Damaged, ValueError, msgspec.DecodeError, sqlite3.DatabaseError) as error:
            raise self.lost(f"is damaged ({error})") from None

    def read(self, log: str) -> dict[str, bytes]:
        return dict(self._db.execute("SELECT key, value FROM state WHERE log = ?", (log,)))

    async def _write(self, log: str, items: dict[str, bytes | None]) -> None:
        def write() -> None:
            with transaction(self._db):
                if gone := [key for key, value in items.items() if value is None]:
                    keys = "SELECT value FROM json_each(?)"
                    self._db.execute(f"DELETE FROM state WHERE log = ? AND key IN ({keys})", (log, json.dumps(gone)))
                rows = [(log, key, value) for key, value in items.items() if value is not None]
                self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", rows)

        await self._in_thread(write)

    async def scrub(self) -> None:
        await self._in_thread(partial(scrub, self._db))

    async def _in_thread(self, write: Callable[[], None]) -> None:
        try:
            await asyncio.get_running_loop().run_in_executor(self._thread, write)
        except sqlite3.DatabaseError as error:
            if may_pass(error):
                raise CannotSave(f"cannot write {self.path}: {error}") from None
            raise self.lost(f"is damaged ({error})") from None

    def close(self) -> None:
        self._thread.shutdown()
        self._db.close()
