"""Lists of runs."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, msgpack

from spanwatch.detectors.finding import Action
from spanwatch.detectors.outcome import failed, succeeded
from spanwatch.detectors.run import Status, Summary
from spanwatch.history.database import Database
from spanwatch.history.runs import decode_summary
from spanwatch.history.schema import label
from spanwatch.history.views.query import RunQuery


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


class RunList(Struct):
    runs: list[RunLine]
    next: int | None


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
        findings=run.actions,
        dimensions=run.dimensions,
        **{name: getattr(run.totals, name) for name in run.totals.__struct_fields__},
    )


def find_runs(db: Database, query: RunQuery) -> RunList:
    """The newest first, or the dearest."""
    labels = [label(":is", word) for word in query.only if word not in ("open", "closed")]
    labels += [label(*pair.split("=", 1)) for pair in query.where]
    labels += [
        label(f":{name}", value) for name in ("agent", "detector") if (value := getattr(query, name)) is not None
    ]
    labels.sort(key=lambda each: _rough_count(db, each))
    source, order, conditions = "runs", "id", ["time >= ?", "time < ?"]
    values: list[Any] = [*query.bounds]
    if "open" in query.only:
        source = "runs INDEXED BY open_runs"
        conditions.append("open")
    elif labels:
        source, order = "labels CROSS JOIN runs ON id = labels.run", "labels.run"
        conditions.append(f"label = {labels.pop(0)}")
    conditions += [f"EXISTS (SELECT 1 FROM labels l WHERE l.label = {each} AND l.run = {order})" for each in labels]
    conditions.append("trace NOT IN (SELECT trace FROM erased)")
    for condition, given in _by_summary(query):
        conditions.append(condition)
        values += given
    rank = [order] if query.order == "newest" else ["coalesce(cost, 0)", "id"]
    if query.before is not None and query.order == "newest":
        conditions.append(f"{order} < {query.before}")
    elif query.before is not None:
        conditions.append(f"({', '.join(rank)}) < (SELECT {', '.join(rank)} FROM runs WHERE id = {query.before})")
    if values[0]:
        # Nothing older than the first run in the window need be read.
        (first,) = db.execute("SELECT min(first_run) FROM spend WHERE minute >= ?", (values[0] // 60,)).fetchone()
        if first is None:
            return RunList([], None)
        conditions.append(f"{order} >= {first}")
    if query.without is not None:
        db.create_function("lacks_dimension", 2, _lacks_dimension, deterministic=True)
    rows = db.execute(
        f"SELECT id, summary FROM {source} WHERE {' AND '.join(conditions)} "
        f"ORDER BY {' DESC, '.join(rank)} DESC LIMIT ?",
        [*values, query.limit + 1],
    ).fetchall()
    lines = [line_of(decode_summary(packed)) for _, packed in rows[: query.limit]]
    return RunList(lines, rows[-2][0] if len(rows) > query.limit else None)


def _by_summary(query: RunQuery) -> Iterator[tuple[str, list[Any]]]:
    """The conditions that no label answers, each with its values."""
    if "closed" in query.only:
        yield "NOT open", []
    if query.without is not None:
        yield "lacks_dimension(summary, ?)", [query.without]
    for name, kinds in ((query.model, ("model", "embedding")), (query.tool, ("tool", "retrieval"))):
        if name is not None:
            # A packed call begins with its kind and its name, so a summary need not be unpacked to find one.
            yield (
                "(instr(summary, ?) OR instr(summary, ?))",
                [msgpack.encode(kind) + msgpack.encode(name) for kind in kinds],
            )


def _lacks_dimension(packed: bytes, name: str) -> bool:
    return name not in decode_summary(packed).dimensions


def _rough_count(db: Database, key: int) -> int:
    query = "SELECT count(*) FROM (SELECT 1 FROM labels WHERE label = ? LIMIT 50000)"
    return int(db.execute(query, (key,)).fetchone()[0])
