"""The audit log, and incidents."""

from msgspec import Struct

from spanwatch.alerts.matching import spell
from spanwatch.common.authors import name_and_proof
from spanwatch.control.records import (
    AnyRecord,
    Command,
    ContentRead,
    Erasure,
    FindingRecord,
    Incident,
    Receipt,
    Resend,
    Signal,
    Silence,
    Verdict,
)
from spanwatch.history.store import records
from spanwatch.history.store.database import Database
from spanwatch.history.views.kills import describe, newest, of_type, with_ids
from spanwatch.history.views.query import Page

UNNAMED = "someone who gave no name"


class AuditEntry(Struct):
    time: float
    event: str  # such as "kill", "withheld kill", "order to spare" or "silence"
    by: str  # a person or a detector
    target: str
    reason: str
    outcome: str = ""  # a signal's receipt, or why a signal was withheld
    trace_id: str = ""
    run_id: str = ""
    until: float | None = None
    id: str = ""
    verified: bool | None = None  # whether a named token vouches for the person; None for a detector


class Audit(Struct):
    entries: list[AuditEntry]
    next: float | None


class IncidentList(Struct):
    firing: list[Incident]
    resolved: list[Incident]
    next: float | None  # of the resolved ones


def audit(db: Database, page: Page) -> Audit:
    audited, next = newest(db, records.AUDITED, page)
    receipts = {kill.id: str(kill.status) for kill in describe(db, audited)}
    hints = with_ids(db, [signal.id for signal in of_type(Signal, audited) if signal.action == "steer"])
    receipts |= {receipt.signal_id: "taken" for receipt in of_type(Receipt, hints) if receipt.status == "steered"}
    return Audit([_entry(record, receipts) for record in audited], next)


def _entry(record: AnyRecord, receipts: dict[str, str]) -> AuditEntry:
    match record:
        case Signal():
            cells = (str(record.action), record.author or record.detector, record.agent, record.reason)
            entry = AuditEntry(record.time, *cells, receipts.get(record.id, ""))
        case FindingRecord():
            cells = (f"withheld {record.action}", record.detector, record.agent, record.summary)
            entry = AuditEntry(record.time, *cells, record.withheld)
        case Command():
            targets = [f"{name} {value}" for name in ("agent", "session") if (value := getattr(record, name))]
            target = ", ".join(targets) or ("one run" if record.trace_id else "all agents")
            entry = AuditEntry(record.time, f"order to {record.verb}", record.author, target, record.reason)
        case Silence() if record.ended:
            by = record.ended_by or UNNAMED
            entry = AuditEntry(record.time, "end of silence", by, spell(record.match), record.end_reason)
        case Silence():
            entry = AuditEntry(record.time, "silence", record.author, spell(record.match), record.reason)
        case Resend():
            event = "dismissal" if record.dismiss else "resend"
            target = record.notification_id + (record.destination and f" to {record.destination}")
            entry = AuditEntry(record.time, event, record.author or UNNAMED, target, "")
        case Verdict():
            target = " · ".join(filter(None, (record.agent, record.detector, record.subject)))
            entry = AuditEntry(record.time, "new normal", record.author, target, record.reason)
        case Erasure():
            entry = AuditEntry(record.time, "erasure", record.author, f"one {record.dimension}", "")
        case ContentRead():
            entry = AuditEntry(record.time, "read of a recording", record.author, "one run", "")
        case _:
            raise TypeError(f"{type(record).__name__} is not audited")
    if not isinstance(record, FindingRecord) and (record.author or not isinstance(record, Signal)):
        entry.by, entry.verified = name_and_proof(entry.by)
    entry.id = record.finding_id if isinstance(record, Verdict) else record.id
    entry.trace_id, entry.run_id = records.trace_of(record), getattr(record, "run_id", "")
    if getattr(record, "until", 0) > record.time:
        entry.until = getattr(record, "until", None)
    return entry


def was_resent(db: Database, notification_id: str) -> bool:
    """A resend's id is that of its notification, a space and a time."""
    return bool(records.load(db, "id > ?1 || ' ' AND id < ?1 || '!' AND +kind = 'resend' LIMIT 1", (notification_id,)))


def firing(db: Database, limit: int = 200) -> list[Incident]:
    return of_type(Incident, newest(db, ["firing"], Page(limit=limit))[0])[:limit]


def count_firing(db: Database) -> int:
    return int(db.execute("SELECT count(*) FROM records WHERE kind = 'firing'").fetchone()[0])


def incidents(db: Database, page: Page) -> IncidentList:
    resolved, next = newest(db, ["resolved"], page)
    return IncidentList(firing(db) if page.before is None else [], of_type(Incident, resolved), next)
