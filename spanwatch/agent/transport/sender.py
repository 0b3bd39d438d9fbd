"""Ended spans on their way out. The agent's thread only appends; a thread of ours does the rest."""

import logging
import queue
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import TYPE_CHECKING

from spanwatch.agent.transport.base import PROBE_SECONDS, TIMEOUT, Rejected, ServerTransport, Unavailable
from spanwatch.agent.transport.encoding import LARGEST_REQUEST, Batch, Encoder, Ended
from spanwatch.agent.transport.outage import Outage

if TYPE_CHECKING:
    from spanwatch.agent.transport.stream import OpenStream
    from spanwatch.agent.transport.streaming import Streaming

log = logging.getLogger("spanwatch")

MOST_WAITING_SPANS = 16_384  # not yet reduced
MOST_HELD_BYTES = 16 << 20  # reduced, and waiting for the server
MOST_UNACKNOWLEDGED_BYTES = 2 << 20  # sent on the stream, and kept in case they must be sent again
SPANS_AT_ONCE = 256
OVERTAKING_SECONDS = 0.1  # by which an answer may pass one on another connection
OPENING_SECONDS = 1.0  # how long the first spans wait for the stream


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
        self, transport: ServerTransport, streaming: "Streaming | None", encoder: Encoder, outage: Outage, stats: Stats
    ) -> None:
        self._streaming = streaming
        self._transport = transport
        self._encoder = encoder
        self._outage = outage
        self._stats = stats
        # Appending to these takes no lock that a signal handler or a finalizer could find held.
        self._ended: deque[Ended] = deque()
        self._flushes: deque[queue.SimpleQueue[bool]] = deque()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._idle = False
        self._held: deque[Batch] = deque()
        self._held_bytes = 0
        self._stream: OpenStream | None = None  # the one that these went on, each with its message's number:
        self._unacknowledged: deque[tuple[int, Batch]] = deque()
        self._unacknowledged_bytes = 0
        self._resending = False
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
        answer: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._flushes.append(answer)
        self._wake.put(None)
        try:
            return answer.get(timeout=timeout)
        except queue.Empty:
            return False

    def wake(self) -> None:
        self._wake.put(None)

    def close(self) -> None:
        self._closed = True
        self._wake.put(None)
        batches = [*self._held.copy(), *(batch for _, batch in self._unacknowledged.copy())]
        if unsent := len(self._ended) + sum(batch.spans for batch in batches):
            self._drop(unsent, "the connection was closed before the server took them")

    def serve(self) -> None:
        next_try = 0.0
        if self._streaming:
            self._streaming.tried.wait(OPENING_SECONDS)
        while not self._closed:
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            started = time.monotonic()
            due = bool(flushes) or started >= next_try
            # During an outage spans are still reduced as they come, which frees their content.
            for left in range(len(self._ended), 0, -SPANS_AT_ONCE):
                self._reduce(min(left, SPANS_AT_ONCE))
            self._settle()
            if due and (wait := self._send(bool(flushes))):
                next_try = time.monotonic() + wait
            for answer in flushes:
                answer.put(not self._held)
            time.sleep(max(0.0, started + self._transport.pace - time.monotonic()))
            self._wait(max(0.0, next_try - time.monotonic()) if self._held else None)

    def _wait(self, timeout: float | None) -> None:
        self._idle = True
        try:
            self._wake.get(block=not self._ended, timeout=timeout)
        except queue.Empty:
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
            self._drop(self._take(1).spans, "the server has been away too long")

    def _send(self, flushing: bool) -> float:
        """Send all that is held. Returns the seconds to wait if that failed, else 0."""
        try:
            while self._held or (flushing and self._unacknowledged):
                if not self._unacknowledged:
                    self._stream = self._streaming.current() if self._streaming and not self._resending else None
                if self._stream:
                    self._send_on(self._stream, flushing)
                else:
                    self._post()
                    self._outage.worked("spans")
        except Exception as error:
            self._resending = True
            return 0.0 if self._closed else self._outage.failed("spans", error)
        self._resending = False
        if self._streaming and self._streaming.current():
            self._transport.rest()
        return 0.0

    def _send_on(self, stream: "OpenStream", flushing: bool) -> None:
        """It waits for the server only to flush, or when much is unacknowledged."""
        batch = self._take(self._fitting())
        self._unacknowledged_bytes += len(batch.request)
        waits = self._unacknowledged_bytes > MOST_UNACKNOWLEDGED_BYTES or (flushing and not self._held)
        number = stream.send(batch.request, ack=waits)
        self._unacknowledged.append((number, batch))
        if waits:
            with suppress(Unavailable):
                stream.wait(number, self._patience(stream, number) if flushing else TIMEOUT)
        self._settle()

    def _patience(self, stream: "OpenStream", number: int) -> float:
        """A slow server answers the stream before it answers a later request. If it does not, the stream is dead."""
        if stream.reaches(number, PROBE_SECONDS) or stream.failure:
            return 0.0
        with suppress(Rejected):
            self._transport.send_spans(self._unacknowledged[0][1].request)
        return OVERTAKING_SECONDS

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
            self._held.extendleft(batch for _, batch in reversed(self._unacknowledged) if batch.spans)
            self._held_bytes += self._unacknowledged_bytes
            self._unacknowledged.clear()
            self._unacknowledged_bytes, self._resending = 0, True

    def _fitting(self) -> int:
        """How many of the oldest batches make one request."""
        sizes = accumulate(len(batch.request) for batch in self._held)
        return next((max(count, 1) for count, size in enumerate(sizes) if size > LARGEST_REQUEST), len(self._held))

    def _post(self) -> None:
        count = self._fitting()
        try:
            self._transport.send_spans(_joined(list(islice(self._held, count))).request)
        except Rejected as error:
            self._drop(self._take(count).spans, f"the server refused them: {error}")
        else:
            self._stats.sent += self._take(count).spans

    def _take(self, batches: int) -> Batch:
        """Stop holding the oldest batches."""
        taken = _joined([self._held.popleft() for _ in range(batches)])
        self._held_bytes -= len(taken.request)
        return taken

    def _drop(self, spans: int, why: str) -> None:
        with self._counting:
            first = not self._stats.dropped
            self._stats.dropped += spans
        if first:
            log.warning("dropping spans, as %s; watch.stats counts them", why)


def _joined(batches: list[Batch]) -> Batch:
    """Protobuf messages merge when they are joined."""
    return Batch(b"".join(batch.request for batch in batches), sum(batch.spans for batch in batches))
