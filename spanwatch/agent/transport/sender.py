"""Ended spans on their way out. The agent's thread only appends; a thread of ours does the rest."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from spanwatch.agent.transport.base import PROBE_SECONDS, Outlet, Rejected
from spanwatch.agent.transport.encoding import LARGEST_REQUEST, Batch, Encoder, Ended
from spanwatch.agent.transport.open_stream import OpenStream
from spanwatch.agent.transport.outage import Outage

log = logging.getLogger("spanwatch")

MOST_WAITING_SPANS = 16_384  # not yet reduced
MOST_HELD_BYTES = 16 << 20  # reduced, and waiting for the server
MOST_UNACKNOWLEDGED_BYTES = 2 << 20  # sent on the stream, and kept in case they must be sent again
SPANS_AT_ONCE = 256
OVERTAKING_SECONDS = 0.1  # by which an answer may pass one on another connection


@dataclass
class Stats:
    """Counts of this process's spans."""

    sent: int = 0
    dropped: int = 0


class Sender:
    """Spans go on the stream while there is one. What it fails to acknowledge goes again, as plain requests.

    So a server that cannot take spans says why and for how long, and the next stream stays open for signals.
    """

    def __init__(
        self, outlet: Outlet, stream: Callable[[], OpenStream | None], encoder: Encoder, outage: Outage, stats: Stats
    ) -> None:
        self._stats = stats
        self._outlet, self._current, self._encoder, self._outage = outlet, stream, encoder, outage
        # Appending to these takes no lock that a signal handler or a finalizer could find held.
        self._ended: deque[Ended] = deque()
        self._flushes: deque[queue.SimpleQueue[bool]] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._idle = False
        self._held: deque[Batch] = deque()
        self._stream: OpenStream | None = None  # the one that these went on, each with its message's number:
        self._unacknowledged: deque[tuple[int, Batch]] = deque()
        self._unacknowledged_bytes = 0
        self._resending = False
        self._counting = threading.RLock()

    def add(self, ended: Ended) -> None:
        if len(self._ended) >= MOST_WAITING_SPANS:
            self._drop(1, "they come faster than the server takes them")
            return
        self._ended.append(ended)
        if self._idle:
            self._idle = False
            self.wake()

    def flush(self, timeout: float) -> bool:
        """Try now to send all that waits. False if that fails or takes too long."""
        self._flushes.append(answer := queue.SimpleQueue[bool]())
        self.wake()
        with suppress(queue.Empty):
            return answer.get(timeout=timeout)
        return False

    def wake(self) -> None:
        self._wake.put(None)

    def close(self) -> None:
        self.wake()
        batches = [*self._held.copy(), *(batch for _, batch in self._unacknowledged.copy())]
        if unsent := len(self._ended) + sum(batch.spans for batch in batches):
            self._drop(unsent, "the connection was closed before the server took them")

    def serve(self) -> None:
        next_try = 0.0
        while not self._outage.closing.is_set():
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            started = time.monotonic()
            # During an outage spans are still reduced as they come, which frees their content.
            for left in range(len(self._ended), 0, -SPANS_AT_ONCE):
                for batch in self._encoder.encode([self._ended.popleft() for _ in range(min(left, SPANS_AT_ONCE))]):
                    self._hold(batch)
            self._settle()
            try:
                if flushes or started >= next_try:
                    self._send(bool(flushes))
            except Exception as error:
                self._resending, next_try = True, time.monotonic() + self._outage.failed("spans", error)
            for answer in flushes:
                answer.put(not (self._held or self._unacknowledged))
            time.sleep(max(0.0, started + self._outlet.pace - time.monotonic()))
            self._idle = True
            with suppress(queue.Empty):
                self._wake.get(not self._ended, max(0.0, next_try - time.monotonic()) if self._held else None)
            self._idle = False

    def _hold(self, batch: Batch) -> None:
        if not batch.request:
            self._drop(batch.spans, "they could not be reduced")
            return
        if self._held and len(self._held[-1].request) + len(batch.request) <= LARGEST_REQUEST:
            last = self._held.pop()  # protobuf messages merge when they are joined
            batch = Batch(last.request + batch.request, last.spans + batch.spans)
        self._held.append(batch)
        while sum(len(held.request) for held in self._held) > MOST_HELD_BYTES:
            self._drop(self._held.popleft().spans, "the server has been away too long")

    def _send(self, flushing: bool) -> None:
        while self._held or (flushing and self._unacknowledged):
            if not self._unacknowledged:
                self._stream = None if self._resending else self._current()
            if self._stream:
                self._send_on(self._stream, flushing)
            else:
                self._post()
        self._resending = False
        if self._current():
            self._outlet.rest()

    def _post(self) -> None:
        try:
            self._outlet.send("traces", self._held[0].request)
            self._stats.sent += self._held.popleft().spans
        except Rejected as error:
            self._drop(self._held.popleft().spans, f"the server refused them: {error}")
        self._outage.worked("spans")

    def _send_on(self, stream: OpenStream, flushing: bool) -> None:
        """It waits for the server only to flush, or when much is unacknowledged."""
        batch = self._held.popleft() if self._held else Batch(b"", 0)
        self._unacknowledged_bytes += len(batch.request)
        waits = self._unacknowledged_bytes > MOST_UNACKNOWLEDGED_BYTES or (flushing and not self._held)
        number = stream.send(batch.request, ack=waits)
        self._unacknowledged.append((number, batch))
        if waits and not flushing:
            stream.demand(number)
        elif waits and not (stream.reaches(number, PROBE_SECONDS) or stream.failure):
            # A slow server answers the stream before it answers a later request. If it does not, the stream is dead.
            with suppress(Rejected):
                self._outlet.send("traces", self._unacknowledged[0][1].request)
            stream.demand(number, OVERTAKING_SECONDS)
        self._settle()

    def _settle(self) -> None:
        """Count what the stream has acknowledged. If it has ended, hold the rest again."""
        if not (stream := self._stream):
            return
        ended = stream.failure is not None
        while self._unacknowledged and self._unacknowledged[0][0] <= stream.acknowledged:
            _, batch = self._unacknowledged.popleft()
            self._unacknowledged_bytes -= len(batch.request)
            self._stats.sent += batch.spans
        if ended and self._unacknowledged:
            batches = [*(batch for _, batch in self._unacknowledged if batch.spans), *self._held]
            self._held, self._unacknowledged, self._unacknowledged_bytes, self._resending = deque(), deque(), 0, True
            for batch in batches:
                self._hold(batch)

    def _drop(self, spans: int, why: str) -> None:
        with self._counting:
            first = not self._stats.dropped
            self._stats.dropped += spans
        if first:
            log.warning("dropping spans, as %s; watch.stats counts them", why)
