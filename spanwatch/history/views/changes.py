"""What changed in cost from one period to the next."""

from datetime import UTC, datetime
from math import ceil

from msgspec import Struct

from spanwatch.common import clock
from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR
from spanwatch.history.store.schema import get_mark
from spanwatch.history.views import costs
from spanwatch.history.views.query import MOST_ROWS, ChangeQuery, CostQuery
from spanwatch.history.views.sums import between, ratio


class Bounds(Struct):
    since: float
    until: float


class Spend(Struct):
    cost_usd: float | None = 0.0  # None when there were calls, and none could be priced
    runs: int | None = 0  # None where rows split runs
    unpriced_calls: int = 0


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
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%MZ")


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


def changes(db: Database, query: ChangeQuery, now: float | None = None) -> Changes:
    both = periods(db, query, clock.now() if now is None else now)
    built_in = query.by in costs.BUILT_IN
    tables = [_table(db, query, bounds, query.by if built_in else "agent") for bounds in both]
    total = _change("total", _spend(tables[0].total), _spend(tables[1].total))
    rows = _of_tables(*tables) if built_in else _of_dimension(db, query, *both)
    rows.sort(key=lambda row: (-abs(row.change_usd), row.name))
    shown = rows[: query.limit]
    if not built_in or len(rows) > query.limit:
        shown += _rest("(all others)" if len(rows) > query.limit else "(none)", total, shown)
    return Changes(query.by, *both, shown, total)


def _table(db: Database, query: ChangeQuery, bounds: Bounds, by: str) -> costs.Breakdown:
    since = iso(bounds.since) if bounds.since > 0 else "all"
    until = iso(max(bounds.until, 0))
    return costs.breakdown(db, CostQuery(by=by, agent=query.agent, since=since, until=until, limit=MOST_ROWS))


def _spend(row: costs.CostRow | None) -> Spend:
    if row is None:
        return Spend()
    return Spend(row.cost_usd if row.unpriced_calls else row.cost_usd or 0.0, row.runs, row.unpriced_calls)


def _change(name: str, before: Spend, after: Spend, rest: bool = False) -> Change:
    if before.runs is None or after.runs is None:
        before.runs = after.runs = None
    difference = round((after.cost_usd or 0) - (before.cost_usd or 0), 12)
    return Change(name, before, after, difference, ratio(difference, before.cost_usd), rest)


def _of_tables(before: costs.Breakdown, after: costs.Breakdown) -> list[Change]:
    earlier, later = ({(row.name, row.rest): row for row in table.rows} for table in (before, after))
    return [_change(key[0], _spend(earlier.get(key)), _spend(later.get(key)), key[1]) for key in earlier | later]


def _of_dimension(db: Database, query: ChangeQuery, before: Bounds, after: Bounds) -> list[Change]:
    """A dimension may have a million values, so the database picks those that changed most."""
    condition, values = between(before.since, after.until, query.agent)
    sides = f"period < {before.until}", f"period >= {after.since}"
    sums = (f"total({column}) FILTER (WHERE {side})" for side in sides for column in ("cost", "runs", "unpriced"))
    if before.until < after.since:
        condition += f" AND ({' OR '.join(sides)})"
    rows_of, values = f"FROM shares WHERE dimension = ? AND {condition}", [query.by.removeprefix(costs.PREFIX), *values]
    # Ranking reads one column of every row. Only the winners' rows are read in full.
    winners = (
        f"SELECT name {rows_of} GROUP BY name ORDER BY abs(total(iif({sides[0]}, -cost, cost))) DESC, name LIMIT ?"
    )
    rows = db.execute(
        f"SELECT name, {', '.join(sums)} {rows_of} AND name IN ({winners}) GROUP BY name",
        [*values, *values, query.limit + 1],
    )
    return [_change(name, _summed(*columns[:3]), _summed(*columns[3:])) for name, *columns in rows]


def _summed(cost: float, runs: float | None, unpriced: float) -> Spend:
    usd = round(max(cost, 0.0), 12)
    return Spend(usd if usd or not round(unpriced) else None, None if runs is None else round(runs), round(unpriced))


def _rest(name: str, total: Change, shown: list[Change]) -> list[Change]:
    def left(whole: Spend, parts: list[Spend]) -> Spend:
        split = any(part.runs is None for part in parts)
        return _summed(
            (whole.cost_usd or 0) - sum(part.cost_usd or 0 for part in parts),
            None if split else (whole.runs or 0) - sum(part.runs or 0 for part in parts),
            whole.unpriced_calls - sum(part.unpriced_calls for part in parts),
        )

    before, after = left(total.before, [row.before for row in shown]), left(total.after, [row.after for row in shown])
    return [] if before == after == Spend() else [_change(name, before, after, rest=True)]
