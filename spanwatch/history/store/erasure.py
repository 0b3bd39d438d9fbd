"""Erases a user's or tenant's data: what is stored when the order comes, and what comes after it in a rebuild.

An order holds only a digest of the value. It covers every trace with a run that began before the order. Their money
stays in the totals, under no name but their tenant's.
"""

from collections.abc import Collection, Iterable

from msgspec import UNSET
from msgspec.structs import replace

from spanwatch.control.erasures import (
    ERASED,
    NAMING_NOBODY,
    Erasures,
    digest_of,
    is_stand_in,
    silenced_values,
    whose_finding,
    without_quotation,
    without_run,
    without_words,
)
from spanwatch.control.records import (
    AnyRecord,
    Command,
    ContentRead,
    Erasure,
    FindingRecord,
    Incident,
    Judgement,
    Receipt,
    Signal,
    Silence,
    Verdict,
)
from spanwatch.detectors.run import Summary
from spanwatch.history.store import recordings, records, rollups, runs, steps
from spanwatch.history.store.database import Database, among, execute_rows
from spanwatch.history.store.schema import key_of, label, label_of_digest
from spanwatch.protocol.refusals import TRACE
from spanwatch.protocol.step import Step

MOST_LINKED = 10_000  # an order must fit in a Kafka record

_BATCH = 2000
_ABOUT_MANY_RUNS = ("fleet finding", "all clear", *records.INCIDENTS, "command", "silence", "acceptance")


def covered_traces(
    erasures: Erasures, some_steps: Iterable[Step], summaries: Iterable[Summary], some_records: Iterable[AnyRecord]
) -> set[str]:
    """The ids of the traces that these show to be covered."""
    return {
        *(step.trace_id for step in some_steps if step.dimensions and erasures.cover(step.dimensions, step.since)),
        *(run.trace_id for run in summaries if erasures.cover(run.dimensions, runs.began(run))),
        *(records.trace_of(record) for record in some_records if _covers_its_run(erasures, record)),
    } - {""}


def _covers_its_run(erasures: Erasures, record: AnyRecord) -> bool:
    match record:
        case FindingRecord(scope="run"):
            return erasures.cover_any(whose_finding(record))
        case Signal() | Verdict():
            return erasures.cover_any(record.whose or {})
    return False


def what_stays(erasures: Erasures, record: AnyRecord, erased: Collection[str]) -> AnyRecord | None:
    """`erased` has the ids of the erased traces, at least of those that the record names."""
    if isinstance(record, FindingRecord) and record.scope == "fleet" and _is_owned(erasures, record, erased):
        return None
    if records.trace_of(record) in erased:
        return _without_trace(record)
    match record:
        case Incident():
            return _incident(erasures, record, erased)
        case Command() if is_stand_in(erasures.command(record).session):
            return replace(record, session=ERASED, reason=ERASED)
        case Verdict(accepted=True) if erasures.cover_any(record.whose):
            return _without_trace(record)
        case Silence():
            return erasures.silence(record, lambda dimension, value: ERASED)
    return record


def _is_owned(erasures: Erasures, finding: FindingRecord, erased: Collection[str]) -> bool:
    """Where a detector names no dimension, the subject and the trace that set it off show whose fleet it is."""
    return erasures.cover_any(whose_finding(finding)) or (finding.trace_id in erased and erasures.is_about(finding))


def traces_named(some_records: Iterable[AnyRecord]) -> set[str]:
    return {id for record in some_records for id in (records.trace_of(record), *getattr(record, "trace_ids", ()))}


def _incident(erasures: Erasures, incident: Incident, erased: Collection[str]) -> Incident:
    others = [trace_id for trace_id in incident.trace_ids if trace_id not in erased]
    if incident.trace_ids and not others and erasures.is_about(incident):
        incident = _without_words(incident, ERASED)
    incident = replace(incident, trace_ids=others)
    if not erasures.cover_any(owners := whose_finding(incident)):
        return incident
    incident = replace(incident, muted=without_quotation(incident.muted), whose={})
    if incident.detector in NAMING_NOBODY:
        return incident
    return _without_words(incident, erasures.subject(incident.subject, incident.tool, owners))


def _without_words(incident: Incident, subject: str) -> Incident:
    account = "" if incident.title else incident.account  # with a title, that is the finding's own all-clear
    return replace(incident, subject=subject, title="", summary=ERASED, account=account, chart=None)


