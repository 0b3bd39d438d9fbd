"""Adds an earlier history file to the present one. The two may overlap, and to do it twice changes nothing."""

from collections.abc import Iterator
from typing import Any

from spanwatch.history.store import records, rollups, runs
from spanwatch.history.store.database import Database, execute_rows, transaction
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.schema import get_mark, raise_mark
from spanwatch.history.store.writer import History

_ROWS = 1000
_LARGE_ROWS = 50


def merge(earlier: History, present: History, now: float) -> Iterator[None]:
    """It yields between its transactions, and changes both files."""
    earlier.write(records=present.orders)
    present.write(records=earlier.orders)
    for db in (earlier.db, present.db):
        with transaction(db):
            rollups.fold(db, now)
    _complete_last_period(earlier.db, present.db)
    yield from _add_runs(earlier.db, present.db)
    yield from _take_larger_totals(earlier.db, present.db)
    for rows in _pages(earlier.db, "SELECT record FROM records ORDER BY seq", _ROWS):
        present.write(records=[records.decode_record(packed) for (packed,) in rows])
        yield
    yield from _add_steps(earlier.db, present.db)


def _pages(db: Database, query: str, size: int) -> Iterator[list[Any]]:
    cursor = db.execute(query)
    while rows := cursor.fetchmany(size):
        yield rows


def _complete_last_period(earlier: Database, present: Database) -> None:
    """Give the earlier file the runs that came just after its last, so that its totals for that period are whole."""
    (newest,) = earlier.execute("SELECT coalesce(max(time), 0) FROM runs").fetchone()
    newest = max(newest, get_mark(earlier, "pruned"))
    period = rollups.period_of(newest, get_mark(earlier, "folded"))
    if period in _periods_with_dropped_runs(earlier):
        for some in runs.pages(present, f"time > {newest} AND time < {period + DAY}"):
            _store(earlier, some)


def _periods_with_dropped_runs(db: Database) -> set[int]:
    """There, a run that the file does not hold may be in its totals all the same."""
    period = f"CAST(time AS INTEGER) - CAST(time AS INTEGER) % iif(time < {get_mark(db, 'folded')}, {DAY}, {HOUR})"
    held = dict(db.execute(f"SELECT {period}, count(*) FROM runs WHERE NOT open GROUP BY 1"))
    counted = db.execute("SELECT period, total(runs) FROM usage WHERE facet = 'run' GROUP BY period")
    return {period for period, number in counted if number > held.get(period, 0)}


def _store(db: Database, some: list[runs.Stored]) -> None:
    with transaction(db):
        runs.store(db, {(run.trace, run.run): run.summary for run in some})


def _add_runs(earlier: Database, present: Database) -> Iterator[None]:
    doubtful, folded = _periods_with_dropped_runs(present), get_mark(present, "folded")
    for some in runs.pages(earlier):
        _store(present, [run for run in some if rollups.period_of(run.summary.last_arrival, folded) not in doubtful])
        yield
    with transaction(present):
        _renumber(present)


def _renumber(db: Database) -> None:
    """Runs are pruned in the order of their ids, so the earlier ones must come first."""
    db.execute("CREATE TEMP TABLE moves (old INTEGER PRIMARY KEY, new INTEGER)")
    last_id = "(SELECT seq FROM sqlite_sequence WHERE name = 'runs')"
    db.execute(f"INSERT INTO moves SELECT id, {last_id} + row_number() OVER (ORDER BY time, id) FROM runs")
    for table, column in (("runs", "id"), ("catalog", "id"), ("labels", "run")):
        db.execute(f"UPDATE {table} SET {column} = new FROM moves WHERE {column} = old")
    db.execute("UPDATE sqlite_sequence SET seq = seq + (SELECT count(*) FROM moves) WHERE name = 'runs'")
    db.execute("DROP TABLE moves")


def _take_larger_totals(earlier: Database, present: Database) -> Iterator[None]:
    """Totals outlast their runs, and nothing says which runs two of them share. So they are chosen, never added."""
    query = "SELECT period, agent, runs FROM usage WHERE facet = 'run'"
    ours = {(period, agent): number for period, agent, number in present.execute(query)}
    theirs = earlier.execute(query)
    larger = [(period, agent) for period, agent, number in theirs if number > ours.get((period, agent), 0)]
    chosen = "(period, agent) IN (SELECT * FROM chosen)"
    for db in (earlier, present):
        db.executescript("DROP TABLE IF EXISTS chosen; CREATE TEMP TABLE chosen (period INTEGER, agent TEXT)")
        execute_rows(db, "INSERT INTO chosen VALUES {}", larger)
    with transaction(present):
        for table in ("usage", "shares"):
            present.execute(f"DELETE FROM {table} WHERE {chosen}")
            for rows in _pages(earlier, f"SELECT * FROM {table} WHERE {chosen}", _ROWS):
                execute_rows(present, f"INSERT INTO {table} VALUES {{}}", rows)
        raise_mark(present, "pruned", get_mark(earlier, "pruned"))
    yield


def _add_steps(earlier: Database, present: Database) -> Iterator[None]:
    """Steps that both files have are then stored twice, and shown once."""
    for table, columns in (
        ("erased", "trace, time"),
        ("latest", "agent, time, traces"),
        ("steps", "trace, written, due, steps"),
        ("batches", "written, traces, steps"),
    ):
        for rows in _pages(earlier, f"SELECT {columns} FROM {table}", _LARGE_ROWS):
            with transaction(present):
                execute_rows(present, f"INSERT OR IGNORE INTO {table} ({columns}) VALUES {{}}", rows)
            yield
