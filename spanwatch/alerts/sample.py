"""A made-up alert, to try destinations and routes."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from spanwatch.alerts.delivery.courier import attempt
from spanwatch.alerts.delivery.transport import Produce, connect
from spanwatch.alerts.destinations.base import Undelivered
from spanwatch.alerts.incidents.incident import Briefing, IncidentState
from spanwatch.alerts.incidents.incidents import outcome_of
from spanwatch.alerts.incidents.tidy import tidy
from spanwatch.alerts.incidents.wording import Wording
from spanwatch.alerts.settings import AlertSettings
from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.policy import SEVERITY
from spanwatch.control.records import FindingRecord

_DEFAULTS = {"agent": "sample-agent", "detector": "loop", "scope": "run", "action": "kill"}


def sample(labels: Mapping[str, str]) -> FindingRecord:
    """A finding with these labels."""
    for label, value in labels.items():
        if "*" in value or "?" in value:
            raise UserError(f"a finding's {label} is one value, with no * or ?")
    fields: dict[str, Any] = _DEFAULTS | {label: value for label, value in labels.items() if "." not in label}
    fields.setdefault("severity", SEVERITY[fields["action"]])
    return msgspec.convert(
        fields
        | {
            "id": secrets.token_hex(12),
            "trace_id": secrets.token_hex(16),
            "span_id": secrets.token_hex(8),
            "time": clock.now(),
            "summary": "search_orders was called 6 times with the same arguments and the same result.",
            "advice": "Nothing: this is only a sample.",
            "evidence": {"repeats": 6},
            "dimensions": {label.partition(".")[2]: value for label, value in labels.items() if "." in label},
            "cost_usd": 0.42,
            "tokens": 18_000,
        },
        FindingRecord,
    )


async def send_sample(
    finding: FindingRecord,
    names: Sequence[str],
    settings: AlertSettings,
    console_url: str,
    produce: Produce | None = None,
) -> dict[str, Undelivered | None]:
    """Try each of these destinations once, all at the same time, and return what went wrong with each."""
    shown = tidy(finding, settings)
    briefing = Briefing(latest=shown, outcomes={outcome_of(finding): 1})
    briefing.show(shown)
    briefing.cost_usd, briefing.tokens = finding.cost_usd, finding.tokens
    incident = IncidentState(
        id=finding.id,
        agent=shown.agent,
        detector=shown.detector,
        subject=shown.subject,
        opened=finding.time,
        active=finding.time,
        total=briefing,
        briefings=dict.fromkeys(names, briefing),
    )
    wording, destinations = Wording(console_url, settings.trace_url), settings.all_destinations()
    async with connect(produce) as transport:
        tries = (
            attempt(destinations[name], wording.message(incident, name, "test", finding.time), transport)
            for name in names
        )
        return dict(zip(names, await asyncio.gather(*tries), strict=True))
