"""What the library needs of a way to the server."""

from collections.abc import Callable, Sequence
from typing import Protocol

TIMEOUT = 10.0


class Unavailable(Exception):
    """Try again later, and no sooner than `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Rejected(Exception):
    """The same bytes would be refused again."""


class Transport(Protocol):
    """Each call blocks. Any exception but `Rejected` is worth another try."""

    pace: float  # the least seconds between requests, so that a busy process sends its spans in batches

    def send_spans(self, request: bytes) -> None: ...

    def send_receipt(self, trace_id: str, receipt: bytes) -> None: ...

    def listen(
        self, services: Callable[[], Sequence[str]], ready: Callable[[], None], hear: Callable[[bytes], None]
    ) -> None:
        """Pass on missed signals, then new ones. It returns after `refresh` or `close`, and raises on a failure."""

    def refresh(self) -> None:
        """The services to listen for have changed."""

    def close(self) -> None: ...
