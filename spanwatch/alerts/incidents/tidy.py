"""Clips and masks a finding before it is kept or sent."""

from itertools import islice

from msgspec.structs import replace

from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.text import clean
from spanwatch.control.erasures import whose_finding
from spanwatch.control.records import FindingRecord

_MOST_DETAILS = 12
_MOST_POINTS = 200  # of a chart, the latest


def tidy(finding: FindingRecord, settings: AlertSettings) -> FindingRecord:
    def text(value: str, limit: int = 200) -> str:
        return clean(value, limit, settings.mask)

    def detail(value: bool | int | float | str | None) -> bool | int | float | str | None:
        return text(value) if isinstance(value, str) else value

    chart = finding.chart
    return replace(
        finding,
        agent=text(finding.agent),
        detector=clean(finding.detector, 100),
        subject=text(finding.subject),
        tool=text(finding.tool),
        title=text(finding.title),
        summary=text(finding.summary, 600),
        advice=text(finding.advice, 600),
        run_id=clean(finding.run_id, 100),
        span_ids=[],
        chart=chart and replace(chart, label=text(chart.label), points=chart.points[-_MOST_POINTS:]),
        whose=whose_finding(finding),  # while its values are still whole
        evidence={text(name, 60): detail(value) for name, value in islice(finding.evidence.items(), _MOST_DETAILS)},
        dimensions={text(name, 60): text(value) for name, value in islice(finding.dimensions.items(), _MOST_DETAILS)},
        cost_usd=finding.cost_usd if finding.cost_usd is not None and 0 <= finding.cost_usd < 1e12 else None,
    )
