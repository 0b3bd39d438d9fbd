"""Keeps the refusal list up to date, and passes its changes on.

The list is never saved: each server works it out from the orders, the settings and what accounts have published.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from math import inf
from typing import TypeVar

import msgspec

from spanwatch.control.orders import Orders
from spanwatch.control.records import Command
from spanwatch.control.refusals import order_entry, policy_entry, spent_entry, spent_id
from spanwatch.detectors.builtin.budget.balances import SharedBudget, shared_budgets
from spanwatch.detectors.plugin import Plugin
from spanwatch.engine.context import Context, FleetKey
from spanwatch.protocol.refusals import BUDGET, LEASE_ID, LEASE_SECONDS, POLICY_ID, Entry, Lease
from spanwatch.settings import Settings
from spanwatch.streams.tasks import at_most

T = TypeVar("T")
Owner = tuple[str, str]  # a budget's `per`, and the name that an account is for

TICK_SECONDS = 0.25  # while the server is not healthy
RENEW_SECONDS = 10.0
AT_ONCE = 250  # ids in one message, and accounts in one turn of the event loop
BACKLOG = 500_000  # a follower that falls this many ids behind is dropped, and starts over

# Remembered, so that the entries of many spent tenants share their bytes.
_encode: Callable[[Entry], bytes] = lru_cache(64)(msgspec.json.Encoder().encode)


def budget_plugin(context: Context) -> Plugin | None:
    return next((plugin for plugin in context.run_plugins if plugin.name == BUDGET), None)


def _pieces(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[at : at + AT_ONCE] for at in range(0, len(items), AT_ONCE))


class Follower:
    """The ids whose entries one reader has yet to be sent."""

    def __init__(self, ids: list[str]) -> None:
        self._sending = ids
        self._changed: dict[str, None] = {}
        self._news = asyncio.Event()
        self._dropped = False

    def add(self, id: str) -> None:
        self._dropped = self._dropped or len(self._changed) >= BACKLOG
        if not self._dropped:
            self._changed[id] = None
        self._news.set()

    async def batches(self) -> AsyncIterator[Sequence[str]]:
        while not self._dropped:
            for ids in _pieces(self._sending):
                yield ids
                await asyncio.sleep(0)  # a long list must not hold up a kill
            self._sending = []
            await self._news.wait()
            self._news.clear()
            self._sending, self._changed = list(self._changed), {}


class Refusals:
    def __init__(self, context: Context, orders: Orders) -> None:
        self.entries: dict[str, bytes] = {}
        self.whole = asyncio.Event()  # it has been worked out since the server started
        self._context = context
        self._orders = orders
        self._followers: set[Follower] = set()
        self._wake = asyncio.Event()
        self._settings: Settings | None = None  # those that the list follows
        self._budgets: list[SharedBudget] = []
        self._next_period = inf
        self._charged: set[FleetKey] = set()
        self._spent: set[Owner] = set()
        self._listed: dict[str, Command] = {}
        self._orders_due = 0.0
        self._renewed = 0.0
        context.on_publish = self._note_charge
        orders.on_change = self.wake

    def wake(self) -> None:
        """The orders or the settings have changed."""
        self._orders_due = 0.0
        self._wake.set()

    def _note_charge(self, key: FleetKey) -> None:
        if self._budgets:
            self._charged.add(key)
            self._wake.set()

    async def run(self, healthy: Callable[[], bool]) -> None:
        while True:
            self._wake.clear()
            seconds = TICK_SECONDS
            if healthy():  # else the lease runs out, and agents refuse nothing
                await self.refresh()
                seconds = min(self._orders_due, self._next_period, self._renewed + RENEW_SECONDS) - self._orders.clock()
            await at_most(seconds, self._wake.wait())

    async def refresh(self) -> None:
        now = self._orders.clock()
        if now >= self._orders_due:
            self._review_orders(now)
        if self._settings is not self._context.settings or now >= self._next_period:
            await self._rebuild(now)
        charged, self._charged = list(self._charged), set()
        await self._review_accounts(charged)
        if not 0 <= now - self._renewed < RENEW_SECONDS:
            self._renewed = now
            self._put(LEASE_ID, Lease(now + LEASE_SECONDS))
        self.whole.set()

    def _review_orders(self, now: float) -> None:
        in_force = {order.id: order for order in self._orders.commands() if order.until > now}
        for id in in_force:
            if in_force[id] != self._listed.get(id):  # an erasure changes an order
                self._put(id, order_entry(in_force[id]))
        for id in self._listed.keys() - in_force.keys():
            self._put(id, None)
        self._listed = in_force
        self._orders_due = min((order.until for order in in_force.values()), default=inf)

    async def _rebuild(self, now: float) -> None:
        """With no policy no budget refuses, so agents do not act on a list that is half old and half new."""
        self._put(POLICY_ID, None)
        settings = self._settings = self._context.settings
        plugin = None if settings.shadow else budget_plugin(self._context)
        policy = policy_entry(settings.policy, plugin) if plugin else None
        can_kill = policy and any(rule.kills for rule in policy.rules)
        self._budgets = list(shared_budgets(plugin.cls, now)) if plugin and can_kill else []
        self._next_period = min((budget.resets or inf for budget in self._budgets), default=inf)
        for owners in _pieces(list(self._spent)):
            self._review(owners)
            await asyncio.sleep(0)
        if self._budgets:
            await self._review_accounts(list(self._context.published))
            self._put(POLICY_ID, policy)

    async def _review_accounts(self, keys: list[FleetKey]) -> None:
        for piece in _pieces(keys):
            names = ((budget.per, budget.name_in(key)) for budget in self._budgets for key in piece)
            self._review({(per, name) for per, name in names if name is not None})
            await asyncio.sleep(0)

    def _review(self, owners: Iterable[Owner]) -> None:
        published = self._context.published
        for owner in owners:
            per, name = owner
            spent = [budget for budget in self._budgets if budget.per == per and budget.is_spent(published, name)]
            if spent:
                self._spent.add(owner)
                self._put(spent_id(per, name), spent_entry(max(spent, key=lambda budget: budget.resets or inf)))
            elif owner in self._spent:
                self._spent.remove(owner)
                self._put(spent_id(per, name), None)

    def _put(self, id: str, entry: Entry | None) -> None:
        data = entry and _encode(entry)
        if data == self.entries.get(id):
            return
        if data:
            self.entries[id] = data
        else:
            del self.entries[id]
        for follower in self._followers:
            follower.add(id)

    @contextmanager
    def follow(self, also: Collection[str] = ()) -> Iterator[Follower]:
        """The ids of the whole list, and then of each change. The lease comes last, as the sign that it is whole."""
        ids = [id for id in (*self.entries, *also) if id != LEASE_ID]
        follower = Follower([*ids, LEASE_ID])
        self._followers.add(follower)
        try:
            yield follower
        finally:
            self._followers.remove(follower)

    def concerning(self, digests: Iterable[str]) -> list[str]:
        return [id for id in (*self._listed, *digests, POLICY_ID, LEASE_ID) if id in self.entries]

    def encode(self, ids: Iterable[str]) -> bytes:
        """A JSON object of these ids and their entries, with null for those that are gone."""
        entries: dict[str, object] = {id: msgspec.Raw(self.entries.get(id, b"null")) for id in ids}
        if LEASE_ID in entries and LEASE_ID in self.entries:
            expires = self._renewed + LEASE_SECONDS
            entries[LEASE_ID] = Lease(expires, ttl=expires - self._orders.clock())
        return msgspec.json.encode(entries)
