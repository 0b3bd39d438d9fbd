"""What OTLP over HTTP and over gRPC share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanwatch.intake.otlp import Undecodable
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.host import Host, Overloaded, Unavailable
from spanwatch.streams.storable import UNSTORABLE, storable


class Receiver:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._pending = 0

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

    async def receive(self, source: str, peer: str, data: bytes, is_json: bool = False) -> ExportTraceServiceResponse:
        """Raises Undecodable or Unavailable."""
        host, outcome = self.host, "unavailable"
        try:
            if problem := host.problem():
                raise Unavailable(problem)
            decoded = (host.context.intake.json if is_json else host.context.intake.protobuf)(data, time.time())
            if decoded.steps:
                await self._submit(source, decoded.steps)
            outcome = "ok"
        except Undecodable as error:
            outcome = "undecodable"
            host.set_aside(source, peer, str(error))
            raise
        except Overloaded:
            outcome = "overloaded"
            raise
        finally:
            metrics.REQUESTS.labels(source, outcome).inc()
        metrics.SPANS.labels(source).inc(len(decoded.steps))
        response = ExportTraceServiceResponse()
        if decoded.rejected:
            host.set_aside(source, peer, decoded.reason, decoded.rejected)
            response.partial_success.rejected_spans = decoded.rejected
            response.partial_success.error_message = decoded.reason
        return response

    async def _submit(self, source: str, steps: list[Step]) -> None:
        try:
            await self.host.submit(steps)
        except UNSTORABLE:
            steps[:] = storable(self.host, source, steps)
            await self.host.submit(steps)
