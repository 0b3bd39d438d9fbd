"""What the library needs of a way to the server."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from spanwatch.agent.run.open_runs import OpenRuns
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.protocol import flag
from spanwatch.protocol import refusals as refusals_wire

# A mechanism with a user name and a password; or OAUTHBEARER with a function that gives a token, and SASL extensions.
Sasl = tuple[str, str, str] | tuple[str, Callable[[], Any]] | tuple[str, Callable[[], Any], dict[str, str]]

TIMEOUT = 10.0
# A connection can die unnoticed while it is idle, as when a process is frozen. One in doubt gets only this long.
PROBE_SECONDS = 1.0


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

    services: Callable[[], Sequence[str]]  # whose signals are wanted, where the server cannot be told of runs
    runs: OpenRuns
    ready: Callable[[], None]
    hear: Callable[[bytes], None]
    adopt: Callable[[RefusalList], None]  # once the list is whole; the transport goes on changing it
    flags: FlagListener | None = None  # if this process records

    def extras(self) -> dict[str, str]:
        """The query that asks the server for more than signals."""
        return {"refusals": refusals_wire.VERSION} | ({"flags": flag.VERSION} if self.flags else {})

    def update(self, refusals: RefusalList, changes: bytes) -> None:
        refusals.update(changes)
        if refusals.lease:  # the lease comes last
            self.adopt(refusals)


class ServerTransport(Protocol):
    """Each call blocks. Any exception but `Rejected` is worth another try."""

    pace: float  # the least seconds between requests, so that a busy process sends its spans in batches

    def send_spans(self, request: bytes) -> None: ...

    def send_receipt(self, trace_id: str, receipt: bytes) -> None: ...

    def send_recording(self, trace_id: str, part: bytes) -> None: ...

    def listen(self, listener: Listener) -> None:
        """Pass on missed signals, then new ones. It returns after `refresh` or `close`, and raises on a failure."""

    def rest(self) -> None:
        """No requests are expected for a while."""

    def refresh(self) -> None:
        """The services to listen for have changed, or the runs have become shared."""

    def close(self) -> None: ...
