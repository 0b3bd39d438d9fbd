"""Prometheus Alertmanager's API v2."""

from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar
from urllib.parse import urlsplit

from spanwatch.alerts.destinations.base import Destination, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Headers, SecretUrl, reveal
from spanwatch.alerts.text import no_tags, plain_text
from spanwatch.common import clock

_PATH = "/api/v2/alerts"
_LIFETIME = timedelta(minutes=10)  # so that an alert outlasts a restart of ours, but not our end
_BACKDATED = timedelta(minutes=1)  # an end that is in the future by its clock ends nothing


class Alertmanager(Destination):
    url: SecretUrl  # of one member of a cluster
    headers: Headers = {}  # sent with each request
    labels: dict[str, str] = {}  # added to every alert
    refresh_seconds: ClassVar[float | None] = 60

    def takes_digest(self) -> bool:
        return False

    async def send(self, message: Message, transport: Transport) -> None:
        now = datetime.fromtimestamp(clock.now(), UTC)
        ended = now - _BACKDATED
        alerts = [self._alert(message, message.severity, now + _LIFETIME if message.status == "firing" else ended)]
        if message.previous_severity:
            # Labels are an alert's identity, so a new severity is a new alert, and the old one has to end.
            alerts.append(self._alert(message, message.previous_severity, ended))
        url = urlsplit(self.url.get_secret_value())
        path = url.path.rstrip("/").removesuffix(_PATH) + _PATH
        await transport.post(url._replace(path=path).geturl(), alerts, reveal(self.headers))

    def _alert(self, message: Message, severity: str, ends: datetime) -> dict[str, Any]:
        labels = {
            "alertname": message.detector,
            "source": "spanwatch",
            "agent": no_tags(message.agent),
            "detector": message.detector,
            "subject": no_tags(message.subject),
            "severity": severity,
            "incident": message.incident_id,
        }
        annotations = {
            "title": message.title,
            "summary": message.summary,
            "description": message.text(),
            "action": message.action,
            "count": str(message.count),
        }
        alert = {
            "labels": {name: value for name, value in labels.items() if value} | self.labels,
            "annotations": {name: plain_text(text) for name, text in annotations.items()} | message.links,
            "startsAt": min(message.opened_at, ends),
            "endsAt": ends,
        }
        return alert | ({"generatorURL": message.links["incident"]} if "incident" in message.links else {})
