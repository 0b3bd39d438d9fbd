"""What the ways to the server have in common."""

import os
import threading
from collections.abc import Callable
from typing import Any, Literal, Protocol
from weakref import WeakMethod

# A mechanism with a user name and a password; or OAUTHBEARER with a function that gives a token, and SASL extensions.
Sasl = tuple[str, str, str] | tuple[str, Callable[[], Any]] | tuple[str, Callable[[], Any], dict[str, str]]
Cargo = Literal["traces", "receipts", "recordings"]

TIMEOUT = 10.0
# A connection can die unnoticed while it is idle, as when a process is frozen. One in doubt gets only this long.
PROBE_SECONDS = 1.0


class Unavailable(OSError):
    """Try again later, and no sooner than `retry_after` seconds."""

    retry_after = 0.0


class Rejected(Unavailable):
    """The same bytes would be rejected again."""


class Outlet(Protocol):
    pace: float  # the least seconds between requests, so that a busy process sends its spans in batches

    def send(self, cargo: Cargo, body: bytes, trace_id: str = "") -> None:
        """Returns once the server has it. Any exception but `Rejected` is worth another try."""

    def rest(self) -> None:
        """No requests are expected for a while."""

    def close(self) -> None: ...


def start_thread(name: str, work: Callable[[], None]) -> None:
    threading.Thread(target=work, name=f"spanwatch-{name}", daemon=True).start()


def after_fork(method: Callable[[], None]) -> None:
    """Call a bound method in each forked child, for as long as its object lives. No thread survives a fork."""
    weak = WeakMethod(method)

    def call() -> None:
        if alive := weak():
            alive()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=call)
