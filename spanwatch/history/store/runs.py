"""Keeps the newest summary of each run."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec import msgpack, structs

from spanwatch.control.erasures import Erasures
from spanwatch.detectors.finding import STRENGTH
from spanwatch.detectors.outcome import failed
from spanwatch.detectors.run import Summary
from spanwatch.history.store import catalog, rollups
from spanwatch.history.store.database import Database, among, execute_rows, transaction
from spanwatch.history.store.schema import get_mark, key_of

decode_summary = msgpack.Decoder(Summary).decode
_encode = msgpack.Encoder().encode

_BATCH = 1000


class Stored(NamedTuple):
    id: int
    trace: int
    run: int
    summary: Summary


def load(db: Database, condition: str) -> list[Stored]:
    rows = db.execute(f"SELECT id, trace, run, summary FROM runs WHERE {condition}")
    return [Stored(id, trace, run, decode_summary(summary)) for id, trace, run, summary in rows]


def pages(db: Database, condition: str = "1", last: int = 0) -> Iterator[list[Stored]]:
    while stored := load(db, f"id > {last} AND {condition} ORDER BY id LIMIT {_BATCH}"):
        yield stored
        last = stored[-1].id


def of_traces(db: Database, *trace_ids: str) -> list[Summary]:
    """Those that are not erased, in the order in which they were stored."""
    stored = load(db, f"trace IN {among(map(key_of, trace_ids))} ORDER BY id")
    return [run.summary for run in stored if run.summary.trace_id]


def began(run: Summary) -> float:
    """As a step's `since`."""
    return min(run.last_arrival - (run.end - run.start), run.first_arrival or run.start, run.start)


def nameless(run: Summary, erasures: Erasures) -> Summary:
    """What stays of an erased run: its part in the totals, and in its tenant's bill."""
    tenant = run.dimensions.get("tenant", "")
    bill = {"tenant": tenant}
    if tenant in ("", run.dimensions.get("user")) or erasures.cover(bill, began(run)):
        bill = {}
    # Fingerprints could confirm a guess at the content. The totals need only know which of them are equal.
    numbers = {0: 0}
    calls = [
        structs.replace(call, fingerprint=numbers.setdefault(call.fingerprint, len(numbers))) for call in run.calls
    ]
    return structs.replace(run, trace_id="", run_id="", name="", dimensions=bill, failed=failed(run), calls=calls)


def write(db: Database, summaries: Iterable[Summary], erased: Collection[str], erasures: Erasures) -> None:
    """Store the summaries that are newer than what is there. Those of `erased` traces lose their names."""
    newest: dict[tuple[int, int], Summary] = {}
    for run in summaries:
        key = key_of(run.trace_id), key_of(f"{run.run_id} {run.first_arrival:f}")
        if key not in newest or _is_newer(run, newest[key]):
            newest[key] = run
    store(db, {key: nameless(run, erasures) if run.trace_id in erased else run for key, run in newest.items()})


def store(db: Database, newest: dict[tuple[int, int], Summary]) -> None:
    """The same, for summaries under the keys of their traces and runs."""
    if not newest:
        return
    known = {(old.trace, old.run): old for old in load(db, f"trace IN {among(trace for trace, _ in newest)}")}
    (last_id,) = db.execute("SELECT coalesce(max(seq), 0) FROM sqlite_sequence WHERE name = 'runs'").fetchone()
    pruned = get_mark(db, "pruned")
    changes: list[tuple[Summary | None, Stored]] = []
    for key, run in newest.items():
        if old := known.get(key):
            if _is_newer(run, old.summary):
                changes.append((old.summary, Stored(old.id, *key, run)))
        elif not pruned or run.last_arrival > pruned:  # else it is a repeat of a pruned run, and still in the totals
            last_id += 1
            changes.append((None, Stored(last_id, *key, run)))
    replace(db, changes)


def replace(db: Database, changes: list[tuple[Summary | None, Stored]]) -> None:
    """Put each run in place of its old summary, and move all that is derived from it by the difference."""
    rows = []
    minutes: dict[int, float] = defaultdict(float)
    for old, (id, trace, key, run) in changes:
        cost, llm_calls = run.totals.cost_usd, run.totals.llm_calls
        rows.append((id, trace, key, run.status == "open", run.last_arrival, cost, llm_calls, run.killed, _encode(run)))
        minutes[int(run.last_arrival // 60)] += (cost or 0) - ((old.totals.cost_usd or 0) if old else 0)
    execute_rows(
        db,
        "INSERT INTO runs VALUES {} ON CONFLICT DO UPDATE SET (open, time, cost, llm_calls, killed, summary) = "
        "(excluded.open, excluded.time, excluded.cost, excluded.llm_calls, excluded.killed, excluded.summary)",
        rows,
    )
    catalog.update(db, [(new.id, old, new.summary) for old, new in changes])
    execute_rows(
        db,
        "INSERT INTO spend (minute, cost) VALUES {} ON CONFLICT DO UPDATE SET cost = cost + excluded.cost",
        list(minutes.items()),
    )
    rollups.count(db, [old for old, _ in changes if old], -1.0)
    rollups.count(db, [new.summary for _, new in changes])


def delete(db: Database, runs: list[Stored]) -> None:
    """Forget the runs, but not what they added to the totals."""
    db.execute(f"DELETE FROM runs WHERE id IN {among(run.id for run in runs)}")
    catalog.update(db, [(run.id, run.summary, None) for run in runs])


def complete_catalog(db: Database) -> None:
    """Add the runs that were stored before there was a catalog. If it is cut short, the next call goes on."""
    (last,) = db.execute("SELECT coalesce(max(id), 0) FROM catalog").fetchone()
    for stored in pages(db, last=last):
        with transaction(db):
            catalog.update(db, [(run.id, run.summary, run.summary) for run in stored])


def _is_newer(run: Summary, old: Summary) -> bool:
    """A kill or a timer's finding can change a run with no new span, and so with no new revision."""
    return run.revision > old.revision or (run.revision == old.revision and _trouble(run) > _trouble(old))


def _trouble(run: Summary) -> tuple[int, bool, int]:
    return run.kill_revision, run.killed, sum(1 + STRENGTH[action] for action in run.actions.values())
