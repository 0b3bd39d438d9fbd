"""Erases a user's or tenant's data: what is stored when the order comes, and what comes after it in a rebuild.

An order holds only a digest of the value. It covers every trace with a run that began before the order. Their money
stays in the totals, under no name.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from msgspec import structs

from spanwatch.detectors.run import Summary
from spanwatch.history import recordings, records, rollups, runs, steps
from spanwatch.history.database import Database, among, execute_rows
from spanwatch.history.schema import key_of, label, label_of_digest
from spanwatch.records import (
    AnyRecord,
    Command,
    ContentRead,
    Erasure,
    FindingRecord,
    Incident,
    Judgement,
    Receipt,
    Signal,
    Verdict,
    digest,
)
from spanwatch.spans.step import Step

ERASED = "[erased]"
_PIECE = re.compile(r"[^\W_]+|\S")
_LONGEST_MENTION = 12  # pieces: a UUID has 9
_FREE_TEXT = ("summary", "subject", "advice", "reason", "session", "evidence", "dimensions", "match")
_BATCH = 2000


class Erasures:
    """The orders in force."""

    def __init__(self, orders: Iterable[AnyRecord]) -> None:
        self._times: dict[str, dict[int, float]] = {}
        for order in orders:
            if isinstance(order, Erasure):
                times, key = self._times.setdefault(order.dimension, {}), label_of_digest(order.digest)
                times[key] = max(order.time, times.get(key, 0))
        self._latest = max((max(times.values()) for times in self._times.values()), default=-1.0)
        self._mentions = lru_cache(1024)(self._find_mentions)

    def __bool__(self) -> bool:
        return bool(self._times)

    def cover(self, dimensions: dict[str, str] | None, time: float) -> bool:
        if dimensions:
            for dimension, times in self._times.items():
                if dimension in dimensions and time <= times.get(label(dimension, dimensions[dimension]), -1):
                    return True
        return False

    def traces(
        self, some_steps: Iterable[Step], summaries: Iterable[Summary], records: Iterable[AnyRecord]
    ) -> set[str]:
        """The ids of the traces that these show to be covered."""
        return {
            *(step.trace_id for step in some_steps if step.dimensions and self.cover(step.dimensions, step.arrival)),
            *(run.trace_id for run in summaries if self.cover(run.dimensions, _began(run))),
            *(
                each.trace_id
                for each in records
                if isinstance(each, FindingRecord) and each.trace_id and self.cover(each.dimensions, each.time)
            ),
        }

    def redact(self, record: AnyRecord) -> AnyRecord:
        """Blank the erased values wherever a record that is not about one run names them."""
        if isinstance(record, FindingRecord) and record.scope == "run":
            return record
        time = record.opened if isinstance(record, Incident) else record.time
        fields = {name: self._redact(getattr(record, name), time) for name in _FREE_TEXT if hasattr(record, name)}
        return structs.replace(record, **fields)

    def _redact(self, value: Any, time: float) -> Any:
        if isinstance(value, dict):
            return {key: self._redact(each, time) for key, each in value.items()}
        if isinstance(value, str) and time <= self._latest:
            for mention, until in self._mentions(value):
                if time <= until:
                    value = re.sub(rf"(?<![^\W_]){re.escape(mention)}(?![^\W_])", ERASED, value)
        return value

    def _find_mentions(self, text: str) -> list[tuple[str, float]]:
        pieces = [piece.span() for piece in _PIECE.finditer(text)]
        candidates = {text, text.partition("=")[2]} | {
            text[start:end] for at, (start, _) in enumerate(pieces) for _, end in pieces[at : at + _LONGEST_MENTION]
        }
        return [
            (candidate, until)
            for candidate in sorted(candidates - {""}, key=len, reverse=True)
            for dimension, times in self._times.items()
            if (until := times.get(label_of_digest(digest(dimension, candidate))))
        ]


def _began(run: Summary) -> float:
    """On our clock, which the order's time is on too."""
    return run.last_arrival - (run.end - run.start)


def without_trace(record: AnyRecord) -> AnyRecord | None:
    """What may stay of a record about an erased trace: the audit log keeps who did what, and when."""
    match record:
        case Signal():
            return structs.replace(record, trace_id="", run_id="", reason=ERASED, hint="", session_digest="")
        case Command():
            return structs.replace(record, trace_id=ERASED, run_id="", session="", reason=ERASED)
        case ContentRead():
            return structs.replace(record, trace_id="", run_id="")
        case Judgement():  # what it cost still counts towards the day's budget
            return structs.replace(record, trace_id="", run_id="", scores={})
        case Receipt() | Verdict():
            return structs.replace(record, trace_id="")
        case FindingRecord(withheld=withheld) if withheld:
            blank: dict[str, Any] = {"evidence": {}, "dimensions": {}, "span_ids": [], "subject": "", "advice": ""}
            return structs.replace(record, trace_id=None, span_id=None, run_id="", summary=ERASED, **blank)
    return None


