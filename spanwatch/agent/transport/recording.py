"""The flight recorder of one process. Its own thread masks and sends, so that neither holds up a span or a kill."""

import logging
import queue
import threading
import time

import msgspec
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import format_span_id, format_trace_id

from spanwatch.agent.run.stamps import Stamps
from spanwatch.agent.transport.base import Rejected, ServerTransport
from spanwatch.agent.transport.encoding import CallSpan
from spanwatch.agent.transport.holdings import Holdings, ids_of
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.content.messages.formats import read_response
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.stamps import AGENT, DIMENSION_PREFIX, RUN_ID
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
    def __init__(
        self, options: RecordOptions, transport: ServerTransport, outage: Outage, holdings: Holdings | None
    ) -> None:
        self._holdings = holdings
        self._wake: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()  # an event is set once all is sent
        self.recorder = Recorder(options.masking(), options.megabytes * 2**20, lambda: self._wake.put(None))
        self._transport, self._outage = transport, outage
        self._exit_wait = options.exit_wait
        self._settle_seconds = 0.0
        self._told = threading.Event()  # of how long the server needs
        self._closing = threading.Event()

    def take(self, span: ReadableSpan, stamps: Stamps, step: Step, content: SpanContent) -> None:
        """`step` is the span as it was read, without its ids, its times or the `stamps` that it is sent with."""
        step.trace_id, step.span_id = format_trace_id(span.context.trace_id), format_span_id(span.context.span_id)
        step.parent_id = format_span_id(span.parent.span_id) if span.parent else ""
        step.start, step.end = (span.start_time or 0) / 1e9, (span.end_time or 0) / 1e9
        step.run_id, step.agent = str(stamps.get(RUN_ID, step.run_id)), str(stamps.get(AGENT, step.agent))
        if step.kind != "other":
            if self._holdings:  # a flag may come long after the run's block has ended
                self._holdings.linger(ids_of(step.trace_id, step.run_id))
            named = ((key, value) for key, value in stamps.items() if key.startswith(DIMENSION_PREFIX))
            step.dimensions = (step.dimensions or {}) | {key.removeprefix(DIMENSION_PREFIX): str(v) for key, v in named}
        if isinstance(span, CallSpan):
            self.recorder.take_model(step, span.prompts, map(read_response, [span.response]), step.error_type)
        else:
            self.recorder.take(step, content)

    def hear(self, message: bytes) -> None:
        try:
            self.recorder.flag(_decode_flag(message))
        except ValueError as error:
            log.debug("skipping what is not a flag: %s", error)

    def connected(self, settle_seconds: float | None) -> None:
        """None means that no flags will come."""
        if settle_seconds is None and not self._told.is_set():
            log.warning("nothing will be recorded: the server is too old for it, or its flags cannot be read")
        self._settle_seconds = min(settle_seconds or 0.0, LONGEST_EXIT_WAIT)
        self._told.set()

    def serve(self) -> None:
        while not self._closing.is_set():
            try:
                waiting = self._wake.get(timeout=EXPIRY_SECONDS)
            except queue.Empty:
                waiting = None
            due = self.recorder.take_due()
            for part in filter(None, (one.masked() for one in due)):
                for piece in encode_in_pieces(part):
                    self._send(part.trace_id, piece)
            self._transport.rest()
            if waiting:
                waiting.set()
            elif due:
                self._closing.wait(PAUSE_SECONDS)
            self.recorder.expire()

    def _send(self, trace_id: str, piece: bytes) -> None:
        while not self._closing.is_set():
            try:
                self._transport.send_recording(trace_id, piece)
            except Rejected as error:
                log.warning("spanwatch refused a part of a recording: %s", error)
            except Exception as error:
                self._closing.wait(0 if self._closing.is_set() else self._outage.failed("recordings", error))
                continue
            self._outage.worked("recordings")
            return

    def flush(self, timeout: float) -> bool:
        """Wait until the server has all that flagged runs have gathered."""
        self._wake.put(sent := threading.Event())
        return sent.wait(timeout)

    def finish(self, delay: float) -> None:
        """Stay for the findings that come when the latest runs are closed. Their spans took `delay` seconds to send."""
        if self._exit_wait is None and self.recorder.latest_unflagged() is not None:
            began = time.monotonic()
            self._told.wait(SEND_PATIENCE / 2)
            delay = max(delay, time.monotonic() - began)
        wait = self._settle_seconds if self._exit_wait is None else self._exit_wait
        last_moment = time.monotonic() + wait  # other threads may go on making spans
        while (latest := self.recorder.latest_unflagged()) is not None:
            if time.monotonic() >= min(latest + delay + wait, last_moment):
                break
            time.sleep(POLL_SECONDS)
        self.flush(SEND_PATIENCE)

    def close(self) -> None:
        self._closing.set()
        self._wake.put(None)
        self._transport.close()
        self.recorder.forget(lambda run: True)
