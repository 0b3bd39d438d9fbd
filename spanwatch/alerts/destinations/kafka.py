"""The webhook's body on a topic of the server's own Kafka, keyed by incident so that each stays in order."""

import msgspec
from pydantic import Field

from spanwatch.alerts.destinations.base import Destination, Transport
from spanwatch.alerts.message import Message


class Kafka(Destination):
    topic: str = Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")  # on the server's cluster; create it first

    async def send(self, message: Message, transport: Transport) -> None:
        await transport.produce(self.topic, message.incident_id.encode(), msgspec.json.encode(message))
