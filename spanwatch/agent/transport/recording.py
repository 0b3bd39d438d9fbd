"""The flight recorder of one process. Its own thread masks and sends, so that neither holds up a span or a kill."""

import logging
import queue
import threading
import time

import msgspec
from opentelemetry.sdk.trace import ReadableSpan

from spanwatch.agent.transport.base import Outlet
from spanwatch.agent.transport.encoding import ids_of
from spanwatch.agent.transport.holdings import Holdings
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.agent.transport.waiting import Waiting
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.stamps import AGENT, RUN_ID, Stamps, dimensions_in
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import encode_in_pieces
from spanwatch.recording.recorder import Recorder
from spanwatch.spans.reader import SpanContent

log = logging.getLogger("spanwatch")

PAUSE_SECONDS = 0.2  # so that a flagged run's later turns go together
EXPIRY_SECONDS = 60.0
POLL_SECONDS = 0.02
LONGEST_EXIT_WAIT = 30.0  # unless the user asks for more
SEND_PATIENCE = 10.0

_decode_flag = msgspec.json.Decoder(Flag).decode


class AgentRecorder:
    def __init__(self, options: RecordOptions, outlet: Outlet, outage: Outage, holdings: Holdings) -> None:
        self._wake: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()  # an event is set once all is sent
        self.held = Recorder(options.masking(), options.megabytes * 2**20, lambda: self._wake.put(None))
        self._outlet, self._outage, self._holdings = outlet, outage, holdings
        self._exit_wait = options.exit_wait
        self._settle_seconds: float | None = None  # until the server has said

    def take(self, span: ReadableSpan, stamps: Stamps, step: Step, content: SpanContent) -> None:
        """`step` is the span as it was read, without its ids, its times or the `stamps` that it is sent with."""
        step.trace_id, step.span_id, step.parent_id = ids_of(span)
        step.start, step.end = (span.start_time or 0) / 1e9, (span.end_time or 0) / 1e9
        step.run_id, step.agent = str(stamps.get(RUN_ID, step.run_id)), str(stamps.get(AGENT, step.agent))
        if step.kind != "other":
            self._holdings.linger(step.trace_id, step.run_id)  # a flag may come long after the run's block has ended
            step.dimensions = (step.dimensions or {}) | dimensions_in(stamps)
        self.held.take(step, content)

    def hear(self, message: bytes) -> None:
        try:
            self.held.flag(_decode_flag(message))
        except ValueError as error:
            log.debug("skipping what is not a flag: %s", error)

    def connected(self, settle_seconds: float | None) -> None:
        """None means that no flags will come."""
        if settle_seconds is None and self._settle_seconds is None:
            log.warning("nothing will be recorded, as the server's flags cannot be read")
        self._settle_seconds = min(settle_seconds or 0.0, LONGEST_EXIT_WAIT)

    def serve(self) -> None:
        while not self._outage.closing.is_set():
            try:
                waiting = self._wake.get(timeout=EXPIRY_SECONDS)
            except queue.Empty:
                waiting = None
            due = self.held.take_due()
            for part in filter(None, (one.masked() for one in due)):
                for piece in encode_in_pieces(part):
                    self._outage.deliver(self._outlet, "recordings", piece, part.trace_id)
            self._outlet.rest()
            if waiting:
                waiting.set()
            elif due:
                self._outage.closing.wait(PAUSE_SECONDS)
            self.held.expire()

    def flush(self, timeout: float) -> bool:
        """Wait until the server has all that flagged runs have gathered."""
        self._wake.put(sent := threading.Event())
        return sent.wait(timeout)

    def finish(self, delay: float) -> None:
        """Stay for the findings that come when the latest runs are closed. Their spans took `delay` seconds to send."""
        if self._exit_wait is None and self.held.latest_unflagged() is not None:
            began = time.monotonic()
            Waiting(lambda: self._settle_seconds is not None, SEND_PATIENCE / 2).block()
            delay = max(delay, time.monotonic() - began)
        wait = (self._settle_seconds or 0.0) if self._exit_wait is None else self._exit_wait

        def is_settled() -> bool:
            latest = self.held.latest_unflagged()
            return latest is None or time.monotonic() >= latest + delay + wait

        Waiting(is_settled, wait, POLL_SECONDS).block()  # no longer, though other threads go on making spans
        self.flush(SEND_PATIENCE)

    def close(self) -> None:
        self._wake.put(None)
        self._outlet.close()
        self.held.forget(lambda run: True)
