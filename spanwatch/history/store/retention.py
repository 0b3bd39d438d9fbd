"""Decides what goes: by the sample, by age, and when the file is too big."""

from collections import defaultdict
from math import inf

from prometheus_client import Counter, Gauge

from spanwatch.detectors.outcome import succeeded
from spanwatch.detectors.run import Summary
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store import histogram, records, rollups, runs, steps
from spanwatch.history.store.database import Database, among, execute_rows, transaction
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.schema import get_mark, raise_mark

SIZE = Gauge("spanwatch_history_bytes", "The size of the history file, without its free pages.")
EVICTED = Counter("spanwatch_history_evicted", "Rows dropped early to stay under history.max_megabytes.", ["tier"])

_BATCH = 1000
_LONG_KEPT = (*records.AUDITED, *records.RECEIPTS, *records.VERDICTS_AND_WITHDRAWALS, *records.JUDGEMENTS)
_SHORT_KEPT = ("finding", "fleet finding", "all clear", *records.INCIDENTS)
_WAIT_PER_LEAP = HOUR / DAY  # an hour of running for each day that is unaccounted for


def believed_time(db: Database, now: float, running_seconds: float) -> float:
    """The time by which data may be deleted. `running_seconds` have really passed since the last call.

    A server that starts 40 days after it last ran has either been off for that long, or has a wrong clock. Waiting
    tells them apart, since wrong clocks get corrected.
    """
    believed, waited = get_mark(db, "believed"), get_mark(db, "waited")
    running, note = waited + running_seconds, "INSERT OR REPLACE INTO marks VALUES ('believed', ?), ('waited', ?)"
    leap = now - believed - running
    if believed and leap > 2 * HOUR and running < leap * _WAIT_PER_LEAP:
        db.execute(note, (believed, running))
        return believed + running
    if waited or abs(now - believed) > HOUR:  # no more often, so that an idle server writes next to nothing
        db.execute(note, (now, 0))
    return now


