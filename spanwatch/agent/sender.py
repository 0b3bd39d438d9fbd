"""Ended spans on their way out. The agent's thread only appends; a thread of ours does the rest."""

import logging
import threading
import time
from collections import deque
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from spanwatch.agent.encoding import LARGEST_REQUEST, Batch, Encoder, Ended
from spanwatch.agent.outage import Outage
from spanwatch.agent.transport import Rejected, ServerTransport

log = logging.getLogger("spanwatch")

MOST_WAITING_SPANS = 16_384  # not yet reduced
MOST_HELD_BYTES = 16 << 20  # reduced, and waiting for the server
SPANS_AT_ONCE = 256


@dataclass
class Stats:
    """Counts of this process's spans."""

    sent: int = 0
    dropped: int = 0


class Sender:
    def __init__(self, transport: ServerTransport, encoder: Encoder, outage: Outage, stats: Stats) -> None:
        self._transport = transport
        self._encoder = encoder
        self._outage = outage
        self._stats = stats
        # Appending to these takes no lock that a signal handler or a finalizer could find held.
        self._ended: deque[Ended] = deque()
        self._flushes: deque[SimpleQueue[bool]] = deque()
        self._wake: SimpleQueue[None] = SimpleQueue()
        self._idle = False
        self._held: deque[Batch] = deque()
        self._held_bytes = 0
        self._counting = threading.RLock()
        self._closed = False

    def add(self, ended: Ended) -> None:
        if len(self._ended) >= MOST_WAITING_SPANS:
            self._drop(1, "they come faster than the server takes them")
            return
        self._ended.append(ended)
        if self._idle:
            self._idle = False
            self._wake.put(None)

    def flush(self, timeout: float) -> bool:
        """Try now to send all that waits. False if that fails or takes too long."""
        answer: SimpleQueue[bool] = SimpleQueue()
        self._flushes.append(answer)
        self._wake.put(None)
        try:
            return answer.get(timeout=timeout)
        except Empty:
            return False

    def close(self) -> None:
        self._closed = True
        self._wake.put(None)
        if unsent := len(self._ended) + sum(batch.spans for batch in self._held.copy()):
            self._drop(unsent, "the connection was closed before the server took them")

    def serve(self) -> None:
        next_try = 0.0
        while not self._closed:
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            started = time.monotonic()
            due = bool(flushes) or started >= next_try
            # During an outage spans are still reduced as they come, which frees their content.
            for left in range(len(self._ended), 0, -SPANS_AT_ONCE):
                self._reduce(min(left, SPANS_AT_ONCE))
            if due and (wait := self._send()):
                next_try = time.monotonic() + wait
            for answer in flushes:
                answer.put(not self._held)
            time.sleep(max(0.0, started + self._transport.pace - time.monotonic()))
            self._wait(max(0.0, next_try - time.monotonic()) if self._held else None)

    def _wait(self, timeout: float | None) -> None:
        self._idle = True
        try:
            self._wake.get(block=not self._ended, timeout=timeout)
        except Empty:
            pass
        finally:
            self._idle = False

    def _reduce(self, count: int) -> None:
        unreadable = self._encoder.unreadable
        for batch in self._encoder.encode([self._ended.popleft() for _ in range(count)]):
            self._held.append(batch)
            self._held_bytes += len(batch.request)
        if self._encoder.unreadable > unreadable:
            self._drop(self._encoder.unreadable - unreadable, "they could not be reduced")
        while self._held_bytes > MOST_HELD_BYTES:
            self._drop(self._take(1), "the server has been away too long")

    def _send(self) -> float:
        """Send all that is held. Returns the seconds to wait if that failed, else 0."""
        try:
            while self._held:
                self._send_spans()
                self._outage.worked("spans")
        except Exception as error:
            return 0.0 if self._closed else self._outage.failed("spans", error)
        return 0.0

    def _send_spans(self) -> None:
        requests: list[bytes] = []
        size = 0
        for batch in self._held:
            size += len(batch.request)
            if requests and size > LARGEST_REQUEST:
                break
            requests.append(batch.request)
        try:
            self._transport.send_spans(b"".join(requests))  # protobuf messages merge when they are joined
        except Rejected as error:
            self._drop(self._take(len(requests)), f"the server refused them: {error}")
        else:
            self._stats.sent += self._take(len(requests))

    def _take(self, batches: int) -> int:
        """Forget the oldest batches, and count their spans."""
        taken = [self._held.popleft() for _ in range(batches)]
        self._held_bytes -= sum(len(batch.request) for batch in taken)
        return sum(batch.spans for batch in taken)

    def _drop(self, spans: int, why: str) -> None:
        with self._counting:
            first = not self._stats.dropped
            self._stats.dropped += spans
        if first:
            log.warning("dropping spans, as %s; watch.stats counts them", why)