def _without_trace(record: AnyRecord) -> AnyRecord | None:
    """What may stay of a record about an erased trace: the audit log keeps who did what, and when."""
    match record:
        case Signal():
            return replace(record, trace_id="", run_id="", reason=ERASED, hint="", session_digest="", whose=UNSET)
        case Command():
            return replace(record, trace_id=ERASED, run_id="", session="", reason=ERASED)
        case ContentRead():
            return replace(record, trace_id="", run_id="")
        case Judgement():  # what it cost still counts towards the day's budget
            return replace(record, trace_id="", run_id="", scores={})
        case Receipt():
            return replace(record, trace_id="")
        case Verdict():
            return replace(record, trace_id="", subject="", evidence={}, whose={}, reason=record.reason and ERASED)
        case FindingRecord(scope="fleet"):  # the run only set it off
            return replace(record, trace_id=None, span_id=None, span_ids=[])
        case FindingRecord(withheld=withheld) if withheld:
            return replace(without_words(without_run(record)), subject="", whose={})
    return None


def already_erased(db: Database, trace_ids: Iterable[str]) -> set[str]:
    keys = {key_of(trace_id): trace_id for trace_id in trace_ids}
    return {keys[trace] for (trace,) in db.execute(f"SELECT trace FROM erased WHERE trace IN {among(keys)}")}


def erase_traces(db: Database, trace_ids: Iterable[str], erasures: Erasures, now: float) -> None:
    keys = [key_of(trace_id) for trace_id in trace_ids]
    steps.delete(db, set(keys), now)
    for at in range(0, len(keys), _BATCH):
        traces = keys[at : at + _BATCH]
        chosen = f"trace IN {among(traces)}"
        recordings.delete(db, traces)
        execute_rows(db, "INSERT OR IGNORE INTO erased VALUES {}", [(trace, now) for trace in traces])
        _take_names(db, runs.load(db, chosen), erasures)
        for seq, packed in db.execute(f"SELECT seq, record FROM records WHERE {chosen}").fetchall():
            _rewrite(db, seq, _without_trace(records.decode_record(packed)))


def _take_names(db: Database, stored: Iterable[runs.Stored], erasures: Erasures) -> None:
    runs.replace(db, [(run.summary, run._replace(summary=runs.nameless(run.summary, erasures))) for run in stored])


def _rewrite(db: Database, seq: int, record: AnyRecord | None) -> None:
    if record is None:
        db.execute("DELETE FROM records WHERE seq = ?", (seq,))
    else:
        trace = records.trace_of(record)
        values = key_of(trace) if trace not in ("", ERASED) else None, records.encode_record(record), seq
        db.execute("UPDATE records SET trace = ?, record = ? WHERE seq = ?", values)


def carry_out(db: Database, order: Erasure, now: float) -> None:
    """Erase what is stored already."""
    erasures, key = Erasures([order]), label_of_digest(order.digest)
    labelled = f"id IN (SELECT run FROM labels WHERE label = {key})"
    summaries = (runs.decode_summary(packed) for (packed,) in db.execute(f"SELECT summary FROM runs WHERE {labelled}"))
    trace_ids = covered_traces(erasures, (), summaries, ())
    trace_ids |= _unsettled_traces(db, erasures) | recordings.covered(db, order)
    _attribute_incidents(db, trace_ids)
    _redact_stored(db, erasures, trace_ids)  # first, while fleet findings still say which trace set them off
    erase_traces(db, trace_ids, erasures, now)
    _take_names(db, [run for run in runs.load(db, labelled) if not run.summary.trace_id], erasures)

    # What is left under the name comes from pruned runs, and from runs since the order, which go back in.
    later = [run.summary for run in runs.load(db, labelled)]
    rollups.count(db, later, -1.0)
    names = db.execute("SELECT DISTINCT name FROM shares WHERE dimension = ?", (order.dimension,)).fetchall()
    for (name,) in names:
        if label(order.dimension, name) == key:
            db.execute(
                "DELETE FROM shares WHERE dimension = ? AND name = ? AND period <= ?",
                (order.dimension, name, order.time),
            )
    # A tenant's bill stays, unless the tenant goes by the user's name.
    bills = "dimension = 'tenant' AND user = ?"
    for (tenant,) in db.execute(f"SELECT DISTINCT name FROM shares WHERE {bills}", (key,)).fetchall():
        if label("user", tenant) != key:
            db.execute(f"UPDATE shares SET user = NULL WHERE {bills} AND name = ?", (key, tenant))
    db.execute("DELETE FROM shares WHERE ? IN (user, tenant) AND period <= ?", (key, order.time))
    rollups.count(db, later)


