"""Sorts and counts a selection of runs, and cuts one page out of it.

To count and to sort would each read all that match. So one pass counts them in blocks of ids, and notes the best run
of each block. A page of N runs lies within the N best blocks, and only those are read again.
"""

import json
from typing import NamedTuple

from spanwatch.common.errors import UserError
from spanwatch.history.store.database import Database
from spanwatch.history.views.query import Order, RunQuery
from spanwatch.history.views.selection import select

BLOCK = 512  # ids
_IN_BLOCK = "BETWEEN low AND high"

# The catalog's column, and whether the list starts with its highest value. Ties go by id, the same way.
ORDERS: dict[Order, tuple[str, bool]] = {
    "newest": ("began", True),
    "oldest": ("began", False),
    "most_expensive": ("cost", True),
    "cheapest": ("cost", False),
    "longest": ("duration", True),
    "shortest": ("duration", False),
    "most_steps": ("steps", True),
    "fewest_steps": ("steps", False),
    "stored": ("id", True),
}


class RunPage(NamedTuple):
    ids: list[int]
    more: bool  # runs follow it
    total: int | None = None
    offset: int | None = None


class RunBlock(NamedTuple):
    best: int  # the value of the run that comes first among those ahead
    low: int  # its first id
    runs: int
    ahead: int  # its runs that lie past the cursor


def page_of(db: Database, query: RunQuery) -> RunPage:
    selected, limit = select(db, query).format, query.limit
    if query.order == "stored" and query.before is not None:  # the tables' own order, so nothing past the page is read
        earlier = selected(ranges="", within=f"< {query.before}")
        ids = [id for (id,) in db.execute(f"SELECT id FROM {earlier} ORDER BY id DESC LIMIT {limit + 1}")]
        return RunPage(ids[:limit], len(ids) > limit)
    column, descending = ORDERS[query.order]
    backwards = query.last or query.after is not None
    descending ^= backwards
    best, direction = (f"max({column})", "DESC") if descending else (f"min({column})", "ASC")
    ahead = _past(db, query.after if backwards else query.before, column, descending)
    blocks = _blocks(db, selected(ranges="", within=_IN_BLOCK), best, ahead)
    total, left = sum(block.runs for block in blocks), sum(block.ahead for block in blocks)
    lows = [block.low for block in sorted((block for block in blocks if block.ahead), reverse=descending)[:limit]]
    rows = db.execute(
        f"WITH blocks(low, high) AS (SELECT value, value + {BLOCK - 1} FROM json_each('{lows}'))"
        f" SELECT id FROM {selected(ranges='blocks CROSS JOIN', within=_IN_BLOCK)} AND {ahead or 'true'}"
        f" ORDER BY {column} {direction}, id {direction} LIMIT {limit}"
    )
    ids = [id for (id,) in rows]
    offset = left - len(ids) if backwards else total - left
    return RunPage(ids[::-1] if backwards else ids, offset + len(ids) < total, total, offset)


def _past(db: Database, cursor: int | None, column: str, descending: bool) -> str | None:
    """The condition that a run comes after the cursor's."""
    if cursor is None:
        return None
    row = db.execute(f"SELECT {column} FROM catalog WHERE id = ?", (cursor,)).fetchone()
    if row is None:
        raise UserError("the run that this page starts from is no longer stored: go back to the first page")
    return f"({column}, id) {'<' if descending else '>'} ({row[0]}, {cursor})"


def _blocks(db: Database, selected: str, best: str, ahead: str | None) -> list[RunBlock]:
    only_ahead = f"FILTER (WHERE {ahead})" if ahead else ""
    # One row comes back, because each row costs a wait for the GIL while the server is busy.
    (blocks,) = db.execute(
        f"WITH RECURSIVE blocks(low, high) AS (SELECT id, id + {BLOCK - 1} FROM (SELECT min(id) AS id FROM catalog)"
        f" UNION ALL SELECT high + 1, high + {BLOCK} FROM blocks WHERE high < (SELECT max(id) FROM catalog))"
        f" SELECT json_group_array(json((SELECT json_array({best} {only_ahead}, low, count(*), count(*) {only_ahead})"
        f" FROM {selected}))) FROM blocks"
    ).fetchone()
    return [RunBlock(*each) for each in json.loads(blocks)]
