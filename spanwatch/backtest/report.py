"""Sums a replay's findings against how its runs ended."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import inf

from msgspec import Struct, field

from spanwatch.control.records import FindingRecord
from spanwatch.detectors.run import Summary
from spanwatch.streams.rehearsal import Post

Success = Callable[[Summary], bool | None]  # None when nobody knows

DAY = 86400.0
EXAMPLES = 20


class Effect(Struct):
    """What one detector would have done, or all of them together."""

    killed: int = 0
    successful_killed: int = 0
    unknown_killed: int = 0
    saved_tokens: int = 0  # spent after the kill, in runs that are not known to have succeeded
    saved_usd: float | None = None  # None when no such run could be priced
    alerts: int = 0  # one for each run that it would have raised, and for each episode of a fleet
    successful_alerted: int = 0
    alerts_a_day: float | None = None
    successful_killed_traces: list[str] = []  # the first few


class Report(Struct):
    settings: str
    runs: int = 0
    successful: int = 0
    failed: int = 0
    unknown: int = 0
    days: float = 0.0
    tokens: int = 0
    cost_usd: float | None = None
    unpriced_calls: int = 0
    total: Effect = field(default_factory=Effect)
    detectors: dict[str, Effect] = {}
    messages: list[Post] = []  # what Slack would have received


def sum_up(name: str, results: Iterable[FindingRecord | Summary], success: Success) -> Report:
    """A run's summary comes after its findings, so only those of runs in flight are kept."""
    report = Report(name)
    detectors: defaultdict[str, Effect] = defaultdict(Effect)
    alerts: defaultdict[tuple[str, str], list[FindingRecord]] = defaultdict(list)
    first, last = inf, -inf
    for result in results:
        if isinstance(result, Summary):
            first, last = min(first, result.last_arrival - (result.end - result.start)), max(last, result.last_arrival)
            good = success(result)
            _count_run(report, result, good)
            if findings := alerts.pop((result.trace_id, result.run_id), None):
                _count_findings(report.total, findings, result, good)
                for detector in {finding.detector for finding in findings}:
                    own = [finding for finding in findings if finding.detector == detector]
                    _count_findings(detectors[detector], own, result, good)
        elif result.action == "record" or result.resolved:
            continue
        elif result.scope == "run":
            alerts[result.trace_id or "", result.run_id].append(result)
        else:
            detectors[result.detector].alerts += 1
    report.detectors = dict(sorted(detectors.items()))
    report.total.alerts = sum(effect.alerts for effect in detectors.values())
    report.days = max(last - first, 0.0) / DAY
    if report.days >= 1 / 24:  # a rate from a few minutes would mislead
        for effect in (report.total, *detectors.values()):
            effect.alerts_a_day = effect.alerts / report.days
    return report


def _count_run(report: Report, run: Summary, good: bool | None) -> None:
    report.runs += 1
    report.successful += good is True
    report.failed += good is False
    report.unknown += good is None
    report.tokens += run.totals.tokens
    report.unpriced_calls += run.totals.unpriced_calls
    if run.totals.cost_usd is not None:
        report.cost_usd = (report.cost_usd or 0.0) + run.totals.cost_usd


def _count_findings(effect: Effect, findings: list[FindingRecord], run: Summary, good: bool | None) -> None:
    effect.alerts += 1
    effect.successful_alerted += good is True
    kill = next((finding for finding in findings if finding.action == "kill"), None)
    if kill is None:
        return
    effect.killed += 1
    if good:
        effect.successful_killed += 1
        if len(effect.successful_killed_traces) < EXAMPLES:
            effect.successful_killed_traces.append(run.trace_id)
        return
    effect.unknown_killed += good is None
    effect.saved_tokens += max(run.totals.tokens - kill.tokens, 0)
    if run.totals.cost_usd is not None:
        effect.saved_usd = (effect.saved_usd or 0.0) + max(run.totals.cost_usd - (kill.cost_usd or 0.0), 0.0)
