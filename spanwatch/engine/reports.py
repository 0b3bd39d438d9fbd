"""The records by which others hear of a finding: of bounded size, and under an id that a replay repeats.

While a run's finding holds, alerts hear of it again now and then, so that its incident is not called resolved.
"""

from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128_hexdigest

from spanwatch.control.erasures import whose
from spanwatch.control.policy import SEVERITY
from spanwatch.control.records import FindingRecord, Recurrence
from spanwatch.detectors.finding import Action, Finding
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine.run import RunState

SUBJECTS_A_RUN = 100
TEXT = 1000
TIMES_IN_A_QUIET = 20  # recurrences in `alerts.resolve_seconds`: by default two a minute
URGENT = "/"  # before a key in a run's `said_at`, where no detector's name can be empty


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


def plain_record(id: str, detector: str, action: Action, agent: str, time: float, **more: Any) -> FindingRecord:
    """For what the engine itself says of a run."""
    fields: dict[str, Any] = {"trace_id": None, "span_id": None, "summary": "", "severity": SEVERITY[action], **more}
    return FindingRecord(id=id, detector=detector, scope="run", action=action, agent=agent, time=time, **fields)


def about(record: FindingRecord, run: RunState) -> FindingRecord:
    record.trace_id, record.run_id, record.span_id = run.trace_id, run.run_id, run.span_id
    if run.status != "open" and record.span_ids:  # no span sets off a run's close, so the one at fault stands in
        record.span_id = record.span_ids[-1]
    record.dimensions, record.cost_usd, record.tokens = run.dimensions, run.totals.cost_usd, run.totals.tokens
    if run.context.live:
        record.whose = whose(run.dimensions, run.since)
    return record


def note_said(run: RunState, key: str, urgent: bool) -> None:
    """Alerts are about to hear of the finding with this key."""
    run.said_at = (run.said_at or {}) | {key: run.now}
    if urgent:
        run.said_at[URGENT + key] = run.now


def is_due(run: RunState, key: str, gaps: int = 1) -> bool:
    gap = run.context.settings.alerts.resolve_seconds / TIMES_IN_A_QUIET
    said = (run.said_at or {}).get(key)
    return said is None or not 0 <= run.now - said < gaps * gap


def recurrences(run: RunState, ended: bool) -> Iterator[Recurrence]:
    """Of a closed run's findings, so that its incidents have all that it cost, or else of the kills that it outlives.

    Alerts keep the words that they have. A detector that repeats its kill says it better, and so goes first.
    """
    for key, action in (run.reported or {}).items():
        if action != "record" and (ended or (action == "kill" and is_due(run, key, gaps=2))):
            detector, _, subject = key.partition("/")
            record = plain_record(finding_id(run.key, key, action), detector, action, run.agent, run.now)
            record.subject = subject
            if not ended:
                note_said(run, key, urgent=False)
            yield Recurrence(id=record.id, finding=about(record, run), time=run.now, ended=ended)
