"""What becomes of a kill. The engine, alerts and history each hear a part of it, and all go by `transition`."""

from typing import Literal, NamedTuple

from msgspec import Struct

from spanwatch.control.erasures import digest_of
from spanwatch.control.records import Fate, Withheld

SIGNAL_SECONDS = 3600.0  # how long a signal is on offer

Status = Literal["withheld", "sent", "withdrawn", "expired", "stopped", "unheard", "ignored"]
Reason = Literal[Withheld, Fate, "signalled", "lapsed"]

# Each reason overrules those above it.
_STATUS: dict[Reason, Status] = {
    "": "withheld",  # nothing is known yet
    "shadow": "withheld",
    "stale": "withheld",
    "fuse": "withheld",
    "paused": "withheld",
    "spared": "withheld",
    "signalled": "sent",
    "lapsed": "expired",  # its hour has passed
    "unheard": "unheard",  # no agent confirmed it in time
    "finished": "expired",  # the run ended by itself
    "ignored": "ignored",  # the run went on making calls
    "withdrawn": "withdrawn",  # an operator spared the run after the signal
    "stopped": "stopped",  # the agent confirmed it
}
_RANK = {reason: rank for rank, reason in enumerate(_STATUS)}


class KillState(NamedTuple):
    status: Status
    reason: Reason


def transition(reason: Reason, *events: Reason) -> KillState:
    """Where a kill stands after these events, if it stood where it did for `reason`.

    News of a kill comes late, twice and in any order, so it only ever moves forward, and the order does not matter.
    """
    reason = max(reason, *events, key=_RANK.__getitem__) if events else reason
    return KillState(_STATUS[reason], reason)


def came_to_nothing(reason: str) -> bool:
    """Its signal went out, but it did not end the run, and no longer can."""
    return reason in ("withdrawn", "finished", "lapsed")


def session_digest(session: str) -> str:
    """Agents hear each other's signals, so a signal does not name its session."""
    return session and digest_of("session", session)[:16]


class Kill(Struct, array_like=True, gc=False):
    """A kill whose signal has gone out, as its run remembers it."""

    signal_id: str
    sent: float  # our clock
    run_end: float  # the agent's: calls that began by then were on their way already
    later_calls: int = 0
    decided: float = 0.0  # the signal's `time`
    reason: Reason = "signalled"
    lapsed: bool = False  # the run has outlasted the signal
    turn: float = 0.0  # the signal's

    @property
    def rank(self) -> float:
        return self.turn or self.decided

    @property
    def holds(self) -> bool:
        """It has ended its run, or still may."""
        return not (self.lapsed or came_to_nothing(self.reason))
