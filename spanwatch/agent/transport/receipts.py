"""Tells the server that a kill was heard or a hint taken. It has its own thread, so that spans never hold it up."""

import logging
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from typing import TYPE_CHECKING

from spanwatch.agent.transport.base import Rejected, ServerTransport, Unavailable
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.signals import Signal

if TYPE_CHECKING:
    from spanwatch.agent.transport.streaming import Streaming

log = logging.getLogger("spanwatch")

MOST_WAITING = 10_000
AT_ONCE = 100


class Receipts:
    def __init__(
        self, transport: ServerTransport, streaming: "Streaming | None", outage: Outage, closing: threading.Event
    ) -> None:
        self._streaming = streaming
        self._transport = transport
        self._outage = outage
        self._closing = closing
        self._waiting: deque[Signal] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._failing = False

    def add(self, signal: Signal) -> None:
        if len(self._waiting) < MOST_WAITING:
            self._waiting.append(signal)
            self._wake.put(None)

    def flush(self, deadline: float) -> bool:
        while self._waiting and not self._failing and time.monotonic() < deadline:
            time.sleep(0.005)
        return not self._waiting

    def close(self) -> None:
        self._wake.put(None)

    def serve(self) -> None:
        while not self._closing.is_set():
            if not self._waiting:
                self._transport.rest()
                self._wake.get()
                continue
            try:
                sent = self._send()
            except Exception as error:
                self._failing = True
                self._closing.wait(0 if self._closing.is_set() else self._outage.failed("receipts", error))
                continue
            for _ in range(sent):
                self._waiting.popleft()
            self._failing = False
            self._outage.worked("receipts")

    def _send(self) -> int:
        """Returns how many are dealt with. After a failure they go as requests, which cannot cost us the stream."""
        if self._streaming and not self._failing and (stream := self._streaming.current()):
            receipts = [self._waiting[at].receipt() for at in range(min(AT_ONCE, len(self._waiting)))]
            with suppress(Unavailable):
                stream.wait(stream.send(receipts=receipts, ack=True))
                return len(receipts)
        signal = self._waiting[0]
        try:
            self._transport.send_receipt(signal.trace_id, signal.receipt())
        except Rejected as error:
            log.warning("spanwatch refused a receipt: %s", error)
        return 1
