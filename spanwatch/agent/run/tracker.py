"""The span processor: it finds each span's run, stamps it, refuses it after a kill, and passes it on at its end."""

import logging
import time
import weakref
from typing import cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor

from spanwatch.agent.run.flight import Flight
from spanwatch.agent.run.run import Run, inherited, run_in
from spanwatch.agent.transport.kinds import scope_of
from spanwatch.agent.transport.link import Link
from spanwatch.agent.transport.signals import Signal, Stop
from spanwatch.protocol.stamps import AGENT, BLOCK_SCOPE, KILL_REASON, KILLED, REFUSED, RUN_ID

log = logging.getLogger("spanwatch")

SPINNING = 200  # refusals in one run
# A call after its block seldom carries any sign of its run, so the first spans outside any run are looked at.
LATE_SECONDS, LATE_SPANS = 5.0, 20


class Tracker(SpanProcessor):
    """One for each tracer provider. Spans outside any run go to the newest of its links."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self._late_until, self._late_spans, self._has_warned = 0.0, 0, False
        self._runs: dict[int, Run] = {}  # by the id of an open span

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        if scope_of(span) == BLOCK_SCOPE:
            return  # its block adopts it
        run = (self._runs.get(span.parent.span_id) if span.parent else None) or run_in(parent_context)
        if run is None or not (run.open or trace.format_trace_id(span.context.trace_id) == run.trace_id):
            self._start_outside_blocks(span, parent_context)
            return
        run.link.start()
        span.set_attribute(RUN_ID, run.run_id)
        span.set_attribute(AGENT, run.stamps[AGENT])
        flight = self.adopt(span, run)
        if not (run.open or run.kill):
            self._warn_if_call(span, run.link)
        if run.kill and flight and not flight.may_start(run.routers):
            if run.open:
                for above in flight.lineage():
                    above.mark_killed()
            run.refusals += 1
            if flight.task:
                run.refused_in(flight.task)
            elif run.refusals > SPINNING:
                time.sleep(0.1)  # something swallows even `Stop`: keep it from taking the CPU from other runs
            _refuse(span, run.kill)

    def _start_outside_blocks(self, span: Span, parent_context: Context | None) -> None:
        """A span may still belong to a run in the process that called us."""
        if self.links and (stamps := inherited(parent_context)):
            link = self.links[-1]
            trace_id = trace.format_trace_id(span.context.trace_id)
            link.follow(trace_id, str(stamps[RUN_ID])).block_off_loop()
            span.set_attributes(stamps)
            kill = link.kills.find(trace_id, str(stamps[RUN_ID]))
            if kill and link.kinds.of(span) in ("model", "tool", "unknown"):
                _refuse(span, kill)
        elif self.links and self._late_spans > 0 and time.monotonic() < self._late_until:
            self._late_spans -= 1
            self._warn_if_call(span, self.links[-1])

    def _warn_if_call(self, span: Span, link: Link) -> None:
        if not self._has_warned and (kind := link.kinds.of(span)) in ("model", "tool"):
            self._has_warned = True
            log.warning(
                "the %s call %r started after a watch.run() block had ended, so spanwatch cannot stop it. If it is part"
                " of a stream, decorate the generator with @watch.run(), or add WatchMiddleware. This is said once.",
                kind,
                span.name,
            )

    def adopt(self, span: trace.Span, run: Run) -> Flight | None:
        """Count an open span as the run's."""
        if not span.is_recording():
            return None
        span = cast(Span, span)
        flight = Flight(span, run.flights.get(span.parent.span_id) if span.parent else None, run.link.kinds)
        span_id = span.get_span_context().span_id
        if run.open:
            run.flights[span_id] = flight
        else:
            weakref.finalize(span, self._runs.pop, span_id, None)
        self._runs[span_id] = run
        return flight

    def release(self, run: Run) -> None:
        """Keep a closed run's open spans no longer than their owners do, since some are never ended."""
        self._late_until, self._late_spans = time.monotonic() + LATE_SECONDS, LATE_SPANS
        flights, run.flights = run.flights, {}
        for span_id, flight in flights.copy().items():
            weakref.finalize(flight.span, self._runs.pop, span_id, None)

    def on_end(self, span: ReadableSpan) -> None:
        run = self._runs.pop(span.context.span_id, None)
        flight = run.flights.pop(span.context.span_id, None) if run else None
        attributes = span.attributes or {}
        if REFUSED in attributes:
            return  # the call was never made, so it must not be counted
        if run:
            # Our copy gets its stamps here, where the SDK's limit on attributes cannot push them out.
            run.link.send((span, run.stamps | {KILLED: True} if flight and flight.killed else run.stamps))
            if run.cancelled:
                run.interrupt()  # a tool that held the cancellation back may be done now
        elif self.links:
            link = self.links[-1]
            link.send((span, {} if AGENT in attributes else {AGENT: link.service}))

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return all([link.flush(timeout_millis / 1000) for link in self.links])  # noqa: C419 (flush them all)

    def shutdown(self) -> None:
        while self.links:
            self.links.pop().close()


def _refuse(span: Span, kill: Signal) -> None:
    """End a span that its caller will never get, and unwind that caller."""
    span.set_attributes({REFUSED: True, KILLED: True, KILL_REASON: kill.reason})
    span.set_status(trace.StatusCode.ERROR, f"killed: {kill.reason}")
    span.end()
    raise Stop(kill)