def already_erased(db: Database, trace_ids: Iterable[str]) -> set[str]:
    keys = {key_of(trace_id): trace_id for trace_id in trace_ids}
    return {keys[trace] for (trace,) in db.execute(f"SELECT trace FROM erased WHERE trace IN {among(keys)}")}


def erase_traces(db: Database, trace_ids: Iterable[str], now: float) -> None:
    keys = [key_of(trace_id) for trace_id in trace_ids]
    steps.delete(db, set(keys), now)
    for at in range(0, len(keys), _BATCH):
        traces = keys[at : at + _BATCH]
        chosen = f"trace IN {among(traces)}"
        recordings.delete(db, traces)
        execute_rows(db, "INSERT OR IGNORE INTO erased VALUES {}", [(trace, now) for trace in traces])
        stored = runs.load(db, chosen)
        runs.replace(db, [(run.summary, run._replace(summary=runs.nameless(run.summary))) for run in stored])
        for seq, packed in db.execute(f"SELECT seq, record FROM records WHERE {chosen}").fetchall():
            if kept := without_trace(records.decode_record(packed)):
                db.execute(
                    "UPDATE records SET trace = NULL, record = ? WHERE seq = ?", (records.encode_record(kept), seq)
                )
            else:
                db.execute("DELETE FROM records WHERE seq = ?", (seq,))


def carry_out(db: Database, order: Erasure, now: float) -> None:
    """Erase what is stored already."""
    erasures, key = Erasures([order]), label_of_digest(order.digest)
    trace_ids: set[str] = set()
    later: list[Summary] = []
    for (packed,) in db.execute("SELECT summary FROM labels JOIN runs ON id = labels.run WHERE label = ?", (key,)):
        run = runs.decode_summary(packed)
        if _began(run) <= order.time:
            trace_ids.add(run.trace_id)
        else:
            later.append(run)
    trace_ids |= _unsettled_traces(db, erasures) | recordings.covered(db, order)
    erase_traces(db, trace_ids, now)

    # What is left under the name comes from pruned runs, and from runs since the order, which go back in.
    later = [run for run in later if run.trace_id not in trace_ids]
    rollups.count(db, later, -1.0)
    names = db.execute("SELECT DISTINCT name FROM shares WHERE dimension = ?", (order.dimension,)).fetchall()
    for (name,) in names:
        if digest(order.dimension, name) == order.digest:
            db.execute(
                "DELETE FROM shares WHERE dimension = ? AND name = ? AND period <= ?",
                (order.dimension, name, order.time),
            )
    db.execute("DELETE FROM shares WHERE ? IN (user, tenant) AND period <= ?", (key, order.time))
    rollups.count(db, later)

    _redact_stored(db, erasures)


def _unsettled_traces(db: Database, erasures: Erasures) -> set[str]:
    """Steps and findings can be ahead of their run's summary, or outlast it."""
    still_open = "SELECT trace FROM runs INDEXED BY open_runs WHERE open"
    unsettled = f"trace IN ({still_open}) OR NOT EXISTS (SELECT 1 FROM runs WHERE runs.trace = {{}}.trace)"
    findings = records.load(db, f"trace IS NOT NULL AND ({unsettled.format('records')})")
    trace_ids = erasures.traces((), (), findings)
    rows = f"SELECT id FROM steps INDEXED BY steps_by_trace WHERE {unsettled.format('steps')}"
    for (packed,) in db.execute(f"SELECT steps FROM steps WHERE id IN ({rows})"):
        trace_ids |= erasures.traces(steps.decode_steps(packed), (), ())
    open_traces = {trace for (trace,) in db.execute(still_open)}
    for id, keys in db.execute("SELECT id, traces FROM batches").fetchall():
        traces = set(steps.unpack_keys(keys))
        known = {trace for (trace,) in db.execute(f"SELECT trace FROM runs WHERE trace IN {among(traces)}")}
        if ahead := traces - (known - open_traces):
            batch = steps.read_batch(db, id)
            trace_ids |= erasures.traces((step for key in ahead for step in steps.decode_steps(batch[key])), (), ())
    return trace_ids


def _redact_stored(db: Database, erasures: Erasures) -> None:
    naming = "kind IN ('fleet finding', 'all clear', 'firing', 'resolved', 'command', 'silence', 'kill', 'refusal')"
    for seq, packed in db.execute(f"SELECT seq, record FROM records WHERE {naming}").fetchall():
        record = records.decode_record(packed)
        if isinstance(record, Signal) and not record.author:
            continue  # a detector's reason speaks only of its own run
        if (redacted := erasures.redact(record)) != record:
            db.execute("UPDATE records SET record = ? WHERE seq = ?", (records.encode_record(redacted), seq))
