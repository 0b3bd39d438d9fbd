"""Opens versioned SQLite files, and writes to them in bulk."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

from spanwatch.common.formats import refuse_newer
from spanwatch.history.store.faults import DamagedFile

Database = sqlite3.Connection

LOCK_SECONDS = 1  # then the caller hears of the lock, and decides whether to try again


def open_database(path: Path, tables: str, upgrades: Sequence[str] = ()) -> Database:
    """Open or create a file that only its user can read, and bring it to the newest version.

    The script `tables` makes a new file. `upgrades` take an older one from version 1 to 2, from 2 to 3, and so on. A
    newer file is refused untouched. The connection commits each statement unless it is in `transaction`, and any one
    thread at a time may use it. Raises OSError and sqlite3.Error.
    """
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    newest = len(upgrades) + 1
    with ExitStack() as undo:
        if path.exists():
            scripts = upgrades[_version(path, newest) - 1 :]
        else:
            scripts = [tables]
            path.touch(0o600)  # SQLite gives its side files the same mode
            undo.callback(path.unlink)  # or it would pass for one that was emptied
        db = sqlite3.connect(path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False)
        undo.callback(db.close)
        db.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "PRAGMA journal_size_limit = 33554432; PRAGMA temp_store = MEMORY;"
        )
        if scripts:
            db.executescript(f"BEGIN; {';'.join(scripts)}; PRAGMA user_version = {newest}; COMMIT;")
        undo.pop_all()
    return db


def _version(path: Path, newest: int) -> int:
    # Asked read-only, because closing a writer would fold a newer version's log into its file.
    with snapshot(path) as db:
        version: int = db.execute("PRAGMA user_version").fetchone()[0]
    refuse_newer(path, version, newest)
    if version < 1:
        raise DamagedFile("it is empty")
    return version


@contextmanager
def snapshot(path: Path) -> Iterator[Database]:
    """A connection of its own that sees one moment of the file, and never holds up its writer."""
    read_only = f"{path.absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(read_only, timeout=LOCK_SECONDS, isolation_level=None, uri=True)) as db:
        db.executescript("PRAGMA temp_store = MEMORY; BEGIN")
        yield db


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def scrub(db: Database) -> None:
    """Deleted rows stay in free pages and in the log until the file is rewritten."""
    with suppress(sqlite3.OperationalError):
        db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def execute_rows(db: Database, statement: str, rows: Sequence[Sequence[object]]) -> None:
    """Run a statement that has `VALUES {}` in it for all of `rows`.

    `executemany` gives up the GIL for each row, and a busy event loop is slow to hand it back. Few sizes of
    statement keep them all in SQLite's cache.
    """
    done = 0
    for size in (512, 64, 8, 1):
        while len(rows) - done >= size:
            values = ",".join([f"({marks(rows[0])})"] * size)
            db.execute(statement.format(values), list(chain.from_iterable(rows[done : done + size])))
            done += size


def marks(values: Sequence[object]) -> str:
    return ",".join("?" * len(values))


def among(keys: Iterable[int]) -> str:
    """The SQL for a collection of integers, of any length, to follow `IN`."""
    return f"({','.join(map(int.__repr__, keys))})"
