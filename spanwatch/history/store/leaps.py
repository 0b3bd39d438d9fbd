"""Keeps a clock that has leapt ahead from ageing what is stored.

A server that starts 40 days after it last ran has either been off for that long, or has a wrong clock. Waiting tells
them apart, since wrong clocks get corrected.
"""

from spanwatch.history.store.database import Database, execute_rows
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.schema import get_mark

_WAIT_PER_LEAP = HOUR / DAY  # an hour of running for each day that is unaccounted for


def believed_time(db: Database, now: float, running_seconds: float) -> float:
    """The time by which data may be deleted. `running_seconds` have really passed since the last call."""
    believed, waited = get_mark(db, "believed"), get_mark(db, "waited")
    running = waited + running_seconds
    leap = now - believed - running
    if believed and leap > 2 * HOUR and running < leap * _WAIT_PER_LEAP:
        _note(db, believed, running)
        return believed + running
    if waited or abs(now - believed) > HOUR:  # no more often, so that an idle server writes next to nothing
        _note(db, now, 0)
    return now


def _note(db: Database, believed: float, waited: float) -> None:
    execute_rows(db, "INSERT OR REPLACE INTO marks VALUES {}", [("believed", believed), ("waited", waited)])
