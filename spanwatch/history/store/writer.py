"""The one writer of the history file."""

import sqlite3
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from spanwatch.common import clock
from spanwatch.control.erasures import Erasures
from spanwatch.control.records import AnyRecord, Erasure
from spanwatch.detectors.run import Summary
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store import erasure, histogram, recordings, runs
from spanwatch.history.store import records as record_table
from spanwatch.history.store import steps as step_table
from spanwatch.history.store.database import Database, execute_rows, open_database, snapshot, transaction
from spanwatch.history.store.faults import check_whole, is_damage
from spanwatch.history.store.purging import Purge
from spanwatch.history.store.retention import Retention, believed_time
from spanwatch.history.store.rollups import DAY
from spanwatch.history.store.schema import TABLES
from spanwatch.migrations.tables import HISTORY_UPGRADES
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart

BOOKS = ("published", "unpublished", "shelves")  # the tables that a replica adds


def marker_beside(history: Path) -> Path:
    """It exists while that file is a copy of a Kafka topic, which a damaged file could not tell."""
    return history.with_suffix(".is-a-copy")


class History:
    """One thread at a time may write or prune. Any number may `read` meanwhile."""

    _SHARE_BYTES = 100  # about what a row of `shares` takes

    def __init__(self, path: Path, settings: HistorySettings, clock: Callable[[], float] = clock.now) -> None:
        self.path = Path(path)
        self.settings = settings  # may be replaced at any time
        self._clock = clock
        self.db = open_database(self.path, TABLES, HISTORY_UPGRADES)
        self.db.executescript("PRAGMA secure_delete = ON; PRAGMA cache_size = -32768; PRAGMA wal_autocheckpoint = 8000")
        self.db.create_function("merge", 2, histogram.merge, deterministic=True)
        try:
            self._prepare()
            runs.complete_catalog(self.db)
            self.orders = record_table.load(self.db, "kind = 'erasure'")  # to erase
        except Exception:
            self.close()
            raise
        self._erasures = Erasures(self.orders)
        self.purge = Purge(self.path)

    def _prepare(self) -> None:
        """A Kafka worker's file that is opened this way will no longer be a copy of its topic."""
        for table in BOOKS:
            self.db.execute(f"DROP TABLE IF EXISTS {table}")
        marker_beside(self.path).unlink(missing_ok=True)

    def write(
        self,
        steps: Sequence[Step] = (),
        summaries: Sequence[Summary] = (),
        records: Sequence[AnyRecord] = (),
        positions: dict[str, int] | None = None,
    ) -> None:
        """Store all of it or none. Anything may come twice, and in any order."""
        db, now = self.db, self._clock()
        orders = [record for record in records if isinstance(record, Erasure) and record not in self.orders]
        erasures = Erasures([*self.orders, *orders]) if orders else self._erasures
        traces = step_table.by_trace(steps)
        with transaction(db):
            for order in orders:
                self.purge.ask()
                erasure.carry_out(db, order, now)
            erased: set[str] = set()
            if erasures:
                named = {*traces, *(run.trace_id for run in summaries), *erasure.traces_named(records)}
                erased = self._erase(named, erasure.covered_traces(erasures, steps, summaries, records), erasures)
                traces = {trace_id: each for trace_id, each in traces.items() if trace_id not in erased}
                records = [kept for record in records if (kept := erasure.what_stays(erasures, record, erased))]
            step_table.write(db, traces, now)
            runs.write(db, summaries, erased, erasures)
            record_table.write(db, records)
            execute_rows(db, "INSERT OR REPLACE INTO positions VALUES {}", list((positions or {}).items()))
        if orders:
            self.orders, self._erasures = [*self.orders, *orders], erasures
            self.purge.carry_on(db)

    def record(self, parts: Sequence[RecordingPart]) -> None:
        """Store parts of recordings, unless they are erased or expired. They too may come twice, in any order."""
        oldest = self._clock() - self.settings.recordings_days * DAY
        covered = {part.trace_id for part in parts if self._erasures.cover(part.dimensions, recordings.began(part))}
        with transaction(self.db):
            erased = self._erase({part.trace_id for part in parts}, covered, self._erasures)
            recordings.write(self.db, [part for part in parts if part.trace_id not in erased and part.time >= oldest])

    def _erase(self, named: set[str], covered: set[str], erasures: Erasures) -> set[str]:
        """Erases the `covered` traces, and returns all that are erased among the `named`."""
        erased = erasure.already_erased(self.db, named)
        if covered - erased:
            erasure.erase_traces(self.db, covered - erased, erasures, self._clock())
            self.purge.ask()
        return erased | covered

    def positions(self) -> dict[str, int]:
        """How far each source had been read, as last written."""
        with self.read() as db:
            return dict(db.execute("SELECT name, position FROM positions"))

    def believed_time(self, running_seconds: float) -> float:
        """The time to prune by, given how long the server has run since it last asked."""
        with transaction(self.db):
            return believed_time(self.db, self._clock(), running_seconds)

    def prune(self, now: float) -> None:
        """Apply sampling, retention and the cap on size. Call it about once a minute."""
        recordings.prune(self.db, self.settings, now)
        Retention(self.db, self.settings, now, self._SHARE_BYTES).apply()
        self.purge.carry_on(self.db)

    def is_whole(self) -> bool:
        """Reads the whole file to find out."""
        try:
            check_whole(self.db)
        except sqlite3.Error as error:
            return not is_damage(error)
        return True

    def read(self) -> AbstractContextManager[Database]:
        return snapshot(self.path)

    def close(self) -> None:
        self.db.close()
