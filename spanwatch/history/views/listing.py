"""Lists of runs: a selection is sorted and counted, and one page is cut out of it.

To count and to sort would each read all that match. So one pass counts them in blocks of ids, and notes the best run
of each block. A page of N runs lies within the N best blocks, and only those are read again.
"""

import json
from typing import NamedTuple

from msgspec import Struct

from spanwatch.common.errors import UserError
from spanwatch.detectors.finding import Action
from spanwatch.detectors.outcome import failed, succeeded
from spanwatch.detectors.run import Status, Summary
from spanwatch.history.store import runs
from spanwatch.history.store.catalog import MICROSECONDS
from spanwatch.history.store.database import Database, among
from spanwatch.history.store.schema import label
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


class RunLine(Struct):
    trace_id: str
    run_id: str
    agent: str
    name: str
    status: Status
    start: float
    seconds: float
    succeeded: bool | None  # None while it is open
    failed: bool
    killed: bool
    llm_calls: int
    tool_calls: int
    tool_errors: int
    empty_results: int
    truncated_calls: int
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    cost_usd: float | None
    unpriced_calls: int
    uncounted_calls: int
    findings: dict[str, Action]  # each detector's strongest
    dimensions: dict[str, str]
    kill_state: str = ""  # "stopped" once the agent has confirmed a kill, and until then "signalled" or "ignored"

    @property
    def kill_words(self) -> str:
        """Empty unless it counts as killed."""
        words = {"ignored": "kill ignored", "signalled": "kill unconfirmed"}.get(self.kill_state, "killed")
        return words if self.killed else ""


class RunList(Struct):
    runs: list[RunLine]
    next: int | None
    previous: int | None = None
    # In the order `stored`, only the first page is counted, so that reading all pages takes one pass.
    total: int | None = None  # the runs that match, on all pages
    offset: int | None = None  # how many of them precede this page


class SessionTotal(Struct):
    cost_usd: float | None
    seconds: float
    llm_calls: int
    tool_calls: int
    flagged: int
    left_out_calls: int  # of the cost


class RunBlock(NamedTuple):
    best: int  # the value of the run that comes first among those ahead
    low: int  # its first id
    runs: int
    ahead: int  # its runs that lie past the cursor


def line_of(run: Summary) -> RunLine:
    return RunLine(
        trace_id=run.trace_id,
        run_id=run.run_id,
        agent=run.agent,
        name=run.name,
        status=run.status,
        start=run.start,
        seconds=round(run.end - run.start, 6),
        succeeded=None if run.status == "open" else succeeded(run),
        failed=failed(run),
        killed=run.killed,
        kill_state=run.kill_state,
        findings=run.actions,
        dimensions=run.dimensions,
        **{name: getattr(run.totals, name) for name in run.totals.__struct_fields__},
    )


def find_runs(db: Database, query: RunQuery) -> RunList:
    """Raises UserError if the run that the page starts from is gone."""
    selected, limit = select(db, query).format, query.limit
    if query.order == "stored" and query.before is not None:
        # The tables' own order. Ever wider ranges of ids are read, so that a page costs little more than its runs.
        ids: list[int] = []
        high, width = query.before - 1, BLOCK
        while len(ids) <= limit and high >= 0:
            earlier = selected(ranges="", within=f"BETWEEN {high - width + 1} AND {high}")
            ids += [id for (id,) in db.execute(f"SELECT id FROM {earlier} ORDER BY id DESC LIMIT {limit + 1}")]
            high, width = high - width, 2 * width
        return _page(db, ids[:limit], len(ids) > limit)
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
    return _page(db, ids[::-1] if backwards else ids, offset + len(ids) < total, total, offset)


def _page(db: Database, ids: list[int], more: bool, total: int | None = None, offset: int | None = None) -> RunList:
    stored = {run.id: run.summary for run in runs.load(db, f"id IN {among(ids)}")}
    next, previous = ids[-1] if ids and more else None, ids[0] if ids and offset != 0 else None
    return RunList([line_of(stored[id]) for id in ids], next, previous, total, offset)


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


def session_total(db: Database, session: str) -> SessionTotal:
    """Of all its stored runs. It reads the summaries only of those that are open."""
    its = f"SELECT run FROM labels WHERE label = {label('session', session)}"
    flagged = f"EXISTS (SELECT 1 FROM labels WHERE label = {label(':is', 'flagged')} AND labels.run = id)"
    cost, seconds, *counts = db.execute(
        f"SELECT sum(runs.cost), total(duration) / {MICROSECONDS}, total(llm_calls), total(steps - llm_calls),"
        f" total({flagged}) FROM runs JOIN catalog USING (id) WHERE id IN ({its})"
    ).fetchone()
    closed = "SELECT total(unpriced) FROM shares WHERE dimension = 'session' AND name = ?"
    (left_out,) = db.execute(closed, (session,)).fetchone()
    left_out += sum(run.summary.totals.left_out_calls for run in runs.load(db, f"open AND id IN ({its})"))
    return SessionTotal(cost, seconds, *map(round, [*counts, left_out]))
