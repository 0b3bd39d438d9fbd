"""A made-up alert, to try destinations and routes."""

import asyncio
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from spanwatch.alerts.delivery.courier import attempt
from spanwatch.alerts.delivery.transport import connect
from spanwatch.alerts.destinations.base import Undelivered
from spanwatch.alerts.incidents.incident import Briefing
from spanwatch.alerts.incidents.incidents import Incidents
from spanwatch.alerts.incidents.wording import Wording
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store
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
    fields |= {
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
    }
    return msgspec.convert(fields, FindingRecord)


async def send_sample(
    finding: FindingRecord, names: Sequence[str], settings: AlertSettings, console_url: str
) -> dict[str, Undelivered | None]:
    """Try each of these destinations once, all at the same time, and return what went wrong with each."""
    incidents = Incidents(Store(), settings)
    incidents.add(finding, finding.time)
    [incident] = incidents.by_key.values()
    incident.briefings = dict.fromkeys(names, Briefing(**asdict(incident.total)))  # whatever the routes say
    messages = {name: Wording(console_url).message(incident, name, "test", finding.time, settings) for name in names}
    async with connect(None) as transport:
        tries = (attempt(settings.destinations[name], message, transport) for name, message in messages.items())
        return dict(zip(names, await asyncio.gather(*tries), strict=True))
