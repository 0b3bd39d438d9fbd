"""Where the money went. Every breakdown adds up to the same total."""

import json

from msgspec import Struct

from spanwatch.history.store.database import Database
from spanwatch.history.store.rollups import DAY, HOUR, STEP_NAMES
from spanwatch.history.store.schema import get_mark, label
from spanwatch.history.views.query import CostQuery, Window
from spanwatch.history.views.sums import TOTALS, Sums, ratio, start_of, total, usage, within

BY_CALL = ("model", "tool", "cause", "step")  # their rows split runs
BUILT_IN = ("agent", *BY_CALL)
PREFIX = "dimension."
NO_TOOL = "(no tool)"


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
    agents = usage(db, query, "run", "agent")
    whole = total(agents.values())
    parts, rest_name = (agents, "") if query.by == "agent" else _parts(db, query, whole)
    if query.by == "step":
        names = sorted(parts, key=STEP_NAMES.index)
    else:
        names = sorted(parts, key=lambda name: (name == NO_TOOL, -parts[name].cost, -parts[name].input_tokens, name))
    if len(names) > query.limit:
        names, rest_name = names[: query.limit], "(all others)"
    by_run = query.by not in BY_CALL
    rows = []
    before = Sums()
    for name in names:
        rows.append(_row(name, parts[name], before, whole, by_run, rest=name == NO_TOOL))
        before = before.plus(parts[name])
    rest = whole.minus(before)
    if not by_run:
        rest = _rest_of_calls(db, query, before)
    if not rest.blank:
        rows.append(_row(rest_name, rest, before, whole, by_run, rest=True))
    # A table of models has no tool calls, and only tables of calls have embeddings and retrievals.
    last_row = _row("total", whole._replace(calls=sum(row.calls for row in rows)), Sums(), whole, True)
    return Breakdown(query.by, start_of(db, query), rows, last_row, *open_spend(db, query.agent))


def _parts(db: Database, query: CostQuery, whole: Sums) -> tuple[dict[str, Sums], str]:
    """The sums by name, and what to call the rest."""
    if query.by == "model":
        return _merged(usage(db, query, "model"), usage(db, query, "embedding")), "(paid tools)"
    if query.by == "step":
        return usage(db, query, "step"), ""
    if query.by in ("tool", "cause"):
        # A tool costs its own price, and its results for as long as model calls read them.
        tools = [usage(db, query, facet) for facet in ("tool", "retrieval", "result")]
        others = usage(db, query, "cause")
        if embeddings := usage(db, query, "embedding"):
            others["(embeddings)"] = total(embeddings.values())
        if others and query.by == "tool":
            others = {NO_TOOL: total(others.values())}
        return _merged(*tools, others), "(cause unknown)"
    condition, values = within(db, query)
    rows_of = f"FROM shares WHERE dimension = ? AND {condition}"
    values = [query.by.removeprefix(PREFIX), *values]
    # Ranking reads one column of every row. Only the winners' rows are read in full.
    (names,) = db.execute(
        f"SELECT json_group_array(name) FROM (SELECT name {rows_of} GROUP BY name "
        f"ORDER BY total({'cost' if whole.usd else 'input_tokens'}) DESC LIMIT ?)",
        [*values, query.limit + 1],
    ).fetchone()
    chosen = json.loads(names)
    query_one = f"SELECT {TOTALS} {rows_of} AND name = ?"
    return {name: Sums(*db.execute(query_one, [*values, name]).fetchone()) for name in chosen}, "(none)"


def _merged(*tables: dict[str, Sums]) -> dict[str, Sums]:
    return {name: total(table[name] for table in tables if name in table) for name in set().union(*tables)}


def _rest_of_calls(db: Database, query: CostQuery, shown: Sums) -> Sums:
    rest = total(usage(db, query, "step").values()).minus(shown)
    if query.by == "model" and max(rest.priced, rest.input_tokens, rest.output_tokens, rest.unpriced) < 1e-6:
        return Sums()  # free tools have no place among models
    return rest


def _row(name: str, sums: Sums, before: Sums, whole: Sums, by_run: bool, rest: bool = False) -> CostRow:
    # Shared calls leave fractions. Rounding the running sum keeps each column's total exact.
    counted = Sums(*(round(earlier + own) - round(earlier) for earlier, own in zip(before, sums, strict=True)))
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
    costs = {period: sums.cost for period, sums in usage(db, window, "run", "period").items()}
    first = start_of(db, window) if window.bounds[0] else min(costs, default=int(now))
    last = int(min(window.bounds[1], max(now, *costs, 0)))
    hourly = first >= get_mark(db, "folded") and last - first <= 3 * DAY
    width = HOUR if hourly else DAY * ((last - first) // (100 * DAY) + 1)
    points = {time: Point(time, 0.0) for time in range(first - first % width, last + 1, width)}
    for period, cost in costs.items():
        points[period - period % width].cost_usd += cost
    return width, list(points.values())
