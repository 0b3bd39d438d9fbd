"""One incident in full."""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from spanwatch.detectors.run import fault
from spanwatch.history import records, runs
from spanwatch.history.database import Database, among
from spanwatch.history.schema import key_of
from spanwatch.history.views.kills import FINDINGS, of_type
from spanwatch.history.views.listing import RunLine, find_runs, line_of
from spanwatch.history.views.query import RunQuery
from spanwatch.records import FindingRecord, Incident, Silence

# The detectors of outages, and what an outage does to the runs that hit it.
_FAULTS: dict[str, Literal["failed", "empty"]] = {"tool_failure_rate": "failed", "empty_result": "empty"}


class IncidentDetail(Struct):
    incident: Incident
    runs: list[RunLine]  # those whose kill has not stopped them, and the latest
    findings: list[FindingRecord]
    outage_runs: int | None = None  # how many stored runs hit it, if it is an outage
    more_runs: dict[str, str] = {}  # parameters of /api/runs that find more of its runs
    silences: list[Silence] = []  # those in force that match it


def incident_detail(db: Database, id: str, grace_seconds: float) -> IncidentDetail | None:
    """`grace_seconds` is how long after its last span a run closes, and tells the fleets how it went."""
    incident = next(iter(of_type(Incident, records.load(db, "id = ?", (id,)))), None)
    if incident is None:
        return None
    traces = f"trace IN {among(map(key_of, incident.trace_ids))}"
    findings = _findings(db, incident, traces)
    stored = [run.summary for run in runs.load(db, f"{traces} ORDER BY id DESC") if run.summary.trace_id]
    # A trace may hold other runs beside the one at fault.
    at_fault = [run for run in stored if incident.detector in run.actions] or stored
    at_fault.sort(key=lambda run: (run.kill_state != "ignored", run.kill_state != "signalled"))
    detail = IncidentDetail(incident, [line_of(run) for run in at_fault], findings)
    if findings and findings[0].scope == "run":
        # A run that is still open may have spent more since alerts last heard of it.
        if listed := sum(run.totals.cost_usd or 0.0 for run in at_fault if incident.detector in run.actions):
            incident.cost_usd = max(incident.cost_usd or 0.0, round(listed, 6))
        detail.more_runs = {"agent": findings[0].agent, "detector": incident.detector}
    elif findings and findings[0].tool and incident.detector in _FAULTS:
        query = _outage_query(incident, findings, grace_seconds)
        hit = find_runs(db, RunQuery.model_validate(query))
        if hit.runs:  # the runs that 0.1.0 stored do not say what failed them
            detail.runs, detail.outage_runs, detail.more_runs = hit.runs, hit.total, query
    return detail


def _findings(db: Database, incident: Incident, traces: str) -> list[FindingRecord]:
    found = of_type(FindingRecord, records.load(db, f"{traces} AND +kind IN {FINDINGS} ORDER BY time DESC"))
    found = [finding for finding in found if finding.detector == incident.detector]
    # An incident's subject may be masked, or stand for many.
    return [finding for finding in found if finding.subject == incident.subject] or found


def _outage_query(incident: Incident, findings: list[FindingRecord], grace_seconds: float) -> dict[str, str]:
    """From the first failure that counted towards it, which was before anyone could call it an outage."""
    began = min([incident.opened, *(finding.since for finding in findings if finding.since)])
    query = {
        "agent": findings[0].agent,
        "fault": fault(_FAULTS[incident.detector], findings[0].tool),
        "since": _iso(began - grace_seconds),
    }
    return query | {"began_until": _iso(incident.time + 1)} if incident.status == "resolved" else query


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds")
