"""The form of the log. A key is `LINEAGE/DIGEST/PIECE`, so that it names no user, and a large group has several pieces.

The lineage is drawn by the file that first fills an empty log. It tells that log's copies from any other file.
"""

import logging
import re
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol

from spanwatch.common.formats import Format
from spanwatch.history.replica.tables import RowGroup

log = logging.getLogger(__name__)

PIECE_BYTES = 900_000
TALLY = "tally"  # in place of a digest: how many groups the shelf has. It ends each publication

_KEY = re.compile(rb"([0-9a-f]+)/(\w+)/(\d+)")
_PIECE: Format[tuple[int, bytes]] = Format("a piece of history", tuple[int, bytes])  # with the number of pieces
_CONTENT: Format[RowGroup | int] = Format("a group of history's rows", RowGroup | int)


class LogEntry(NamedTuple):
    shelf: int
    key: bytes
    value: bytes | None


class LoggedEntry(Protocol):
    @property
    def offset(self) -> int: ...
    @property
    def key(self) -> bytes | None: ...
    @property
    def value(self) -> bytes | None: ...


class RowChange(NamedTuple):
    lineage: str
    digest: str
    content: RowGroup | int | None  # None for a tombstone
    pieces: int


def digest_of(group: RowGroup) -> str:
    return blake2b(f"{group.table} {group.key}".encode(), digest_size=12).hexdigest()


def pieces_of(content: RowGroup | int) -> list[bytes]:
    packed = _CONTENT.pack(content)
    starts = range(0, len(packed), PIECE_BYTES)
    return [_PIECE.pack((len(starts), packed[at : at + PIECE_BYTES])) for at in starts]


def entries_of(shelf: int, lineage: str, digest: str, pieces: list[bytes], had: int = 0) -> Iterator[LogEntry]:
    """With a tombstone for each further piece that the log `had`."""
    for number in range(max(len(pieces), had)):
        yield LogEntry(shelf, f"{lineage}/{digest}/{number}".encode(), pieces[number] if number < len(pieces) else None)


def changes_in(entries: Sequence[LoggedEntry]) -> tuple[list[RowChange], Sequence[LoggedEntry]]:
    """Also returns the first pieces of a group whose others are yet to be read.

    A group that lacks a piece is passed over: compaction took that piece, so a later version follows.
    """
    changes: list[RowChange] = []
    held: list[bytes] = []
    next_piece = None
    for entry in entries:
        if not (named := _KEY.fullmatch(entry.key or b"")):
            continue
        lineage, digest, number = named[1].decode(), named[2].decode(), int(named[3])
        if number == 0 or (digest, number) != next_piece or entry.value is None:
            held, next_piece = [], None
        if entry.value is None:
            changes += [RowChange(lineage, digest, None, 0)] if number == 0 else []
        elif number == len(held):
            try:
                count, piece = _PIECE.unpack(entry.value)
                held, next_piece = [*held, piece], (digest, number + 1)
                if len(held) == count:
                    whole, held = b"".join(held), []
                    changes.append(RowChange(lineage, digest, _CONTENT.unpack(whole), count))
            except ValueError as error:
                log.error("the record at offset %d of the history topic is passed over: %s", entry.offset, error)
    first_pieces = [entry for entry in entries if _KEY.fullmatch(entry.key or b"")][-len(held) :] if held else []
    return changes, first_pieces
