"""Turns a query's filters into SQL over the catalog.

The SQL holds only numbers and hexadecimal digits that are made here, and none of the query's own text.
"""

from collections.abc import Iterator

from spanwatch.history.store.catalog import MICROSECONDS, has
from spanwatch.history.store.database import Database
from spanwatch.history.store.schema import label
from spanwatch.history.views import search
from spanwatch.history.views.query import NO_END, RunQuery, end_moment, moment

_LABELLED = "SELECT run AS id FROM {{ranges}} labels WHERE label = {} AND run {{within}}"
_MEETING = "SELECT id FROM {{ranges}} catalog WHERE id {{within}} AND ({})"
_OPEN = "SELECT id FROM {ranges} runs INDEXED BY open_runs WHERE open AND id {within}"


def select(db: Database, query: RunQuery) -> str:
    """What follows FROM, with two blanks: the test `within` for ids, and a table of `ranges` that it may refer to."""
    lists, conditions = [*map(_LABELLED.format, _labels(query))], ["true", *_conditions(query)]
    if "open" in query.only:
        lists.append(_OPEN)
    for labels, condition in search.terms(db, query.q) if query.q else ():
        if labels:
            ways = [*map(_LABELLED.format, labels), *([_MEETING.format(condition)] if condition else [])]
            lists.append(f"SELECT id FROM ({' UNION '.join(ways)})")
        else:
            conditions.append(f"({condition})")
    if not lists:
        return f"{{ranges}} catalog WHERE id {{within}} AND {' AND '.join(conditions)}"
    # Reading lists side by side is quicker than looking each run up. ORDER BY with LIMIT asks for that.
    common = " INTERSECT ".join(lists) + (" ORDER BY 1 LIMIT -1" if len(lists) > 1 else "")
    return f"({common}) CROSS JOIN catalog USING (id) WHERE {' AND '.join(conditions)}"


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
            yield f"{column} >= {since * unit}"
        if until < NO_END:
            yield f"{column} < {until * unit}"
    if "closed" in query.only:
        yield "NOT open"
    if query.without is not None:
        yield f"NOT {has('dimension', query.without)}"
    if query.model is not None:
        yield has("model", query.model)
    if query.tool is not None:
        yield has("tool", query.tool)
