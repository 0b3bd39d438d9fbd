"""Who is waiting for which signals and flags."""

import asyncio
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import msgspec

from spanwatch.common.maps import Index
from spanwatch.control.records import Signal
from spanwatch.protocol.flag import Flag

BACKLOG = 50_000  # a listener that falls this far behind is dropped, and catches up when it reconnects

# "trace" is all that concerns a trace. "held" is what is addressed to one id: a run's, or a trace's as a whole.
Interest = tuple[Literal["all", "service", "trace", "held"], str]
EVERYTHING: Interest = ("all", "")


class Bulletin(NamedTuple):
    """A signal or a flag, encoded once for all who hear it."""

    is_flag: bool
    json: bytes


def as_bulletin(item: Signal | Flag) -> Bulletin:
    return Bulletin(isinstance(item, Flag), msgspec.json.encode(item))


def address(item: Signal | Flag) -> str:
    """The id that a process must hold to be told of this."""
    return item.run_id or item.trace_id


def interests(services: Collection[str], traces: Collection[str]) -> set[Interest]:
    """With no filter, everything. What names no agent may be for any service."""
    wanted: set[Interest] = {("trace", trace_id) for trace_id in traces}
    if services:
        wanted.update(("service", name) for name in (*services, ""))
    return wanted or {EVERYTHING}


def is_wanted(item: Signal | Flag, services: Collection[str], traces: Collection[str]) -> bool:
    """As `interests` has it, where a service is named or there is no filter."""
    return not services or not item.agent or item.agent in services or item.trace_id in traces


class Subscriber:
    """What one client has yet to be sent."""

    def __init__(self) -> None:
        self.closed = False
        self._news: list[Bulletin] = []
        self._awake = asyncio.Event()

    def tell(self, news: Bulletin) -> None:
        if len(self._news) >= BACKLOG:
            self.close()
        else:
            self._news.append(news)
            self._awake.set()

    def catch_up(self, missed: Iterable[Signal | Flag]) -> None:
        """Tell it what is in force already, however much that is."""
        self._news += map(as_bulletin, missed)
        if self._news:
            self._awake.set()

    def wake(self) -> None:
        self._awake.set()

    def close(self) -> None:
        self.closed = True
        self._awake.set()

    async def wait(self) -> list[Bulletin]:
        """All that has gathered, which may be nothing after `wake` or `close`."""
        await self._awake.wait()
        self._awake.clear()
        news, self._news = self._news, []
        return news


class Audience:
    """Listeners, by what they want to hear."""

    def __init__(self) -> None:
        self._listeners: Index[Interest, Subscriber, None] = Index()

    def add(self, listener: Subscriber, interest: Interest) -> None:
        self._listeners.add(interest, listener, None)

    def remove(self, listener: Subscriber, interest: Interest) -> None:
        self._listeners.remove(interest, listener)

    @contextmanager
    def including(self, listener: Subscriber, wanted: Collection[Interest]) -> Iterator[None]:
        for interest in wanted:
            self.add(listener, interest)
        try:
            yield
        finally:
            for interest in wanted:
                self.remove(listener, interest)

    def tell(self, item: Signal | Flag) -> None:
        met: list[Interest] = [EVERYTHING, ("service", item.agent), ("trace", item.trace_id), ("held", address(item))]
        if listeners := {listener for interest in met for listener in self._listeners.get(interest, ())}:
            news = as_bulletin(item)
            for listener in listeners:
                listener.tell(news)
