"""Tells alerts, now and then, that a run's finding still holds, so that its incident is not called resolved."""

from collections.abc import Iterator

from spanwatch.control.policy import SEVERITY
from spanwatch.control.records import FindingRecord, Recurrence
from spanwatch.detectors.finding import Action, Finding
from spanwatch.engine.reports import about, finding_id
from spanwatch.engine.run import RunState

TIMES_IN_A_QUIET = 20  # in `alerts.resolve_seconds`: by default twice a minute
_URGENT = "/"  # before a key in `said_at`, where no detector's name can be empty


def note_said(run: RunState, key: str, urgent: bool) -> None:
    """Alerts are about to hear of the finding with this key."""
    run.said_at = (run.said_at or {}) | {key: run.now}
    if urgent:
        run.said_at[_URGENT + key] = run.now


def is_newly_urgent(run: RunState, key: str, finding: Finding) -> bool:
    return finding.urgent and _URGENT + key not in (run.said_at or ())


def is_due(run: RunState, key: str, gaps: int = 1) -> bool:
    gap = run.context.settings.alerts.resolve_seconds / TIMES_IN_A_QUIET
    said = (run.said_at or {}).get(key)
    return said is None or not 0 <= run.now - said < gaps * gap


def recurrence(run: RunState, key: str, finding: FindingRecord) -> Recurrence:
    note_said(run, key, finding.urgent)
    return Recurrence(id=finding.id, finding=finding, time=finding.time)


def of_unheeded_kills(run: RunState) -> Iterator[Recurrence]:
    """A killed run goes on. Its detector says so better, and goes first, but it need not repeat a kill."""
    for key, action in (run.reported or {}).items():
        if action == "kill" and is_due(run, key, gaps=2):
            yield recurrence(run, key, _without_words(run, key, action))


def of_closed_run(run: RunState) -> Iterator[Recurrence]:
    """So that its incidents have all that it cost."""
    for key, action in (run.reported or {}).items():
        if action != "record":
            finding = _without_words(run, key, action)
            yield Recurrence(id=finding.id, finding=finding, time=finding.time, ended=True)


def _without_words(run: RunState, key: str, action: Action) -> FindingRecord:
    """Alerts keep the words that they have."""
    detector, _, subject = key.partition("/")
    finding = FindingRecord(
        id=finding_id(run.key, key, action),
        detector=detector,
        subject=subject,
        scope="run",
        action=action,
        severity=SEVERITY[action],
        agent=run.agent,
        trace_id=run.trace_id,
        span_id=None,
        summary="",
        time=run.now,
    )
    return about(finding, run)
