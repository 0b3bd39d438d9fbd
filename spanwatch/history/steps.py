"""Keeps steps by trace, and remembers each agent's latest traces for `doctor`."""

import json
from collections import defaultdict
from collections.abc import Iterable

from msgspec import msgpack

from spanwatch.history.database import Database, among, execute_rows
from spanwatch.history.schema import key_of
from spanwatch.spans.step import Step

LATEST_TRACES = 10

decode_steps = msgpack.Decoder(list[Step]).decode
_encode = msgpack.Encoder().encode


def by_trace(steps: Iterable[Step]) -> dict[str, list[Step]]:
    traces = defaultdict(list)
    for step in steps:
        traces[step.trace_id].append(step)
    return traces


def write(db: Database, traces: dict[str, list[Step]], now: float, due: float) -> None:
    rows = []
    latest: dict[str, list[int]] = defaultdict(list)
    for trace_id, steps in traces.items():
        trace = key_of(trace_id)
        rows.append((trace, now, due, _encode(steps)))
        latest[steps[0].agent].append(trace)
    execute_rows(db, "INSERT INTO steps (trace, written, due, steps) VALUES {}", rows)
    agents = json.dumps(list(latest))
    for agent, earlier in db.execute(
        "SELECT agent, traces FROM latest WHERE agent IN (SELECT value FROM json_each(?))", (agents,)
    ):
        latest[agent][:0] = json.loads(earlier)
    execute_rows(
        db,
        "INSERT OR REPLACE INTO latest VALUES {}",
        [(agent, now, json.dumps(list(dict.fromkeys(keys))[-LATEST_TRACES:])) for agent, keys in latest.items()],
    )


def latest_traces(db: Database) -> set[int]:
    return {trace for (traces,) in db.execute("SELECT traces FROM latest") for trace in json.loads(traces)}


def load(db: Database, traces: Iterable[int]) -> list[Step]:
    """Each span once, in order of arrival."""
    unique: dict[tuple[str, str], Step] = {}
    for (packed,) in db.execute(f"SELECT steps FROM steps WHERE trace IN {among(traces)} ORDER BY id"):
        for step in decode_steps(packed):
            unique.setdefault((step.trace_id, step.span_id), step)
    return list(unique.values())
