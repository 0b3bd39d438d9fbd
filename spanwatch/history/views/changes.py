"""What changed in cost from one period to the next."""

from math import ceil

from msgspec import Struct

from spanwatch.common import clock
from spanwatch.common.figures import utc
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.schema import Sums, get_mark, total
from spanwatch.history.views import costs
from spanwatch.history.views.query import ChangeQuery
from spanwatch.history.views.sums import Rollups, ratio


class Bounds(Struct):
    since: float
    until: float


class Spend(Struct):
    cost_usd: float | None  # None when there were calls, and none could be priced
    runs: int | None  # None where rows split runs
    unpriced_calls: int


class Change(Struct):
    name: str
    before: Spend
    after: Spend
    change_usd: float
    change: float | None  # as a share of the cost before
    rest: bool = False  # it sums what no other row has


class Changes(Struct):
    by: str
    before: Bounds
    after: Bounds
    rows: list[Change]  # the largest change first, up or down
    total: Change


def iso(moment: float) -> str:
    return utc(moment)[:-3].replace(" ", "T") + "Z"


def periods(db: Database, query: ChangeQuery, now: float) -> tuple[Bounds, Bounds]:
    """The period before, and the one that was asked for. They are equally long, and end on the rollups' edges."""
    since, until = query.bounds[0], min(query.bounds[1], now)
    after = Bounds(since - since % HOUR, ceil(until / HOUR) * HOUR)
    # A day that is not over is set against the same hours of the day before.
    shift = DAY if query.since == "today" else after.until - after.since
    if after.since - shift < get_mark(db, "folded"):
        # Older hours are only known as days. A day that is not over would make the later period look cheap.
        start = since - since % DAY
        after = Bounds(start, max(min(ceil(until / DAY) * DAY, now - now % DAY), start + DAY))
        shift = after.until - after.since
    return Bounds(after.since - shift, after.until - shift), after


def changes(db: Database, query: ChangeQuery) -> Changes:
    before, after = periods(db, query, clock.now())
    both = [Rollups(db, int(bounds.since), int(bounds.until), query.agent) for bounds in (before, after)]
    change = f"abs(sum(CASE WHEN period >= {after.since} THEN cost WHEN period < {before.until} THEN -cost END))"
    parts = costs.split(both, query, lambda part: -abs(_change(part).change_usd), change)
    whole = costs.Part("total", [total(period.usage("run").values()) for period in both], False)
    rows = [_change(part, query.by not in costs.BY_CALL) for part in parts]
    return Changes(query.by, before, after, rows, _change(whole))


def _change(part: costs.Part, by_run: bool = True) -> Change:
    before, after = (_spend(sums, by_run) for sums in part.sums)
    difference = round((after.cost_usd or 0) - (before.cost_usd or 0), 12)
    return Change(part.name, before, after, difference, ratio(difference, before.cost_usd), part.rest)


def _spend(sums: Sums, by_run: bool) -> Spend:
    unpriced = max(round(sums.unpriced), 0)
    return Spend(sums.usd if unpriced else sums.usd or 0.0, round(sums.runs) if by_run else None, unpriced)
