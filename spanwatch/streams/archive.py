"""Keeps the history file from a thread of its own. Whatever happens to that file, detection and kills go on."""

import asyncio
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Generic, TypeVar

from msgspec import Struct

from spanwatch.common.formats import NewerFormat
from spanwatch.control.records import AnyRecord, Erasure
from spanwatch.detectors.run import Summary
from spanwatch.history import History
from spanwatch.history.replica.replica import OutOfStep
from spanwatch.history.store.database import Database, snapshot
from spanwatch.history.store.faults import UNDECODABLE, DamagedFile, is_damage, may_pass, set_aside
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart
from spanwatch.settings import Settings
from spanwatch.streams.checkpoint import CannotSave

log = logging.getLogger(__name__)

T = TypeVar("T")
H = TypeVar("H", bound=History, covariant=True)

PRUNE_SECONDS = 60
RETRY_SECONDS = 0.5


class SetAside(Exception):
    """The file was damaged, and an empty one takes its place. The write was not made."""


class WriteSkipped(Exception):
    """It met a fault in spanwatch itself, which has been logged."""


class Unreadable(Exception):
    """History cannot be read just now. The message names the file."""


class Batch(Struct):
    """What history stores in one write."""

    steps: list[Step] = []
    summaries: list[Summary] = []
    records: list[AnyRecord] = []

    def __len__(self) -> int:
        return len(self.steps) + len(self.summaries) + len(self.records)


def history_path(settings: Settings) -> Path:
    return settings.server.data_dir / "history.db"


class Archive(Generic[H]):
    def __init__(self, settings: Settings, kind: type[H], erasures: Iterable[Erasure] = ()) -> None:
        """The file may be a backup from before some of the `erasures`."""
        self._kind = kind
        self.path = history_path(settings)
        self.settings = settings.history  # may be replaced at any time
        self.behind: str | None = None  # on Kafka: that it is catching up, and how far it is
        self.unsaved: str | None = None  # on Kafka: why the topic does not get it
        self._failure: str | None = None  # why the latest write failed
        self._history: H | None = None
        self._suspect: History | None = None  # a reader has found damage in its file
        self._erasures: list[AnyRecord] = [*erasures]  # that the file may lack
        self._thread = ThreadPoolExecutor(1, "history")
        self._pruned: float | None = None

    def open(self) -> None:
        """Now, so that no reader sees what was erased. Raises only if the file is from a newer spanwatch."""
        for _ in range(2):  # a file that is set aside needs a successor
            with suppress(SetAside, CannotSave, WriteSkipped):
                self._attempt(self._erase)

    def _erase(self, history: History) -> None:
        if missed := [erasure for erasure in self._erasures if erasure not in history.orders]:
            history.write(records=missed)
        self._erasures = []

    @property
    def problem(self) -> str | None:
        """Why history is out of date, if it is."""
        return self._failure or self.behind

    async def write(self, batch: Batch, positions: dict[str, int] | None = None) -> None:
        """Waits for as long as the file is locked or full. Raises SetAside.

        Call it often, even with nothing to write: it also prunes the file, and acts on damage that a reader found.
        """
        if self._pruned is None:  # the file must know the time before it has runs, or it could not tell a leap
            await self._store(lambda history: history.believed_time(0))
            self._pruned = time.monotonic()
        if (records := [*self._erasures, *batch.records]) or batch or positions:
            await self._store(lambda history: history.write(batch.steps, batch.summaries, records, positions))
            self._erasures = []
        if self._suspect or not self._history or time.monotonic() > self._pruned + PRUNE_SECONDS:
            running, self._pruned = time.monotonic() - self._pruned, time.monotonic()
            await self._store(lambda history: history.prune(history.believed_time(running)))

    async def record(self, parts: Sequence[RecordingPart]) -> None:
        """Waits and raises as `write` does."""
        if parts:
            await self._store(lambda history: history.record(parts))

    async def _store(self, work: Callable[[H], object]) -> None:
        with suppress(WriteSkipped):  # input that trips a bug of ours would hold history up for ever
            await self.call(work)

    async def call(self, work: Callable[[H], T], patient: bool = True) -> T:
        """On history's thread. Raises SetAside and WriteSkipped, and CannotSave unless it is `patient`."""
        while True:
            try:
                return await asyncio.get_running_loop().run_in_executor(self._thread, self._attempt, work)
            except CannotSave:
                if not patient:
                    raise
            await asyncio.sleep(RETRY_SECONDS)

    def _attempt(self, work: Callable[[H], T]) -> T:
        try:
            result = work(self._open())
        except (NewerFormat, OutOfStep):
            raise
        except Exception as error:
            if may_pass(error):
                self._report(f"cannot write {self.path}: {error}")
                raise CannotSave from None
            if self._is_damaged(error):
                self._set_aside(error)
                raise SetAside from None
            log.exception("a fault in spanwatch itself: a write to %s is skipped", self.path)
            raise WriteSkipped from None
        if self._failure:
            log.info("%s can be written again", self.path)
        self._failure = None
        return result

    def _open(self) -> H:
        suspect, self._suspect = self._suspect, None
        history = self._history = self._history or self._kind(self.path, self.settings)
        if history is suspect:
            raise DamagedFile("a query found damage in it")
        if not (self.path.exists() and self.path.stat().st_size):
            raise DamagedFile("it was emptied or removed")
        history.settings = self.settings
        return history

    def _is_damaged(self, error: Exception) -> bool:
        return is_damage(error) or isinstance(error, UNDECODABLE) or not (self._history and self._history.is_whole())

    def _set_aside(self, cause: Exception) -> None:
        if self._history:
            self._erasures += self._history.orders
            self._history.close()
            self._history = None
        try:
            self._dispose(cause)
        except OSError as error:
            self._report(f"{self.path} is damaged ({cause}), and cannot be renamed: {error.strerror}")
            raise CannotSave from None

    def _dispose(self, cause: Exception) -> None:
        kept = set_aside(self.path)
        log.error(
            "%s is damaged (%s). It is set aside as %s, and history starts again in a new file; "
            "detection and kills go on",
            *(self.path, cause, kept.name),
        )

    def _report(self, problem: str) -> None:
        if self._failure is None:
            log.error("%s; detection and kills go on, and history will catch up", problem)
        self._failure = problem

    def damaged_files(self) -> list[str]:
        """Those that were set aside, and that nobody has removed yet."""
        return sorted(map(str, self.path.parent.glob("history.damaged-*.db")))

    @contextmanager
    def read(self) -> Iterator[Database]:
        """From any thread. Raises Unreadable."""
        history, behind = self._history, self.behind
        try:
            with snapshot(self.path) as db:
                yield db
        except (sqlite3.Error, *UNDECODABLE) as error:
            if behind and not is_damage(error):
                raise Unreadable(f"{behind}. Detection and kills go on") from None
            if is_damage(error) or not (self.path.exists() and self.path.stat().st_size):
                self._suspect = history
            raise Unreadable(f"history cannot be read from {self.path}: {error}. Detection and kills go on") from error

    def close(self) -> None:
        if history := self._history:
            history.purge.cancelled = True
        self._thread.shutdown()
        if self._history:
            self._history.close()
