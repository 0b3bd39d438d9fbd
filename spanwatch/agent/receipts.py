"""Tells the server that a kill was heard. It has its own thread, so receipts and spans never hold each other up."""

import logging
import threading
import time
from collections import deque
from queue import SimpleQueue

from spanwatch.agent.outage import Outage
from spanwatch.agent.signals import Signal
from spanwatch.agent.transport import Rejected, ServerTransport

log = logging.getLogger("spanwatch")

MOST_WAITING = 10_000


class Receipts:
    def __init__(self, transport: ServerTransport, outage: Outage, closing: threading.Event) -> None:
        self._transport = transport
        self._outage = outage
        self._closing = closing
        self._waiting: deque[Signal] = deque()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._failing = False

    def add(self, kill: Signal) -> None:
        if len(self._waiting) < MOST_WAITING:
            self._waiting.append(kill)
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
                self._wake.get()
                continue
            kill = self._waiting[0]
            try:
                self._transport.send_receipt(kill.trace_id, kill.receipt())
            except Rejected as error:
                log.warning("spanwatch refused a receipt: %s", error)
            except Exception as error:
                self._failing = True
                self._closing.wait(0 if self._closing.is_set() else self._outage.failed("receipts", error))
                continue
            self._waiting.popleft()
            self._failing = False
            self._outage.worked("receipts")
