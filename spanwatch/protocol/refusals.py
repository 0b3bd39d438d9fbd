"""The refusal list, by which a server tells agents which runs it would kill at their first call.

The list maps ids to the entries below. It names no tenant, user or session: they appear only as digests.
"""

import hashlib
from typing import Literal

from msgspec import Struct

VERSION = "1"
HEADER = "Spanwatch-Refusals"  # on an event stream that carries the list
EVENT = b"refusals"

# What a run has besides its dimensions. A dimension's name is a Python keyword argument, so it has no colon.
AGENT = ":agent"
TRACE = ":trace"
EVERY_RUN = ":all"  # its value is always ""

POLICY_ID = "policy"
LEASE_ID = "lease"
LEASE_SECONDS = 60.0

# The two sources of a refusal. A cause is "budget/" and a budget's name, or "operator/" and an order's id.
BUDGET = "budget"
OPERATOR = "operator"


def digest(dimension: str, value: str) -> str:
    return hashlib.sha256(f"{dimension}\0{value}".encode(errors="surrogatepass")).hexdigest()[:32]


def signal_id(trace_id: str, run_id: str) -> str:
    """The id of a refused run's kill, which the agent and the server each work out."""
    return digest(trace_id, run_id)


class Condition(Struct, frozen=True, omit_defaults=True):
    """A dimension has one value; or, with `ends`, any value with so many given characters at its start and end."""

    dimension: str
    digest: str
    ends: tuple[int, int] | None = None

    @classmethod
    def equal(cls, dimension: str, value: str) -> "Condition":
        return cls(dimension, digest(dimension, value))

    @classmethod
    def between(cls, dimension: str, start: str, end: str) -> "Condition":
        return cls(dimension, digest(dimension, f"{start}*{end}"), (len(start), len(end)))

    def holds(self, value: str) -> bool:
        if self.ends:
            start, end = self.ends
            if len(value) < start + end:
                return False
            value = f"{value[:start]}*{value[len(value) - end :]}"
        return digest(self.dimension, value) == self.digest


class Spent(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="spent"):
    """A budget with nothing left. Its id is the digest of whose it is."""

    budget: str
    reason: str
    expires: float | None = None  # a session's budget has no period


class KillOrder(Struct, frozen=True, tag_field="type", tag="kill"):
    """An operator's order to kill the runs that begin before it expires."""

    match: tuple[Condition, ...]
    time: float
    reason: str
    expires: float


class Hold(Struct, frozen=True, tag_field="type", tag="hold"):
    """Keeps budgets from refusing the runs that match. A spare also outranks the kill orders that came before it."""

    match: tuple[Condition, ...]
    time: float
    verb: Literal["spare", "pause"]


class PolicyRule(Struct, frozen=True):
    match: tuple[Condition, ...]
    kills: bool


class Policy(Struct, frozen=True, tag_field="type", tag="policy"):
    """Whether a spent budget kills a run. The first rule that matches decides, and with none it does not."""

    rules: tuple[PolicyRule, ...]


class Lease(Struct, frozen=True, omit_defaults=True, tag_field="type", tag="lease"):
    """The list may be used until then. The server renews it, so a server that is gone refuses nobody for long."""

    expires: float
    ttl: float | None = None  # the seconds until then, as it is handed to an agent. A topic cannot say


Entry = Spent | KillOrder | Hold | Policy | Lease
