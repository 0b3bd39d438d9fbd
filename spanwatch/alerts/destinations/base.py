"""The interface of every destination, built in or a user's."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Protocol

from pydantic import SecretStr

from spanwatch.alerts.message import Message
from spanwatch.common.section import Section


class Undelivered(Exception):
    """Its text is logged and listed, so it must hold no secret."""

    def __init__(self, reason: str, *, status: int = 0, after: float = 0) -> None:
        super().__init__(reason)
        self.status = status  # of the HTTP answer, if there was one
        self.after = after  # seconds for which the destination wants to be left alone


class Retry(Undelivered):
    """Another try may work."""


class Refused(Undelivered):
    """Another try would fail in the same way."""


class Gone(Refused):
    """The destination wants no more messages at all."""


class Transport(Protocol):
    async def post(self, url: SecretStr | str, body: object, headers: Mapping[str, str] | None = None) -> None:
        """POST bytes as they are, or anything else as JSON.

        Raises Retry for a network error, 408, 425, 429 and 5xx, Gone for 410, and Refused for anything else but 2xx.
        """

    async def ask(self, url: SecretStr | str, body: object) -> bytes:
        """As `post`, for a service whose verdict is in its answer. Returns the start of that."""

    async def produce(self, topic: str, key: bytes, value: bytes) -> None:
        """Write a record to the server's own Kafka."""


class Destination(Section):
    """Its fields are its settings, under `[alerts.destinations.NAME]`."""

    quiet: bool = False  # people read it: it gets what cannot wait, and a daily digest of the rest
    per_second: ClassVar[float] = 100  # the rate that the service allows, after a short burst
    refresh_seconds: ClassVar[float | None] = None  # repeat a firing incident this often, for a service that forgets

    @abstractmethod
    async def send(self, message: Message, transport: Transport) -> None:
        """Deliver one message. Any exception but Refused leads to another try, with the same `message.id`."""

    def takes_digest(self) -> bool:
        """Not if a message there would page someone."""
        return True

    def is_chat(self) -> bool:
        """Whether it only shows messages, and keeps no alert open until that is resolved."""
        return False


class Chat(Destination):
    quiet: bool = True
    per_second: ClassVar[float] = 1

    def is_chat(self) -> bool:
        return True
