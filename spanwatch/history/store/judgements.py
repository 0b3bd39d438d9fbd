"""What the judge has been asked, what it said, and what that cost."""

from spanwatch.control.records import Judgement
from spanwatch.history.store import records
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY
from spanwatch.history.store.schema import key_of


def of_run(db: Database, trace_id: str, run_id: str) -> list[Judgement]:
    """Each attempt."""
    return [one for one in _attempts(db, "trace = ?", key_of(trace_id)) if one.run_id == run_id]


def spent_on_day(db: Database, now: float) -> tuple[int, float]:
    """Tokens and dollars since midnight, UTC. A request whose end is unknown counts at the most that it could cost."""
    today = _attempts(db, "time >= ?", now - now % DAY)
    return sum(one.tokens for one in today), sum(one.cost_usd for one in today)


def is_stored(db: Database, attempt: Judgement) -> bool:
    return bool(records.load(db, "id = ? AND kind = ?", (attempt.id, f"judge {attempt.status}")))


def _attempts(db: Database, condition: str, value: object) -> list[Judgement]:
    found = records.load(db, f"kind IN {records.JUDGEMENTS} AND {condition} ORDER BY kind != 'judge asked'", (value,))
    return list({one.id: one for one in found if isinstance(one, Judgement)}.values())