def _unsettled_traces(db: Database, erasures: Erasures) -> set[str]:
    """Steps and findings can be ahead of their run's summary, or outlast it."""
    still_open = "SELECT trace FROM runs INDEXED BY open_runs WHERE open"
    unsettled = f"trace IN ({still_open}) OR NOT EXISTS (SELECT 1 FROM runs WHERE runs.trace = {{}}.trace)"
    findings = records.load(db, f"trace IS NOT NULL AND ({unsettled.format('records')})")
    trace_ids = covered_traces(erasures, (), (), findings)
    rows = f"SELECT id FROM steps INDEXED BY steps_by_trace WHERE {unsettled.format('steps')}"
    for (packed,) in db.execute(f"SELECT steps FROM steps WHERE id IN ({rows})"):
        trace_ids |= covered_traces(erasures, steps.decode_steps(packed), (), ())
    open_traces = {trace for (trace,) in db.execute(still_open)}
    for id, keys in db.execute("SELECT id, traces FROM batches").fetchall():
        traces = set(steps.unpack_keys(keys))
        known = {trace for (trace,) in db.execute(f"SELECT trace FROM runs WHERE trace IN {among(traces)}")}
        if ahead := traces - (known - open_traces):
            batch = steps.read_batch(db, id)
            early = (step for key in ahead for step in steps.decode_steps(batch[key]))
            trace_ids |= covered_traces(erasures, early, (), ())
    return trace_ids


def _stored(db: Database, kinds: tuple[str, ...]) -> list[tuple[int, AnyRecord]]:
    rows = db.execute(f"SELECT seq, record FROM records WHERE kind IN {kinds}")
    return [(seq, records.decode_record(packed)) for seq, packed in rows]


def _attribute_incidents(db: Database, trace_ids: set[str]) -> None:
    """Where an incident does not say whose finding it shows, its first trace is that of its latest."""
    for seq, incident in _stored(db, records.INCIDENTS):
        if isinstance(incident, Incident) and not incident.whose and trace_ids.intersection(incident.trace_ids[:1]):
            for found in records.load(db, "trace = ?", (key_of(incident.trace_ids[0]),)):
                if isinstance(found, FindingRecord) and (found.detector, found.scope) == (incident.detector, "run"):
                    _rewrite(db, seq, replace(incident, whose=whose_finding(found), tool=found.tool))


def _redact_stored(db: Database, erasures: Erasures, trace_ids: set[str]) -> None:
    stored = _stored(db, _ABOUT_MANY_RUNS)
    erased = trace_ids | already_erased(db, traces_named(record for _, record in stored))
    for seq, record in stored:
        if (kept := what_stays(erasures, record, erased)) != record:
            _rewrite(db, seq, kept)


def linked(db: Database, dimension: str, value: str, traces: Collection[str], sessions: Collection[str]) -> list[str]:
    """The digests of what goes with a value: those of these traces that had it, and of these sessions that always did.

    The sessions that the audit log names are looked at too.
    """
    own = label(dimension, value)
    named = set(sessions)
    for _, order in _stored(db, ("command", "silence")):
        if isinstance(order, Command):
            named.add(order.session)
        elif isinstance(order, Silence):
            named.update(each for name, each in silenced_values(order) if name == "session")
    its_traces = {
        key for (key,) in db.execute("SELECT trace FROM labels JOIN runs ON id = labels.run WHERE label = ?", (own,))
    }
    digests = [digest_of(TRACE, trace_id) for trace_id in traces if key_of(trace_id) in its_traces]
    # The totals outlast the runs, and the labels know of open runs and of every dimension.
    in_totals = (
        "SELECT name FROM shares WHERE dimension = 'session' GROUP BY name HAVING min(ifnull(? IN (user, tenant), 0))"
    )
    always = {name for (name,) in db.execute(in_totals, (own,))}
    has_it = "EXISTS (SELECT 1 FROM labels own WHERE own.label = ? AND own.run = labels.run)"
    for session in sorted(named - {""}):
        (in_runs,) = db.execute(
            f"SELECT min({has_it}) FROM labels WHERE label = ?", (own, label("session", session))
        ).fetchone()
        if in_runs or (in_runs is None and session in always):
            digests.append(digest_of("session", session))
    return digests[:MOST_LINKED]
