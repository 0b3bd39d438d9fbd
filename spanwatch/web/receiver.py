"""What OTLP over HTTP and over gRPC share."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanwatch import clock
from spanwatch.intake.otlp import Undecodable
from spanwatch.intake.otlp.logs import LogIntake
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.host import Host, Overloaded, Unavailable
from spanwatch.streams.storable import UNSTORABLE, storable

# Takes the source, the peer, the body and whether that is JSON. Raises Undecodable or Unavailable.
Receive = Callable[[str, str, bytes, bool], Awaitable[Message]]


class Receiver:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._pending = 0
        self._logs = LogIntake()
        self._expiry: asyncio.TimerHandle | None = None

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Bounds the memory of the requests in progress: each says what it holds as that grows. One alone fits."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            if self._pending > held and self._pending + size > self.host.settings.limits.pending_bytes:
                self.host.context.limits_hit["pending_bytes"] += 1
                raise Overloaded("more requests are in progress than limits.pending_bytes allows")
            held += size
            self._pending += size

        try:
            yield hold
        finally:
            self._pending -= held

    async def traces(self, source: str, peer: str, data: bytes, is_json: bool) -> Message:
        host = self.host
        with self._counting(source, peer):
            decoded = (host.context.intake.json if is_json else host.context.intake.protobuf)(data, clock.now())
            if decoded.steps:
                await self._submit(source, decoded.steps)
        metrics.SPANS.labels(source).inc(len(decoded.steps))
        response = ExportTraceServiceResponse()
        if decoded.rejected:
            host.set_aside(source, peer, decoded.reason, decoded.rejected)
            response.partial_success.rejected_spans = decoded.rejected
            response.partial_success.error_message = decoded.reason
        return response

    async def logs(self, source: str, peer: str, data: bytes, is_json: bool) -> Message:
        """Records that are dropped are not reported as rejected, or exporters would log a warning for each request."""
        context = self.host.context
        with self._counting(source, peer):
            decoded = self._logs.decode(context.intake, data, is_json, clock.now())
            if decoded.steps:
                await self._submit(source, decoded.steps)
        context.limits_hit["waiting_logs"] += self._logs.accept(decoded, clock.now())
        self._expire_prompts()
        metrics.LOG_RECORDS.labels("read").inc(decoded.read)
        metrics.LOG_RECORDS.labels("dropped").inc(decoded.dropped)
        return ExportLogsServiceResponse()

    async def drop_metrics(self, source: str, peer: str, data: bytes, is_json: bool) -> Message:
        metrics.DROPPED_METRICS.inc()
        return ExportMetricsServiceResponse()

    def _expire_prompts(self) -> None:
        """On a timer too, so that content does not outstay its time when no more logs come."""
        if self._expiry:
            self._expiry.cancel()
        if seconds := self._logs.expire(clock.now()):
            self._expiry = asyncio.get_running_loop().call_later(seconds, self._expire_prompts)

    @contextmanager
    def _counting(self, source: str, peer: str) -> Iterator[None]:
        outcome = "unavailable"
        try:
            if problem := self.host.problem():
                raise Unavailable(problem)
            yield
            outcome = "ok"
        except Undecodable as error:
            outcome = "undecodable"
            self.host.set_aside(source, peer, str(error))
            raise
        except Overloaded:
            outcome = "overloaded"
            raise
        finally:
            metrics.REQUESTS.labels(source, outcome).inc()

    async def _submit(self, source: str, steps: list[Step]) -> None:
        try:
            await self.host.submit(steps)
        except UNSTORABLE:
            steps[:] = storable(self.host, source, steps)
            await self.host.submit(steps)
