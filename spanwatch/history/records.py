"""Keeps findings, signals, orders and the rest, each once, under a kind that the queries go by."""

from collections.abc import Iterable, Sequence

from msgspec import msgpack

from spanwatch.alerts.records import AnyRecord, Found, Incident, Receipt, Resend, Signal, Silence, Verdict
from spanwatch.history.database import Database, execute_rows
from spanwatch.history.schema import key_of

# Entries of these kinds are never replaced. Only erasure edits one, and only age removes one.
AUDITED = ("kill", "steer", "withheld kill", "withheld steer", "command", "silence", "erasure")
RECEIPTS = ("stopped", "ignored", "unheard")  # strongest first

decode_record = msgpack.Decoder(AnyRecord).decode
encode_record = msgpack.Encoder().encode


def _kind_and_id(record: AnyRecord) -> tuple[str, str]:
    match record:
        case Found(scope="fleet"):
            return "all clear" if record.resolved else "fleet finding", record.id
        case Found():
            return f"withheld {record.action}" if record.withheld else "finding", record.id
        case Signal():
            return record.action, record.id
        case Receipt():
            return record.status, record.signal_id
        case Verdict():
            return "verdict", record.finding_id
        case Silence():
            return "silence", f"{record.id} {record.until}"  # ending one early is an entry of its own
        case _:
            return type(record).__name__.lower(), record.id


def trace_of(record: AnyRecord) -> str:
    return getattr(record, "trace_id", None) or ""


def write(db: Database, records: Iterable[AnyRecord]) -> None:
    fixed, changing = [], []
    for record in records:
        if isinstance(record, Resend):
            continue
        trace = key_of(trace_of(record)) if trace_of(record) else None
        row = (*_kind_and_id(record), trace, record.time, encode_record(record))
        if not isinstance(record, Incident | Verdict):
            fixed.append(row)
        elif all(_age(record) >= _age(old) for old in load(db, "kind = ? AND id = ?", row[:2])):
            changing.append((_age(record), row))
    insert = "INTO records (kind, id, trace, time, record) VALUES {}"
    execute_rows(db, f"INSERT OR IGNORE {insert}", fixed)
    execute_rows(db, f"INSERT OR REPLACE {insert}", [row for _, row in sorted(changing, key=lambda pair: pair[0])])


def load(db: Database, condition: str, values: Sequence[object] = ()) -> list[AnyRecord]:
    return [decode_record(packed) for (packed,) in db.execute(f"SELECT record FROM records WHERE {condition}", values)]


def _age(record: AnyRecord) -> tuple[float, int, bool]:
    """Orders the snapshots of one thing."""
    if isinstance(record, Incident):
        return record.time, record.count, record.status == "resolved"
    return record.time, 0, False
