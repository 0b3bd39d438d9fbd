"""Keeps steps: new ones in compressed batches, which are cheap to write and to drop, and those that stay by trace."""

import json
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from cramjam import lz4
from msgspec import Raw, msgpack

from spanwatch.history.store.database import Database, among, execute_rows
from spanwatch.history.store.schema import key_of
from spanwatch.protocol.step import Step

LATEST_TRACES = 10  # for each agent: `doctor` reads them
_BATCH_STEPS = 2000

decode_steps = msgpack.Decoder(list[Step]).decode
_split = msgpack.Decoder(dict[int, Raw]).decode
_encode = msgpack.Encoder().encode


def by_trace(steps: Iterable[Step]) -> dict[str, list[Step]]:
    traces = defaultdict(list)
    for step in steps:
        traces[step.trace_id].append(step)
    return traces


def write(db: Database, traces: dict[str, list[Step]], now: float) -> None:
    batches: list[dict[int, list[Step]]] = []
    latest: dict[str, list[int]] = defaultdict(list)
    room = 0
    for trace_id, steps in traces.items():
        if room <= 0:
            batches.append({})
            room = _BATCH_STEPS
        trace = key_of(trace_id)
        batches[-1][trace] = steps
        room -= len(steps)
        latest[steps[0].agent].append(trace)
    rows = [(now, _pack_keys(batch), bytes(lz4.compress_block(_encode(batch)))) for batch in batches]
    execute_rows(db, "INSERT INTO batches (written, traces, steps) VALUES {}", rows)
    known = "SELECT agent, traces FROM latest WHERE agent IN (SELECT value FROM json_each(?))"
    for agent, earlier in db.execute(known, (json.dumps(list(latest)),)):
        latest[agent][:0] = json.loads(earlier)
    execute_rows(
        db,
        "INSERT OR REPLACE INTO latest VALUES {}",
        [(agent, now, json.dumps(list(dict.fromkeys(keys))[-LATEST_TRACES:])) for agent, keys in latest.items()],
    )


def _pack_keys(traces: Collection[int]) -> bytes:
    return struct.pack(f"<{len(traces)}q", *traces)


def unpack_keys(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // 8}q", packed)


def batches_with(db: Database, traces: Collection[int]) -> list[int]:
    listed = "FROM batches INDEXED BY batches_by_time"
    if len(traces) == 1:
        return [id for (id,) in db.execute(f"SELECT id {listed} WHERE instr(traces, ?)", (_pack_keys(traces),))]
    wanted = set(traces)
    rows = db.execute(f"SELECT id, traces {listed}") if wanted else ()
    return [id for id, keys in rows if not wanted.isdisjoint(unpack_keys(keys))]


def read_batch(db: Database, id: int) -> dict[int, Raw]:
    (packed,) = db.execute("SELECT steps FROM batches WHERE id = ?", (id,)).fetchone()
    return _split(bytes(lz4.decompress_block(packed)))


def break_up(db: Database, id: int, due: Callable[[int], float | None]) -> None:
    """Replace a batch by a row for each of its traces that has a time to be judged again."""
    written, keys = db.execute("SELECT written, traces FROM batches WHERE id = ?", (id,)).fetchone()
    if kept := [(trace, when) for trace in unpack_keys(keys) if (when := due(trace)) is not None]:
        steps = read_batch(db, id)
        rows = [(trace, written, when, bytes(steps[trace])) for trace, when in kept]
        execute_rows(db, "INSERT INTO steps (trace, written, due, steps) VALUES {}", rows)
    db.execute("DELETE FROM batches WHERE id = ?", (id,))


def delete(db: Database, traces: Collection[int], due: float) -> None:
    """The other traces of their batches will be judged at `due`."""
    for id in batches_with(db, traces):
        break_up(db, id, lambda trace: None if trace in traces else due)
    db.execute(f"DELETE FROM steps WHERE trace IN {among(traces)}")


def latest_traces(db: Database) -> set[int]:
    return {trace for (traces,) in db.execute("SELECT traces FROM latest") for trace in json.loads(traces)}


def load(db: Database, traces: Collection[int]) -> list[Step]:
    """Each span once."""
    parts = [packed for (packed,) in db.execute(f"SELECT steps FROM steps WHERE trace IN {among(traces)} ORDER BY id")]
    for id in batches_with(db, traces):
        parts += [packed for trace, packed in read_batch(db, id).items() if trace in traces]
    unique: dict[tuple[str, str], Step] = {}
    for packed in parts:
        for step in decode_steps(packed):
            unique.setdefault((step.trace_id, step.span_id), step)
    return list(unique.values())
