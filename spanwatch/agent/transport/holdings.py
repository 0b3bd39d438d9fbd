"""The runs and traces that this process holds, which are those whose signals and flags it wants."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from spanwatch.agent.transport.signals import Signal
from spanwatch.protocol.stream import EVERY_RUN, AgentMessage, is_id

LINGER_SECONDS = 3600.0  # as long as the recorder keeps content
RENEW_SECONDS = 60.0
MOST_LINGERING = 20_000
IDS_AT_ONCE = 10_000  # well inside the largest message


class OpenRun(Protocol):
    trace_id: str
    run_id: str
    flights: dict[int, Any]  # its open spans

    def hear(self, signal: Signal) -> None: ...


class Holdings:
    """An id is held while a block of its run is open. One that is seen with no such block lingers for a while."""

    def __init__(self, every_run: bool = False) -> None:
        self.shared = every_run  # runs or traces that began elsewhere have come here, and may have been killed there
        self.on_news: Callable[[], None] = lambda: None
        self._began: dict[OpenRun, float] = {}
        self._runs: dict[str, set[OpenRun]] = {EVERY_RUN: set()} if every_run else {}
        self._lingering: OrderedDict[str, float] = OrderedDict()  # since when
        self._told: set[str] = set()  # what the server takes us to hold
        self._changed: set[str] = set()  # where it is wrong
        self._lock = threading.RLock()  # a finalizer or a signal handler may end a block at any moment

    def enter(self, run: OpenRun) -> None:
        with self._lock:
            self._began[run] = time.time()
            for id in _ids(run.trace_id, run.run_id):
                self._runs.setdefault(id, set()).add(run)
                self._compare(id)
        self.on_news()

    def leave(self, run: OpenRun) -> None:
        """The server hears of it with our next message."""
        with self._lock:
            for id in _ids(run.trace_id, run.run_id) if self._began.pop(run, None) else ():
                self._runs[id].remove(run)
                if not self._runs[id]:
                    del self._runs[id]
                    self._compare(id)

    def linger(self, trace_id: str, run_id: str) -> bool:
        """Returns whether that is news. Ids are renewed only now and then, which spares most spans any work."""
        now, ids, lingering = time.monotonic(), _ids(trace_id, run_id), self._lingering
        if all(now - lingering.get(id, -RENEW_SECONDS) < RENEW_SECONDS for id in ids):
            return False
        with self._lock:
            for id in ids:
                lingering[id] = now
                lingering.move_to_end(id)
                self._compare(id)
            while len(lingering) > MOST_LINGERING or now - next(iter(lingering.values())) > LINGER_SECONDS:
                self._compare(lingering.popitem(last=False)[0])
        self.on_news()
        return True

    def _compare(self, id: str) -> None:
        if (id in self._runs or id in self._lingering) == (id in self._told):
            self._changed.discard(id)
        else:
            self._changed.add(id)

    def changes(self) -> Iterator[AgentMessage]:
        """What the server has yet to be told. The caller must tell it."""
        while self._changed:
            message = AgentMessage()
            with self._lock:
                while self._changed and len(message.hold) + len(message.release) < IDS_AT_ONCE:
                    id = self._changed.pop()
                    (message.release if id in self._told else message.hold).append(id)
                    self._told ^= {id}
            yield message

    def start_over(self) -> None:
        """On a new connection the server knows of nothing."""
        with self._lock:
            self._changed, self._told = {*self._runs, *self._lingering}, set()

    def under(self, id: str) -> tuple[OpenRun, ...]:
        """The open runs with this trace id or run id."""
        return tuple(self._runs.get(id, ()))

    def earliest(self) -> float | None:
        """When the oldest open run began, in Unix seconds."""
        return min(self._began.copy().values(), default=None)

    def forked(self) -> None:
        """The child goes on in the blocks that it was forked in, but their open spans are the parent's to end."""
        self._lock = threading.RLock()
        self._lingering.clear()
        for run in self._began:
            run.flights = {}


def _ids(trace_id: str, run_id: str) -> tuple[str, ...]:
    """A signal may be for a run or for its whole trace. Baggage can bring anything as a run's id."""
    return (trace_id, run_id) if is_id(run_id) and run_id != trace_id else (trace_id,)
