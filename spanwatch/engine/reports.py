"""Turns a detector's finding into a record of bounded size, under an id that a replay repeats."""

from xxhash import xxh3_128_hexdigest

from spanwatch.control.erasures import whose
from spanwatch.control.policy import SEVERITY
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import Action, Finding
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine.run import RunState

SUBJECTS_A_RUN = 100
TEXT = 1000


def finding_id(*parts: str) -> str:
    return xxh3_128_hexdigest("\0".join(parts).encode())


def record_of(
    id: str, plugin: Plugin, finding: Finding, action: Action, agent: str, time: float, run: RunState | None
) -> FindingRecord:
    record = FindingRecord(
        id=id,
        detector=plugin.name,
        scope="run" if run else "fleet",
        action=action,
        agent=agent,
        trace_id=None,
        span_id=None,
        summary=finding.summary[:TEXT],
        time=time,
        subject=finding.subject[:TEXT],
        severity=finding.severity or SEVERITY[action],
        advice=finding.advice[:TEXT],
        tool=finding.tool[:TEXT],
        evidence={
            key[:100]: value[:TEXT] if isinstance(value, str) else value
            for key, value in list(finding.evidence.items())[:32]
        },
        span_ids=[span_id[:16] for span_id in finding.span_ids[-32:]],
        resolved=finding.resolved and not run,
        since=finding.since,
        urgent=finding.urgent,
        title=finding.title[:TEXT],
        custom=plugin.custom,
    )
    return about(record, run) if run else record


def about(record: FindingRecord, run: RunState) -> FindingRecord:
    record.trace_id, record.run_id, record.span_id = run.trace_id, run.run_id, run.span_id
    if run.status != "open" and record.span_ids:  # no span sets off a run's close, so the one at fault stands in
        record.span_id = record.span_ids[-1]
    record.dimensions, record.cost_usd, record.tokens = run.dimensions, run.totals.cost_usd, run.totals.tokens
    if run.context.live:
        record.whose = whose(run.dimensions, run.since)
    return record
