"""Opens versioned SQLite files, and writes to them in bulk."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from spanwatch.errors import UserError
from spanwatch.formats import refuse_newer

Database = sqlite3.Connection


def open_database(path: Path, migrations: Sequence[str]) -> Database:
    """Open or create a file that only its user can read, and bring it to version `len(migrations)`.

    `migrations[n]` is the script that takes version n to n + 1. A newer file is refused untouched. The connection
    commits each statement unless it is in `transaction`, and any one thread at a time may use it.
    """
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))  # SQLite gives its side files the same mode
        # Asked read-only, because closing a writer would fold a newer version's log into its file.
        with closing(_open_read_only(path)) as probe:
            (version,) = probe.execute("PRAGMA user_version").fetchone()
        refuse_newer(path, version, len(migrations))
        db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
        db.executescript(
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "PRAGMA journal_size_limit = 33554432; PRAGMA temp_store = MEMORY;"
        )
        for number, script in enumerate(migrations[version:], version + 1):
            db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")
    except (OSError, sqlite3.Error) as error:
        raise UserError(f"cannot open {path}: {getattr(error, 'strerror', error)}") from None
    return db


def _open_read_only(path: Path) -> Database:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", timeout=30, isolation_level=None, uri=True)


@contextmanager
def snapshot(path: Path) -> Iterator[Database]:
    """A connection of its own that sees one moment of the file, and never holds up its writer."""
    with closing(_open_read_only(path)) as db:
        db.executescript("PRAGMA temp_store = MEMORY; BEGIN")
        yield db


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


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
