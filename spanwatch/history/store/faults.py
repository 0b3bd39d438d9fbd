"""Tells a damaged SQLite file from one that is only locked or full, and moves it out of the way."""

import json
import sqlite3
import struct
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import cramjam
import msgspec

# SQLite does not look inside a value, so damage there shows only when the value is decoded.
UNDECODABLE = (msgspec.DecodeError, cramjam.DecompressionError, json.JSONDecodeError, struct.error, UnicodeDecodeError)

_SIDES = ("-shm", "-wal", "")
_DAMAGE = {sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB}
_PASSING = {
    *(sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL),
    *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN),
}


class DamagedFile(sqlite3.DatabaseError):
    """Damage that SQLite itself raises no error for."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def is_damage(error: Exception) -> bool:
    return _code(error) in _DAMAGE


def may_pass(error: Exception) -> bool:
    """Whether the cause lies outside the file: a lock, a full disk, a permission."""
    return isinstance(error, OSError | MemoryError) or _code(error) in _PASSING


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF  # the higher bits give details


def check_whole(db: sqlite3.Connection) -> None:
    """Reads the whole file, and raises if it is damaged."""
    (verdict,) = db.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise DamagedFile(verdict.splitlines()[-1])


def set_aside(path: Path) -> Path:
    name = path.name.partition(".")[0]
    kept = path.with_name(f"{name}.damaged-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.db")
    move(path, kept)
    return kept


def move(path: Path, target: Path) -> None:
    """Rename a file that is closed, together with its log, so that the two can still be opened."""
    for side in _SIDES:
        with suppress(FileNotFoundError):
            Path(f"{path}{side}").rename(f"{target}{side}")


def remove(path: Path) -> None:
    for side in _SIDES:
        Path(f"{path}{side}").unlink(missing_ok=True)
