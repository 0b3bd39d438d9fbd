"""Where the money went. Every breakdown adds up to the same total."""

from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import astuple, replace

from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR, STEP_NAMES
from spanwatch.history.store.schema import Sums, get_mark, label, total
from spanwatch.history.views.query import CostQuery, Window
from spanwatch.history.views.sums import Rollups, ratio, within

BY_CALL = ("model", "tool", "cause", "step")  # their rows split runs
BUILT_IN = ("agent", *BY_CALL)
PREFIX = "dimension."
REMAINDERS = NO_TOOL, PAID_TOOLS, UNKNOWN = "(no tool)", "(paid tools)", "(cause unknown)"


class CostRow(Struct):
    name: str
    cost_usd: float | None  # None when no call could be priced
    share: float | None  # of the total cost
    runs: int | None  # None where rows split runs
    succeeded: int | None
    cost_per_success_usd: float | None
    calls: int
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    cache_share: float | None
    unpriced_calls: int  # left out of the cost: they have no price, or no token counts
    rest: bool = False  # it sums what no other row has


class Breakdown(Struct):
    by: str
    since: float
    rows: list[CostRow]
    total: CostRow
    open_runs: int  # they are counted once they close
    open_cost_usd: float


class Groupings(Struct):
    by: list[str]


class Point(Struct):
    time: float
    cost_usd: float


class Part(NamedTuple):
    name: str
    sums: list[Sums]  # in each period
    rest: bool

    @property
    def blank(self) -> bool:
        return all(sums.blank for sums in self.sums)


def dimensions(db: Database) -> list[str]:
    """Seeks from each name to the next, where DISTINCT would read every row."""
    rows = db.execute(
        "WITH RECURSIVE names(name) AS (SELECT min(dimension) FROM shares UNION ALL "
        "SELECT (SELECT min(dimension) FROM shares WHERE dimension > names.name) FROM names WHERE name IS NOT NULL "
        "LIMIT 1000) SELECT name FROM names WHERE name IS NOT NULL"
    )
    return [name for (name,) in rows]


def groupings(db: Database) -> Groupings:
    """Every value of `by` that has data."""
    names = (PREFIX + name if name in BUILT_IN or "," in name else name for name in dimensions(db))
    return Groupings([*BUILT_IN, *names])


def open_spend(db: Database, agent: str | None) -> tuple[int, float]:
    its = f"EXISTS (SELECT 1 FROM labels WHERE label = {label(':agent', agent)} AND labels.run = id)" if agent else "1"
    runs, cost = db.execute(f"SELECT count(*), total(cost) FROM runs WHERE open AND {its}").fetchone()
    return runs, cost


def breakdown(db: Database, query: CostQuery) -> Breakdown:
    period = within(db, query)
    whole = total(period.usage("run").values())

    def rank(row: Part) -> tuple[float, ...]:
        if query.by == "step":
            return (STEP_NAMES.index(row.name),)
        return REMAINDERS.index(row.name) if row.rest else -1, -row.sums[0].cost, -row.sums[0].input_tokens

    rows, before = [], Sums()
    for name, [sums], rest in split([period], query, rank, "total(cost)" if whole.usd else "total(input_tokens)"):
        rows.append(_row(name, sums, before, whole, query.by not in BY_CALL, rest))
        before = total([before, sums])
    # A table of models has no tool calls, and only tables of calls have embeddings and retrievals.
    last_row = _row("total", replace(whole, calls=before.calls), Sums(), whole, True)
    return Breakdown(query.by, period.since, rows, last_row, *open_spend(db, query.agent))


def split(periods: list[Rollups], query: CostQuery, rank: Callable[[Part], Any], measure: str) -> list[Part]:
    """The first parts by `rank`, and then the rest. A dimension's values are preselected by the SQL `measure`."""
    if query.by in BUILT_IN:
        tables = wholes = [_built_in(period, query.by) for period in periods]
    else:
        dimension = query.by.removeprefix(PREFIX)
        names = periods[0]._replace(until=periods[-1].until).leaders(dimension, measure, query.limit + 1)
        tables = [{name: period.share(dimension, name) for name in names} for period in periods]
        wholes = [period.usage("run") for period in periods]
    parts = [
        Part(name, [table.get(name, Sums()) for table in tables], query.by in BY_CALL and name in REMAINDERS)
        for name in sorted(set().union(*tables))
    ]
    parts = sorted((part for part in parts if not part.blank), key=rank)
    shown = parts[: query.limit]
    left = [total(whole.values()).without(part.sums[at] for part in shown) for at, whole in enumerate(wholes)]
    rest = Part("(all others)" if len(parts) > query.limit else "(none)", left, True)
    return shown if rest.blank else [*shown, rest]


def _built_in(period: Rollups, by: str) -> dict[str, Sums]:
    if by in ("agent", "step"):
        return period.usage("run", "agent") if by == "agent" else period.usage("step")
    embeddings = period.usage("embedding")
    if by == "model":
        tables = [period.usage("model"), embeddings]
    else:
        # A tool costs its own price, and its results for as long as model calls read them.
        causes = period.usage("cause") | ({"(embeddings)": total(embeddings.values())} if embeddings else {})
        others = {NO_TOOL: total(causes.values())} if causes and by == "tool" else causes
        tables = [*map(period.usage, ("tool", "retrieval", "result")), others]
    parts = {name: total(table[name] for table in tables if name in table) for name in set().union(*tables)}
    rest = total(period.usage("step").values()).without(parts.values())
    # Free tools have no place among models.
    if not (replace(rest, calls=rest.unpriced) if by == "model" else rest).blank:
        parts[PAID_TOOLS if by == "model" else UNKNOWN] = rest
    return parts


def _row(name: str, sums: Sums, before: Sums, whole: Sums, by_run: bool, rest: bool = False) -> CostRow:
    # Shared calls leave fractions. Rounding the running sum keeps each column's total exact.
    columns = zip(astuple(before), astuple(sums), strict=True)
    counted = Sums(*(round(earlier + own) - round(earlier) for earlier, own in columns))
    return CostRow(
        name=name,
        cost_usd=sums.usd,
        share=ratio(sums.usd, whole.usd),
        runs=int(counted.runs) if by_run else None,
        succeeded=int(counted.succeeded) if by_run else None,
        cost_per_success_usd=ratio(sums.usd, counted.succeeded) if by_run else None,
        calls=int(counted.calls),
        input_tokens=int(counted.input_tokens),
        cached_input_tokens=int(counted.cached_input_tokens),
        output_tokens=int(counted.output_tokens),
        cache_share=ratio(counted.cached_input_tokens, counted.input_tokens),
        unpriced_calls=max(int(counted.unpriced), 0),
        rest=rest,
    )


def series(db: Database, window: Window, now: float) -> tuple[int, list[Point]]:
    """The width of a point in seconds, and the cost in each."""
    rollups = within(db, window)
    costs = {period: sums.cost for period, sums in rollups.usage("run", "period").items()}
    first = rollups.since or min(costs, default=int(now))
    last = int(min(window.bounds[1], max(now, *costs, 0)))
    hourly = first >= get_mark(db, "folded") and last - first <= 3 * DAY
    width = HOUR if hourly else DAY * ((last - first) // (100 * DAY) + 1)
    points = {time: Point(time, 0.0) for time in range(first - first % width, last + 1, width)}
    for period, cost in costs.items():
        points[period - period % width].cost_usd += cost
    return width, list(points.values())
