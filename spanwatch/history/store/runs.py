"""Keeps the newest summary of each run, with the labels that find it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import msgpack, structs

from spanwatch.control.erasures import Erasures
from spanwatch.detectors.finding import STRENGTH
from spanwatch.detectors.outcome import failed
from spanwatch.detectors.run import Summary
from spanwatch.history.store import catalog, rollups
from spanwatch.history.store.database import Database, among, execute_rows, transaction
from spanwatch.history.store.schema import get_mark, key_of, label

decode_summary = msgpack.Decoder(Summary).decode
_encode = msgpack.Encoder().encode

_BATCH = 5000


class Stored(NamedTuple):
    id: int
    trace: int
    run: int
    summary: Summary


def load(db: Database, condition: str) -> list[Stored]:
    rows = db.execute(f"SELECT id, trace, run, summary FROM runs WHERE {condition}")
    return [Stored(id, trace, run, decode_summary(summary)) for id, trace, run, summary in rows]


def labels_of(run: Summary) -> list[int]:
    if not run.trace_id:
        return [*map(label, run.dimensions, run.dimensions.values())]  # so that erasing its tenant finds it
    labels = [label(":agent", run.agent), *map(label, run.dimensions, run.dimensions.values())]
    if run.actions:
        labels += [label(":is", "flagged"), *(label(":detector", name) for name in run.actions)]
    labels += [label(":fault", name) for name in run.faults]
    if run.killed:
        labels.append(label(":is", "killed"))
    if failed(run):
        labels.append(label(":is", "failed"))
    return labels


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
    rows, added, removed = [], [], []
    minutes: dict[int, float] = defaultdict(float)
    for old, (id, trace, key, run) in changes:
        cost, llm_calls = run.totals.cost_usd, run.totals.llm_calls
        rows.append((id, trace, key, run.status == "open", run.last_arrival, cost, llm_calls, run.killed, _encode(run)))
        minutes[int(run.last_arrival // 60)] += (cost or 0) - ((old.totals.cost_usd or 0) if old else 0)
        if old is None:
            added += [(each, id) for each in labels_of(run)]
        elif _labelled_by(old) != _labelled_by(run):
            before, after = set(labels_of(old)), set(labels_of(run))
            added += [(each, id) for each in after - before]
            removed += [(each, id) for each in before - after]
    execute_rows(
        db,
        "INSERT INTO runs VALUES {} ON CONFLICT DO UPDATE SET (open, time, cost, llm_calls, killed, summary) = "
        "(excluded.open, excluded.time, excluded.cost, excluded.llm_calls, excluded.killed, excluded.summary)",
        rows,
    )
    catalog.write(db, [(new.id, new.summary) for _, new in changes])
    relabel(db, removed, added)
    execute_rows(
        db,
        "INSERT INTO spend (minute, cost) VALUES {} ON CONFLICT DO UPDATE SET cost = cost + excluded.cost",
        list(minutes.items()),
    )
    rollups.count(db, [old for old, _ in changes if old], -1.0)
    rollups.count(db, [new.summary for _, new in changes])


def delete(db: Database, runs: list[Stored]) -> None:
    """Forget the runs, but not what they added to the totals."""
    relabel(db, [(each, run.id) for run in runs for each in labels_of(run.summary)], [])
    db.execute(f"DELETE FROM runs WHERE id IN {among(run.id for run in runs)}")
    catalog.delete(db, (run.id for run in runs))


def complete_catalog(db: Database) -> None:
    """Add the runs that were stored before there was a catalog. If it is cut short, the next call goes on."""
    (last,) = db.execute("SELECT coalesce(max(id), 0) FROM catalog").fetchone()
    while stored := load(db, f"id > {last} ORDER BY id LIMIT {_BATCH}"):
        with transaction(db):
            catalog.write(db, [(run.id, run.summary) for run in stored])
        last = stored[-1].id


def _is_newer(run: Summary, old: Summary) -> bool:
    """A kill or a timer's finding can change a run with no new span, and so with no new revision."""
    return run.revision > old.revision or (run.revision == old.revision and _trouble(run) > _trouble(old))


def _trouble(run: Summary) -> tuple[int, bool, int]:
    return run.kill_revision, run.killed, sum(1 + STRENGTH[action] for action in run.actions.values())


def _labelled_by(run: Summary) -> tuple[object, ...]:
    return run.trace_id, run.agent, run.dimensions, run.actions, run.killed, run.failed, run.faults


def relabel(db: Database, removed: list[tuple[int, int]], added: list[tuple[int, int]]) -> None:
    """Each pair is a label and a run's id."""
    execute_rows(db, "DELETE FROM labels WHERE (label, run) IN (SELECT column1, column2 FROM (VALUES {}))", removed)
    execute_rows(db, "INSERT OR IGNORE INTO labels VALUES {}", added)
