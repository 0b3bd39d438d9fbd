"""Carries a history file that is no copy of the topic, as after that was emptied, into the control process's.

Another worker sends its file in pieces, and keeps it until its own copy of history says that it has been merged.
"""

import asyncio
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from spanwatch.common import clock
from spanwatch.common.formats import Format
from spanwatch.history import History
from spanwatch.history.replica.entries import PIECE_BYTES
from spanwatch.history.replica.merging import merge
from spanwatch.history.replica.replica import Replica
from spanwatch.history.store.faults import UNDECODABLE, check_whole, is_damage, move, remove, set_aside
from spanwatch.history.store.schema import get_mark, raise_mark
from spanwatch.streams.kafka.history.copy import HistoryCopy
from spanwatch.streams.kafka.outbound import Outbound
from spanwatch.streams.kafka.outgoing import OutgoingRecord

log = logging.getLogger(__name__)


class FilePiece(Struct, array_like=True):
    id: Annotated[str, Meta(pattern=r"^[0-9a-f]{16}\Z")]
    size: int  # of the whole file
    start: int
    data: bytes


FILE_PIECE: Format[FilePiece] = Format("a piece of a history file", FilePiece)


def _id_of(file: Path) -> str:
    return file.stem.rpartition("-")[2]


def _mark_of(file: Path) -> str:
    return f"carried {_id_of(file)}"


async def is_carried(file: Path, copy: HistoryCopy) -> bool:
    return bool(await copy.call(lambda replica: get_mark(replica.db, _mark_of(file))))


async def prepare(file: Path, copy: HistoryCopy) -> bool:
    """Carry out in the file the erasures that it has missed. False if it is damaged, and now set aside."""

    def work(replica: Replica) -> bool:
        try:
            with closing(History(file, replica.settings)) as earlier:
                check_whole(earlier.db)
                earlier.write(records=replica.orders)
                earlier.purge.carry_on(earlier.db, at_once=True)
        except (sqlite3.Error, *UNDECODABLE) as error:
            if isinstance(error, sqlite3.Error) and not is_damage(error):
                raise
            _give_up(file, error)
            return False
        return True

    return await copy.call(work)


def _give_up(file: Path, error: Exception) -> None:
    kept = set_aside(file)
    log.error("%s is damaged (%s), and cannot be carried over. It is set aside as %s", file, error, kept.name)


async def send(file: Path, topic: str, out: Outbound) -> None:
    size, start = file.stat().st_size, 0
    with file.open("rb") as source:
        while data := await asyncio.to_thread(source.read, PIECE_BYTES):
            piece = FILE_PIECE.pack(FilePiece(_id_of(file), size, start, data))
            await out.write([OutgoingRecord(topic, piece, None, 0)])
            start += len(data)


def receive(record: bytes, history: Path) -> None:
    """A whole file joins this worker's own earlier files. One that lacks its first pieces will be sent again."""
    piece = FILE_PIECE.unpack(record)
    partial = history.with_suffix(f".arriving-{piece.id}.db")
    if piece.start == 0:
        partial.unlink(missing_ok=True)
        partial.touch(0o600)
    if partial.exists() and partial.stat().st_size == piece.start:
        with partial.open("ab") as file:
            file.write(piece.data)
        if piece.start + len(piece.data) == piece.size:
            move(partial, history.with_suffix(f".earlier-{piece.id}.db"))


def drop_arrivals(history: Path) -> None:
    for partial in history.parent.glob("history.arriving-*.db"):
        remove(partial)


async def merge_in(file: Path, copy: HistoryCopy) -> None:
    def steps(replica: Replica) -> Iterator[None]:
        try:
            with closing(History(file, replica.settings)) as earlier:
                yield from merge(earlier, replica, clock.now())
        except UNDECODABLE as error:
            _give_up(file, error)
        raise_mark(replica.db, _mark_of(file), 1)

    if await prepare(file, copy):
        merging = await copy.call(steps)
        while await copy.call(lambda _: next(merging, "done"), patient=False) != "done":
            pass
        log.info("the history of %s has been carried over", file.name)
