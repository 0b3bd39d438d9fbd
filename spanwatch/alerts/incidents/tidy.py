"""Clips and masks a finding before it is kept or sent."""

from itertools import islice

from msgspec.structs import replace

from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.text import clean
from spanwatch.records import FindingRecord

_MOST_FACTS = 12


def tidy(found: FindingRecord, settings: AlertSettings) -> FindingRecord:
    def text(value: str, limit: int = 200) -> str:
        return clean(value, limit, settings.mask)

    def fact(value: bool | int | float | str | None) -> bool | int | float | str | None:
        return text(value) if isinstance(value, str) else value

    return replace(
        found,
        agent=text(found.agent),
        detector=clean(found.detector, 100),
        subject=text(found.subject),
        tool=text(found.tool),
        summary=text(found.summary, 600),
        advice=text(found.advice, 600),
        run_id=clean(found.run_id, 100),
        span_ids=[],
        evidence={text(name, 60): fact(value) for name, value in islice(found.evidence.items(), _MOST_FACTS)},
        dimensions={text(name, 60): text(value) for name, value in islice(found.dimensions.items(), _MOST_FACTS)},
        cost_usd=found.cost_usd if found.cost_usd is not None and 0 <= found.cost_usd < 1e12 else None,
    )
