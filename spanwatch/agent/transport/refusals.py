"""This process's copy of the refusal list, and the check that a run goes through before its first call."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from spanwatch.agent.transport.signals import Signal
from spanwatch.content.values import label
from spanwatch.protocol import refusals as wire
from spanwatch.protocol.refusals import Condition, Entry, Hold, KillOrder, Lease, Policy, Spent
from spanwatch.protocol.stamps import KILLED, REFUSAL, REFUSAL_REASON, Stamps

log = logging.getLogger("spanwatch")

Facts = Mapping[str, str]  # a run's dimensions, with its agent and its trace

# Remembered, so that the spent budgets of many tenants share one object.
_decode_entry: Callable[[bytes], Entry | None] = lru_cache(64)(msgspec.json.Decoder(Entry | None).decode)
_decode_changes = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Refusal(NamedTuple):
    """Why a run may not start."""

    cause: str
    reason: str

    def signal(self, trace_id: str, run_id: str) -> Signal:
        """The kill that the server records once it has the run's span."""
        detector = self.cause.partition("/")[0]
        return Signal(wire.signal_id(trace_id, run_id), "kill", trace_id, run_id, detector, self.reason)

    def stamps(self) -> Stamps:
        """For the run's span. They stand for a receipt too."""
        return {REFUSAL: self.cause, REFUSAL_REASON: self.reason, KILLED: True}


class HeldLease(NamedTuple):
    heard: float  # by our time of day, which unlike the monotonic clock counts the time that we were frozen
    ttl: float
    server_time: float  # at that moment


class RefusalList:
    """One thread changes it, and any may ask it. When in doubt it refuses nothing: the server can still kill."""

    def __init__(self) -> None:
        self.lease: HeldLease | None = None
        self._spent: dict[str, Spent] = {}
        self._orders: dict[str, KillOrder] = {}
        self._holds: dict[str, Hold] = {}
        self._policy = Policy(())
        self._unreadable: set[str] = set()  # any of these might exempt a run

    def update(self, changes: bytes) -> None:
        """Take in a JSON object of ids and their entries. Raises ValueError."""
        for id, entry in _decode_changes(changes).items():
            self.put(id, bytes(entry))

    def put(self, id: str, data: bytes, age: float = 0.0) -> None:
        """Add or replace an entry. No data, or JSON's null, removes it. It has lain in a topic for `age` seconds."""
        try:
            entry = _decode_entry(data) if data else None
        except ValueError as error:
            log.debug("refusing no run while the list has an entry that cannot be read: %s", error)
            self._unreadable.add(id)
            return
        match entry:
            case Spent():
                self._spent[id] = entry
            case KillOrder():
                self._orders[id] = entry
            case Hold():
                self._holds[id] = entry
            case Policy():
                self._policy = entry
            case Lease():
                ttl = wire.LEASE_SECONDS - age if entry.ttl is None else entry.ttl
                self.lease = HeldLease(time.time(), ttl, entry.expires - ttl)
            case None if id == wire.POLICY_ID:
                self._policy = Policy(())
            case None if id == wire.LEASE_ID:
                self.lease = None
            case None:
                for entries in (self._spent, self._orders, self._holds):
                    entries.pop(id, None)
        self._unreadable.discard(id)

    def refusal(self, agent: str, dimensions: Mapping[str, str], trace_id: str = "") -> Refusal | None:
        lease = self.lease
        if self._unreadable or not (lease and (self._spent or self._orders)):
            return None
        if not 0 <= (elapsed := time.time() - lease.heard) < lease.ttl:
            return None
        now = lease.server_time + elapsed  # by which entries expire
        facts = _facts(agent, dimensions)
        digests = _digests(facts)
        facts[wire.TRACE] = trace_id
        return self._by_order(facts, digests, now) or self._by_budget(facts, digests, now)

    def _by_order(self, facts: Facts, digests: list[str], now: float) -> Refusal | None:
        for id, order in self._orders.copy().items():
            if (
                order.match
                and order.match[0].digest in digests
                and now < order.expires
                and _matches(order.match, facts)
            ):
                spares = (hold for hold in self._holds_on(facts) if hold.verb == "spare")
                if not any(spare.time > order.time for spare in spares):
                    return Refusal(f"{wire.OPERATOR}/{id}", order.reason)
        return None

    def _by_budget(self, facts: Facts, digests: list[str], now: float) -> Refusal | None:
        for digest in digests:
            if (spent := self._spent.get(digest)) and (spent.expires is None or now < spent.expires):
                if self._holds_on(facts) or not self._policy_kills(facts):
                    return None
                return Refusal(f"{wire.BUDGET}/{spent.budget}", spent.reason)
        return None

    def _holds_on(self, facts: Facts) -> list[Hold]:
        return [hold for hold in self._holds.copy().values() if _may_match(hold.match, facts)]

    def _policy_kills(self, facts: Facts) -> bool:
        for rule in self._policy.rules:
            if _matches(rule.match, facts):
                return rule.kills
            if not rule.kills and _may_match(rule.match, facts):
                return False
        return False


def ask(get: Callable[[str], bytes], agent: str, dimensions: Mapping[str, str], trace_id: str = "") -> Refusal | None:
    """The check for a process too short-lived to keep the list. `get` fetches a path from the server."""
    part = RefusalList()
    part.update(get("/v1/refusals?" + urlencode({"digest": _digests(_facts(agent, dimensions))}, doseq=True)))
    return part.refusal(agent, dimensions, trace_id)


def _facts(agent: str, dimensions: Mapping[str, str]) -> dict[str, str]:
    """Values as the server will read them."""
    given = {name: text for name, value in dimensions.items() if (text := label(value))}
    return given | {wire.AGENT: label(agent), wire.EVERY_RUN: ""}


def _digests(facts: Facts) -> list[str]:
    return [wire.digest(name, value) for name, value in facts.items()]


def _matches(conditions: Iterable[Condition], facts: Facts) -> bool:
    return all(each.dimension in facts and each.holds(facts[each.dimension]) for each in conditions)


def _may_match(conditions: Iterable[Condition], facts: Facts) -> bool:
    """A dimension that the run starts without may still come on its spans, as a framework's session id does."""
    return all(each.dimension not in facts or each.holds(facts[each.dimension]) for each in conditions)