class Retention:
    """One pass, in short transactions."""

    def __init__(self, db: Database, settings: HistorySettings, now: float, share_bytes: int) -> None:
        self.db, self.settings, self.now, self._share_bytes = db, settings, now, share_bytes
        self._limits: dict[str, tuple[float, float]] = {}
        self._short_of_room = False

    def apply(self) -> None:
        db, settings, now = self.db, self.settings, self.now
        with transaction(db):
            db.execute("DELETE FROM latest WHERE time < ?", (now - settings.steps_days * DAY,))
            self._expire_records()
            self._expire_totals()
        self._latest = steps.latest_traces(db)
        while self._judge_batches(now - 60 * settings.recent_minutes) or self._judge_again():
            pass
        while self._drop_runs(now - settings.runs_days * DAY, _BATCH):
            pass
        if self._too_big():
            self._make_room()
            db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
        SIZE.set(self._size())

    def _expire_records(self) -> None:
        # Orders to erase stay for good: they hold no name, and an old backup may yet be replayed.
        for kinds, days in ((_LONG_KEPT, self.settings.audit_days), (_SHORT_KEPT, self.settings.runs_days)):
            expired = f"kind IN {kinds} AND kind != 'erasure' AND time < ?"
            self.db.execute(f"DELETE FROM records WHERE {expired}", (self.now - days * DAY,))
        self.db.execute("DELETE FROM spend WHERE minute < ?", ((self.now - (self.settings.runs_days + 1) * DAY) // 60,))

    def _expire_totals(self) -> None:
        rollups.fold(self.db, self.now)
        before = (self.now - self.settings.totals_days * DAY) // DAY * DAY
        if before > get_mark(self.db, "expired"):  # once a day, since these are full scans
            for table, column in (("usage", "period"), ("shares", "period"), ("erased", "time")):
                self.db.execute(f"DELETE FROM {table} WHERE {column} < ?", (before,))
            raise_mark(self.db, "expired", before)

    def _judge_batches(self, before: float) -> bool:
        """Break up the oldest few batches. False if there was none."""
        oldest = "SELECT id, written, traces FROM batches WHERE written <= ? ORDER BY written LIMIT ?"
        traces: dict[int, float] = {}
        ids = []
        for id, written, keys in self.db.execute(oldest, (before, _BATCH)).fetchall():
            if len(traces) < _BATCH:
                ids.append(id)
                traces |= dict.fromkeys(steps.unpack_keys(keys), written)
        kept = self._kept(traces)
        with transaction(self.db):
            for id in ids:
                steps.break_up(self.db, id, kept.get)
        return bool(ids)

    def _judge_again(self) -> bool:
        due = "SELECT id, trace, written FROM steps WHERE due <= ? LIMIT ?"
        rows = self.db.execute(due, (self.now, _BATCH)).fetchall()
        kept = self._kept({trace: written for _, trace, written in rows})
        later = [(id, kept[trace]) for id, trace, _ in rows if trace in kept]
        with transaction(self.db):
            self.db.execute(f"DELETE FROM steps WHERE id IN {among(id for id, trace, _ in rows if trace not in kept)}")
            execute_rows(self.db, "UPDATE steps SET due = column2 FROM (VALUES {}) WHERE id = column1", later)
        return bool(rows)

    def _kept(self, written: dict[int, float]) -> dict[int, float]:
        """The traces whose steps stay, each with when to look at it again."""
        chosen = f"trace IN {among(written)}"
        known: dict[int, list[Summary]] = defaultdict(list)
        for stored in runs.load(self.db, chosen):
            known[stored.trace].append(stored.summary)
        noted = {trace for (trace,) in self.db.execute(f"SELECT trace FROM records WHERE {chosen}")}
        until = {trace: self._kept_until(trace, known[trace], trace in noted, when) for trace, when in written.items()}
        return {trace: when for trace, when in until.items() if when > self.now}

    def _kept_until(self, trace: int, summaries: list[Summary], noted: bool, written: float) -> float:
        settings = self.settings
        # From the run's end, so that a long run's steps all go together.
        ended = max((run.last_arrival for run in summaries), default=written)
        last = ended + settings.steps_days * DAY
        if noted or trace % 10_000 < settings.sample * 10_000 or any(map(self._remarkable, summaries)):
            return last
        if trace in self._latest or any(run.status == "open" for run in summaries):
            return min(self.now + 600, last)
        if not summaries:
            return written + HOUR  # its run may be yet to start, or its summary still on the way
        return 0 if self._short_of_room else min(ended + 60 * settings.recent_minutes, last)

    def _remarkable(self, run: Summary) -> bool:
        if run.actions or not succeeded(run):
            return True
        if run.agent not in self._limits:
            self._limits[run.agent] = (
                self.settings.slow_seconds or self._usual(run.agent, "seconds"),
                self.settings.costly_usd or self._usual(run.agent, "costs"),
            )
        slow, costly = self._limits[run.agent]
        return run.end - run.start > slow or (run.totals.cost_usd or 0) > costly

    def _usual(self, agent: str, column: str) -> float:
        """The top of the bucket that holds the agent's P95 over the last week."""
        rows = self.db.execute(
            f"SELECT {column} FROM usage WHERE facet = 'run' AND period > ? AND agent = ?", (self.now - 8 * DAY, agent)
        )
        p95 = histogram.percentiles(sum(histogram.unpack(packed) for (packed,) in rows), 0.95)
        return p95[0] * histogram.GROWTH**0.5 * (1 + 1e-9) if p95 else inf

    def _drop_runs(self, before: float, limit: int, condition: str = "1") -> int:
        oldest = f"SELECT id FROM runs WHERE {condition} ORDER BY id LIMIT {limit}"
        stored = runs.load(self.db, f"id IN ({oldest}) AND time < {min(before, 1e18)}")
        if stored:
            traces = among(run.trace for run in stored)
            orphaned = f"trace IN {traces} AND trace NOT IN (SELECT trace FROM runs WHERE trace IN {traces})"
            with transaction(self.db):
                runs.delete(self.db, stored)
                self.db.execute(f"DELETE FROM steps WHERE {orphaned}")
                self.db.execute(f"DELETE FROM records WHERE {orphaned} AND +kind = 'finding'")
                # Not for room: an old run that comes then is from a backlog, more likely than a repeat.
                if before < inf:
                    raise_mark(self.db, "pruned", max(run.summary.last_arrival for run in stored))
        return len(stored)

    def _make_room(self) -> None:
        """Sample early, then drop the oldest steps, then the oldest runs. The audit log and the main totals stay."""
        self._short_of_room = True
        while self._too_big() and self._judge_batches(inf):
            pass
        oldest = "SELECT trace FROM steps ORDER BY id LIMIT 100"
        while self._too_big() and (dropped := self.db.execute(f"DELETE FROM steps WHERE trace IN ({oldest})").rowcount):
            EVICTED.labels("steps").inc(dropped)
        # A row for each session would in time leave no room for runs, so those rows get about half.
        most, first = self.settings.max_megabytes * 2**20 / 2 / self._share_bytes, "SELECT min(period) FROM shares"
        while self._too_big() and self.db.execute("SELECT count(*) FROM shares").fetchone()[0] > most:
            EVICTED.labels("dimensions").inc(self.db.execute(f"DELETE FROM shares WHERE period = ({first})").rowcount)
        while self._too_big() and (dropped := self._drop_runs(inf, _BATCH // 4, "NOT open")):
            EVICTED.labels("runs").inc(dropped)

    def _too_big(self) -> bool:
        return self._size() > self.settings.max_megabytes * 2**20

    def _size(self) -> int:
        pages, free, size = self.db.execute(
            "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        ).fetchone()
        return int((pages - free) * size)
