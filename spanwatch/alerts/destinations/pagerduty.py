"""PagerDuty's Events API v2: one alert an incident."""

from typing import Any, ClassVar

from pydantic import SecretStr

from spanwatch.alerts.destinations.base import Destination, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Secret, SecretUrl
from spanwatch.alerts.text import clip, inert

_SUMMARY = 1024


class PagerDuty(Destination):
    routing_key: Secret  # of an Events API v2 integration
    url: SecretUrl = SecretStr("https://events.pagerduty.com/v2/enqueue")  # another one serves the EU region
    quiet: bool = True
    per_second: ClassVar[float] = 1.9  # with a burst, within its 120 a minute

    def takes_digest(self) -> bool:
        return False

    async def send(self, message: Message, transport: Transport) -> None:
        event: dict[str, Any] = {
            "routing_key": self.routing_key.get_secret_value(),
            "dedup_key": message.incident_id,
            "event_action": "trigger" if message.status == "firing" else "resolve",
        }
        if message.status == "firing":
            event["client"] = "spanwatch"
            event["links"] = [{"href": url, "text": label} for label, url in message.labelled_links()]
            event["payload"] = {
                "summary": clip(inert(f"{message.title}: {message.summary}"), _SUMMARY),
                "source": message.agent or "spanwatch",
                "severity": message.severity,
                "timestamp": message.timestamp,
                "component": message.subject or message.agent or "spanwatch",
                "class": message.detector,
                "custom_details": {"details": message.text(), "count": message.count, "trace_ids": message.trace_ids},
            }
        await transport.post(self.url, event)
