"""Where alerts go. Extend `Destination` for a service of your own."""

from spanwatch.alerts.destinations.base import Destination, Gone, Refused, Retry, Transport
from spanwatch.alerts.message import Message
from spanwatch.alerts.secret import Secret, SecretUrl

__all__ = ["Destination", "Gone", "Message", "Refused", "Retry", "Secret", "SecretUrl", "Transport"]
