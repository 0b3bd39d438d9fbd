"""One incident in full."""

from typing import Literal

from msgspec import Struct

from spanwatch.common.figures import utc
from spanwatch.control.records import FindingRecord, Incident, Silence, Verdict
from spanwatch.detectors.run import fault
from spanwatch.history.store import records, runs
from spanwatch.history.store.database import Database, among
from spanwatch.history.store.schema import key_of
from spanwatch.history.views.kills import FINDINGS, of_type
from spanwatch.history.views.listing import RunLine, find_runs, line_of
from spanwatch.history.views.query import MOST_PAIRS, RunQuery

Parameters = dict[str, str | list[str]]

# The detectors of outages, and what an outage does to the runs that hit it.
_FAULTS: dict[str, Literal["failed", "empty"]] = {"tool_failure_rate": "failed", "empty_result": "empty"}
_MOST_HELD = 50
_LATEST_RUNS = 10
_LATE_SECONDS = 5  # by which a run may close after its grace


class IncidentDetail(Struct):
    incident: Incident
    runs: list[RunLine]  # those whose kill has not stopped them, and the latest
    findings: list[FindingRecord]
    outage_runs: int | None = None  # how many stored runs hit it, if it is an outage
    more_runs: Parameters = {}  # parameters of /api/runs that find more of its runs
    silences: list[Silence] = []  # those in force that match it
    held_back: list[Incident] = []  # those whose alerts it has held back, the latest first
    acceptable: bool = False  # an operator can accept its change as the new normal
    acceptance: Verdict | None = None  # if one has


def incident_with(db: Database, id: str) -> Incident | None:
    return next(iter(of_type(Incident, records.load(db, "id = ?", (id,)))), None)


def incident_detail(db: Database, id: str, grace_seconds: float) -> IncidentDetail | None:
    """`grace_seconds` is how long after its last span a run closes, and tells the fleets how it went."""
    if (incident := incident_with(db, id)) is None:
        return None
    findings, stored = _findings(db, incident), runs.of_traces(db, *incident.trace_ids)[::-1]
    # A trace may hold other runs beside the one at fault.
    at_fault = [run for run in stored if incident.detector in run.actions] or stored
    at_fault.sort(key=lambda run: (run.kill_state != "ignored", run.kill_state != "signalled"))
    detail = IncidentDetail(incident, [line_of(run) for run in at_fault], findings, held_back=_held_by(db, incident))
    accepted = of_type(Verdict, records.load(db, "id = ? AND kind = 'acceptance'", (incident.finding_id,)))
    detail.acceptance = next(iter(accepted), None)
    if findings and findings[0].scope == "run":
        # A run that is still open may have spent more since alerts last heard of it.
        if listed := sum(run.totals.cost_usd or 0.0 for run in at_fault if incident.detector in run.actions):
            incident.cost_usd = max(incident.cost_usd or 0.0, round(listed, 6))
        detail.more_runs = {"agent": findings[0].agent, "detector": incident.detector}
    elif findings and findings[0].tool and incident.detector in _FAULTS:
        # From the first failure that counted towards it, which was before anyone could call it an outage.
        began = min([incident.opened, *(finding.since for finding in findings if finding.since)])
        query: Parameters = {"agent": findings[0].agent, "fault": fault(_FAULTS[incident.detector], findings[0].tool)}
        query |= _while(incident, began, grace_seconds)
        hit = find_runs(db, RunQuery.model_validate(query))
        if hit.runs:  # a stored run may not say what failed it
            detail.runs, detail.outage_runs, detail.more_runs = hit.runs, hit.total, query
    elif findings and incident.chart:
        detail.more_runs = _with_cause(findings[0]) | _while(incident, findings[0].since, grace_seconds)
        detail.runs = find_runs(db, RunQuery.model_validate(detail.more_runs | {"limit": _LATEST_RUNS})).runs
    return detail


def _findings(db: Database, incident: Incident) -> list[FindingRecord]:
    """A timer's finding has no trace."""
    traces = among(map(key_of, incident.trace_ids))
    chosen = f"(trace IN {traces} OR id = ?1) AND +kind IN {FINDINGS} ORDER BY id = ?1 DESC, time DESC"
    found = of_type(FindingRecord, records.load(db, chosen, (incident.finding_id,)))
    found = [finding for finding in found if finding.detector == incident.detector]
    # An incident's subject may be masked, or stand for many.
    return [each for each in found if each.subject == incident.subject or each.id == incident.finding_id] or found


def _held_by(db: Database, incident: Incident) -> list[Incident]:
    if not incident.finding_id:
        return []
    naming = f"kind IN {records.INCIDENTS} AND time >= ? AND id != ?2 AND instr(record, CAST(?2 AS BLOB))"
    found = records.load(db, f"{naming} ORDER BY time DESC LIMIT {_MOST_HELD}", (incident.opened, incident.id))
    return [each for each in of_type(Incident, found) if each.held_by == incident.id]


def _with_cause(finding: FindingRecord) -> Parameters:
    cause = dict(finding.dimensions)
    named = {"agent": finding.agent, "model": cause.pop("model", "")}
    query: Parameters = {name: value for name, value in named.items() if value}
    if cause:
        query["where"] = [f"{name}={value}" for name, value in cause.items() if name and value][:MOST_PAIRS]
    return query


def _while(incident: Incident, began: float | None, grace_seconds: float) -> Parameters:
    """A silence names no start, so it gets the runs before it."""
    query: Parameters = {"since": _iso(began - grace_seconds - _LATE_SECONDS)} if began else {}
    return query | {"began_until": _iso(incident.time + 1)} if incident.status == "resolved" else query


def _iso(moment: float) -> str:
    return utc(moment).replace(" ", "T") + "+00:00"
