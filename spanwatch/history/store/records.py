"""Keeps findings, signals, orders and the rest, each once, under a kind that the queries go by."""

from collections.abc import Iterable, Sequence
from typing import get_args

from msgspec import msgpack
from msgspec.structs import replace

from spanwatch.control.records import (
    AnyRecord,
    Fate,
    FindingRecord,
    Incident,
    Judgement,
    Receipt,
    Recurrence,
    Signal,
    Silence,
    Verdict,
    Whose,
)
from spanwatch.history.store.database import Database, execute_rows
from spanwatch.history.store.schema import key_of

# Entries of these kinds are never replaced. Only erasure edits one, and only age removes one.
AUDITED = (
    "kill",
    "refusal",
    "steer",
    "withheld kill",
    "withheld steer",
    "command",
    "silence",
    "resend",
    "acceptance",
    "erasure",
    "contentread",
)
RECEIPTS = (*get_args(Fate), "steered")
VERDICTS = ("right", "wrong")
VERDICTS_AND_WITHDRAWALS = (*VERDICTS, "unjudged")
JUDGEMENTS = ("judge asked", "judge scored", "judge failed")
INCIDENTS = ("firing", "resolved")

_INSERT = "INSERT OR IGNORE INTO records (kind, id, trace, time, record) VALUES {}"

decode_record = msgpack.Decoder(AnyRecord).decode
encode_record = msgpack.Encoder().encode


def _kind_and_id(record: AnyRecord) -> tuple[str, str]:
    match record:
        case FindingRecord(scope="fleet"):
            return "all clear" if record.resolved else "fleet finding", record.id
        case FindingRecord():
            return f"withheld {record.action}" if record.withheld else "finding", record.id
        case Signal() if record.expires == record.time:
            return "refusal", record.id  # nobody need review one, and a spent tenant's would bury the real kills
        case Signal():
            return record.action, record.id
        case Receipt():
            return record.status, record.signal_id
        case Verdict(accepted=True):
            return "acceptance", record.finding_id
        case Verdict(withdrawn=True):
            return "unjudged", record.finding_id  # "withdrawn" is a receipt, which has the same id
        case Verdict():
            return "right" if record.right else "wrong", record.finding_id
        case Incident():
            return record.status, record.id
        case Judgement():
            return f"judge {record.status}", record.id
        case Silence():  # its end is an entry of its own
            return "silence", f"{record.id} {'ended' if record.ended else record.until}"
        case _:
            return type(record).__name__.lower(), record.id


def trace_of(record: AnyRecord) -> str:
    return getattr(record, "trace_id", None) or ""


def write(db: Database, records: Iterable[AnyRecord]) -> None:
    rows = []
    owners: dict[str, Whose] = {}
    for record in records:
        # A signal outlasts its finding, which comes just before it, and an erasure must still find it then.
        if isinstance(record, FindingRecord):
            owners[record.id] = record.whose
        elif isinstance(record, Signal) and owners.get(record.id):
            record = replace(record, whose=owners[record.id])
        if isinstance(record, Recurrence):
            continue
        kind, id = _kind_and_id(record)
        row = (kind, id, key_of(trace_of(record)) if trace_of(record) else None, record.time, encode_record(record))
        if kind in INCIDENTS or kind in VERDICTS_AND_WITHDRAWALS:
            _keep_newest(db, INCIDENTS if isinstance(record, Incident) else VERDICTS_AND_WITHDRAWALS, row)
        else:
            rows.append(row)
    execute_rows(db, _INSERT, rows)


def _keep_newest(db: Database, kinds: tuple[str, ...], row: tuple[str, str, int | None, float, bytes]) -> None:
    kind, id, _, time, _ = row
    same = f"id = ? AND +kind IN {kinds}"
    db.execute(f"DELETE FROM records WHERE {same} AND (time, kind) < (?, ?)", (id, time, kind))
    if not db.execute(f"SELECT 1 FROM records WHERE {same}", (id,)).fetchone():
        execute_rows(db, _INSERT, [row])


def load(db: Database, condition: str, values: Sequence[object] = ()) -> list[AnyRecord]:
    return [decode_record(packed) for (packed,) in db.execute(f"SELECT record FROM records WHERE {condition}", values)]
