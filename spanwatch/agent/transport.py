"""What the library needs of a way to the server."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from spanwatch.agent.refusals import RefusalList

TIMEOUT = 10.0


class Unavailable(Exception):
    """Try again later, and no sooner than `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Rejected(Exception):
    """The same bytes would be refused again."""


class FlagListener(Protocol):
    def connected(self, settle_seconds: float | None) -> None:
        """For how long after a run's end its flag may still come. None if no flags will."""

    def hear(self, message: bytes) -> None: ...


class Listener(NamedTuple):
    """Whom a transport tells what it hears."""

    services: Callable[[], Sequence[str]]  # whose signals are wanted
    ready: Callable[[], None]
    hear: Callable[[bytes], None]
    adopt: Callable[[RefusalList], None]  # once the list is whole; the transport goes on changing it
    flags: FlagListener | None = None  # if this process records


class ServerTransport(Protocol):
    """Each call blocks. Any exception but `Rejected` is worth another try."""

    pace: float  # the least seconds between requests, so that a busy process sends its spans in batches

    def send_spans(self, request: bytes) -> None: ...

    def send_receipt(self, trace_id: str, receipt: bytes) -> None: ...

    def send_recording(self, trace_id: str, part: bytes) -> None: ...

    def listen(self, listener: Listener) -> None:
        """Pass on missed signals, then new ones. It returns after `refresh` or `close`, and raises on a failure."""

    def refresh(self) -> None:
        """The services to listen for have changed."""

    def close(self) -> None: ...
