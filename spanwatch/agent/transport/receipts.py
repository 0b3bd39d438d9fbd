"""Tells the server that a kill was heard or a hint taken. It has its own thread, so that spans never hold it up."""

import queue
from collections import deque
from collections.abc import Callable

from spanwatch.agent.transport.base import Outlet
from spanwatch.agent.transport.open_stream import OpenStream
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.signals import Signal
from spanwatch.agent.transport.waiting import Waiting

MOST_WAITING = 10_000
AT_ONCE = 100


class Receipts:
    def __init__(self, outlet: Outlet, stream: Callable[[], OpenStream | None], outage: Outage) -> None:
        self._outlet, self._stream, self._outage = outlet, stream, outage
        self._waiting: deque[Signal] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()

    def add(self, signal: Signal) -> None:
        if len(self._waiting) < MOST_WAITING:
            self._waiting.append(signal)
            self._wake.put(None)

    def flush(self, timeout: float) -> bool:
        Waiting(lambda: not self._waiting or "receipts" in self._outage.failing, timeout).block()
        return not self._waiting

    def close(self) -> None:
        self._wake.put(None)

    def serve(self) -> None:
        while not self._outage.closing.is_set():
            if self._waiting:
                self._send()
            else:
                self._outlet.rest()
                self._wake.get()

    def _send(self) -> None:
        """What the stream does not confirm goes as requests, which cannot cost us the stream."""
        signals = [self._waiting[at] for at in range(min(AT_ONCE, len(self._waiting)))]
        stream = self._stream()
        confirmed = stream and stream.demand(stream.send(receipts=[one.receipt() for one in signals], ack=True))
        for signal in signals:
            if not confirmed:
                self._outage.deliver(self._outlet, "receipts", signal.receipt(), signal.trace_id)
            self._waiting.popleft()
