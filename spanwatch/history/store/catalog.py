"""Keeps one short row for each run, which lists are filtered, sorted and counted by.

A row is appended as its run is, whereas an index for each order would take a write at a random place. Reading a
million short rows is quick enough. All of it is derived from the runs, and an erased run has no row.
"""

from collections.abc import Iterable
from functools import lru_cache

from xxhash import xxh3_64_digest

from spanwatch.detectors.run import Summary
from spanwatch.history.store.database import Database, among, execute_rows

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


def write(db: Database, runs: Iterable[tuple[int, Summary]]) -> None:
    """Add or replace the rows of these runs, which come with their ids."""
    rows, erased = [], []
    for id, run in runs:
        if not run.trace_id:
            erased.append(id)
            continue
        totals = run.totals
        # An agent whose clock is ahead must not stay at the top of every list.
        began = int(min(run.start, run.last_arrival) * MICROSECONDS)
        duration = int(min((run.end - run.start) * MICROSECONDS, _LARGEST))
        cost = int(min((totals.cost_usd or 0) * NANODOLLARS, _LARGEST))
        traits = [trait(call.kind, call.name) for call in run.calls]
        traits += [trait("dimension", name) for name in run.dimensions]
        traits += [trait(kind, text.lower()) for kind, text in (("name", run.name), ("run", run.run_id)) if text]
        is_open, packed = run.status == "open", b"".join(dict.fromkeys(traits))
        rows.append((id, began, cost, duration, totals.steps, is_open, run.last_arrival, run.trace_id, packed))
    execute_rows(db, "INSERT OR REPLACE INTO catalog VALUES {}", rows)
    if erased:
        delete(db, erased)


def delete(db: Database, ids: Iterable[int]) -> None:
    db.execute(f"DELETE FROM catalog WHERE id IN {among(ids)}")
