"""Keeps what runs are found by: their labels, and one short row each, which lists are filtered, sorted and counted by.

A row is appended as its run is, whereas an index for each order would take a write at a random place. Reading a
million short rows is quick enough. All of it is derived from the runs, and an erased run has no row.
"""

from collections.abc import Iterable
from functools import lru_cache

from xxhash import xxh3_64_digest

from spanwatch.detectors.outcome import failed
from spanwatch.detectors.run import Summary
from spanwatch.history.store.database import Database, execute_rows
from spanwatch.history.store.schema import label

# What is sorted by is stored in whole numbers, which compare exactly.
MICROSECONDS, NANODOLLARS = 1e6, 1e9
_LARGEST = 2.0**62
_TRAIT_BYTES = 5
_LISTED_WITH = {"embedding": "model", "retrieval": "tool"}


@lru_cache(4096)
def trait(kind: str, name: str) -> bytes:
    """Stands for the name of a model, a tool, a dimension or the run itself, or for its id, among its `traits`."""
    return xxh3_64_digest(f"{_LISTED_WITH.get(kind, kind)} {name}".encode())[:_TRAIT_BYTES]


def has(kind: str, name: str) -> str:
    """The condition that a row has a trait."""
    return f"instr(traits, x'{trait(kind, name).hex()}')"


def update(db: Database, changes: Iterable[tuple[int, Summary | None, Summary | None]]) -> None:
    """Each change is a run's id, with its old summary and its new one."""
    rows, gone, added, removed = [], [], [], []
    for id, old, new in changes:
        before, after = _labels(old), _labels(new)
        added += [(each, id) for each in after if each not in before]
        removed += [(each, id) for each in before if each not in after]
        if new and new.trace_id:
            rows.append(_row(id, new))
        else:
            gone.append((id,))
    execute_rows(db, "INSERT OR REPLACE INTO catalog VALUES {}", rows)
    execute_rows(db, "DELETE FROM catalog WHERE id IN (VALUES {})", gone)
    execute_rows(db, "DELETE FROM labels WHERE (label, run) IN (SELECT column1, column2 FROM (VALUES {}))", removed)
    execute_rows(db, "INSERT OR IGNORE INTO labels VALUES {}", added)


def _row(id: int, run: Summary) -> tuple[object, ...]:
    # An agent whose clock is ahead must not stay at the top of every list.
    began = int(min(run.start, run.last_arrival) * MICROSECONDS)
    duration = int(min((run.end - run.start) * MICROSECONDS, _LARGEST))
    cost = int(min((run.totals.cost_usd or 0) * NANODOLLARS, _LARGEST))
    traits = [trait(call.kind, call.name) for call in run.calls]
    traits += [trait("dimension", name) for name in run.dimensions]
    traits += [trait(kind, text.lower()) for kind, text in (("name", run.name), ("run", run.run_id)) if text]
    is_open, packed = int(run.status == "open"), b"".join(dict.fromkeys(traits))
    return id, began, cost, duration, run.totals.steps, is_open, run.last_arrival, run.trace_id, packed


def _labels(run: Summary | None) -> list[int]:
    if run is None:
        return []
    labels = [*map(label, run.dimensions, run.dimensions.values())]  # all that an erased run has, for its tenant
    if run.trace_id:
        labels.append(label(":agent", run.agent))
        if run.actions:
            labels += [label(":is", "flagged"), *(label(":detector", name) for name in run.actions)]
        labels += [label(":fault", name) for name in run.faults]
        labels += [label(":is", state) for state, holds in (("killed", run.killed), ("failed", failed(run))) if holds]
    return labels
