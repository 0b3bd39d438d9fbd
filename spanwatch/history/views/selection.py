"""Turns a query's filters into SQL over the catalog.

The SQL holds only numbers and hexadecimal digits that are made here, and none of the query's own text.
"""

from collections.abc import Iterator
from typing import NamedTuple

from spanwatch.history.store.catalog import MICROSECONDS, has
from spanwatch.history.store.database import Database
from spanwatch.history.store.schema import label
from spanwatch.history.views import search
from spanwatch.history.views.query import NO_END, RunQuery, end_moment, moment

_MANY = 200_000  # runs with one label. Counting further costs more than the best order of labels saves
_IN_RANGE = "BETWEEN {low} AND {high}"


class Selection(NamedTuple):
    """Some rows of the catalog, which is called `run` here."""

    tables: str
    id: str  # the run's id in the first of the tables, which has its rows in that order
    conditions: list[str]  # they may name the {low} and {high} of `sql`

    def sql(self, low: int | str = "low", high: int | str = "high") -> str:
        """What follows FROM, for the runs with ids between two numbers, or two columns."""
        conditions = " AND ".join([f"{self.id} {_IN_RANGE}", *self.conditions])
        return f"{self.tables} WHERE {conditions.format(low=low, high=high)}"


def select(db: Database, query: RunQuery) -> Selection:
    labels, conditions = _labels(query), list(_conditions(query))
    leading = ""  # a query of ids, which the other tables are joined to
    for term in search.terms(db, query.q) if query.q else ():
        if not term.labels:
            conditions.append(f"({term.condition})")
        elif len(term.labels) == 1 and not term.condition:
            labels += term.labels
        else:
            by_row = [f"SELECT id FROM catalog WHERE id {_IN_RANGE} AND ({term.condition})"] if term.condition else []
            ids = " UNION ALL ".join([*map(_labelled, term.labels), *by_row])
            if leading:
                conditions.append(f"+run.id IN ({ids})")
            leading = leading or ids
    sizes = {each: _rough_count(db, each) for each in labels}
    labels = sorted(sizes, key=sizes.__getitem__)
    live = "open" in query.only
    if len(labels) > 1 and sizes[labels[0]] == _MANY and not (leading or live):
        # Reading long lists side by side is quicker than looking each run up. ORDER BY with LIMIT asks for that.
        leading, labels = " INTERSECT ".join(map(_labelled, labels)) + " ORDER BY 1 LIMIT -1", []
    return _joined(leading, live, labels, conditions)


def _joined(leading: str, live: bool, labels: list[int], conditions: list[str]) -> Selection:
    """CROSS JOIN keeps the tables in this order, which has the shortest first."""
    tables = [(f"labels l{at}", f"l{at}.run") for at in range(len(labels))]
    conditions = [*conditions, *(f"l{at}.label = {each}" for at, each in enumerate(labels))]
    if live:
        tables.insert(0, ("runs live INDEXED BY open_runs", "live.id"))
        conditions.append("live.open")
    if leading:
        # The plus leaves SQLite no other way to the rows. It would otherwise run `leading` again for each of them.
        tables.insert(0, ("catalog run", "+run.id"))
        conditions.append(f"run.id IN ({leading})")
    else:
        tables.append(("catalog run", "run.id"))
    (first, id), *others = tables
    return Selection(first + "".join(f" CROSS JOIN {table} ON {own} = {id}" for table, own in others), id, conditions)


def _labels(query: RunQuery) -> list[int]:
    pairs: list[tuple[str, str]] = [(":is", word) for word in query.only if word not in ("open", "closed")]
    pairs += [(name, value) for name, _, value in (pair.partition("=") for pair in query.where)]
    pairs += [
        (f":{name}", value) for name in ("agent", "detector", "fault") if (value := getattr(query, name)) is not None
    ]
    return list({label(*pair) for pair in pairs})


def _conditions(query: RunQuery) -> Iterator[str]:
    """Those that no label answers."""
    began = moment(query.began_since or "all"), end_moment(query.began_until)
    for column, unit, (since, until) in (("began", MICROSECONDS, began), ("time", 1, query.bounds)):
        if since:
            yield f"run.{column} >= {since * unit}"
        if until < NO_END:
            yield f"run.{column} < {until * unit}"
    if "closed" in query.only:
        yield "NOT run.open"
    if query.without is not None:
        yield f"NOT {has('dimension', query.without)}"
    if query.model is not None:
        yield has("model", query.model)
    if query.tool is not None:
        yield has("tool", query.tool)


def _labelled(key: int) -> str:
    return f"SELECT run FROM labels WHERE label = {key} AND run {_IN_RANGE}"


def _rough_count(db: Database, key: int) -> int:
    query = f"SELECT count(*) FROM (SELECT 1 FROM labels WHERE label = ? LIMIT {_MANY})"
    return int(db.execute(query, (key,)).fetchone()[0])
