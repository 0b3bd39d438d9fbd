"""What OTLP over HTTP, over gRPC and on agents' streams share. Requests that come close together are saved together."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanwatch import clock
from spanwatch.intake.otlp import Decoded, Undecodable
from spanwatch.intake.otlp.logs import LogIntake
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.host import Host, Overloaded, Unavailable
from spanwatch.streams.storable import UNSTORABLE, storable
from spanwatch.web.gathering import Gathering

log = logging.getLogger(__name__)

BACK_TO_BACK_SECONDS = 0.25  # a connection whose requests come this close would be held back by waiting for others
FLUSH_SECONDS = 1.0  # how long the spans of patient senders may stay unsaved
MOST_PEERS = 50_000

# Takes the source, the peer's address and port, the body and whether that is JSON. Raises Undecodable or Unavailable.
Receive = Callable[[str, str, bytes, bool], Awaitable[Message]]
Submit = Callable[[list[Step]], Awaitable[None]]
# A response means that the request's spans would survive a kill -9, but for any that it names as rejected.
Answer = ExportTraceServiceResponse | Undecodable | Unavailable
ALL_TAKEN = ExportTraceServiceResponse()

_span_counter = cache(metrics.SPANS.labels)


class Export(NamedTuple):
    """One OTLP request of spans, not yet decoded."""

    source: str
    peer: str
    data: bytes
    is_json: bool
    answer: Callable[[Answer], None]
    patient: bool = False  # its sender goes on without the answer, so many groups may be saved at once


class Receiver:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._pending = 0  # bytes of requests in progress
        self._gathering = Gathering(self._take_group, host.gather_seconds, host.may_nap)
        self.stay_awake = self._gathering.stay_awake
        self._unflushed: list[tuple[str, Callable[[Answer], None], Answer]] = []  # each with its source and answer
        self._flush_timer: asyncio.TimerHandle | None = None
        self._flush_wanted = False  # for the requests that are still gathering
        self._latest_request: dict[str, float] = {}  # by peer
        self._logs = LogIntake()
        self._expiry: asyncio.TimerHandle | None = None

    def take(self, export: Export, hurry: bool = False) -> None:
        """Queue a request for the next group. It gets its answer once it is saved.

        Answers come in the order of taking. `hurry` is for a sender that can do nothing until then.
        Raises Overloaded, and then there is no answer.
        """
        try:
            self._hold(len(export.data))
        except Overloaded:
            metrics.REQUESTS[export.source, "overloaded"] += 1
            raise
        self._gathering.add(export, len(export.data), hurry)

    def answer_soon(self) -> None:
        """A patient sender now waits for the answers to all that it has sent."""
        self._flush_wanted = True
        self._flush()

    async def _take_group(self, group: list[Export]) -> None:
        patient = all(export.patient for export in group)
        for export, answer in zip(group, await self._commit(group, patient), strict=True):
            self._pending -= len(export.data)
            self._unflushed.append((export.source, export.answer, answer))
            patient = patient and not isinstance(answer, Unavailable)
        if not patient or self._flush_wanted:
            self._flush_wanted = self._flush_wanted and self._gathering.waiting
            self._flush()
        elif not self._flush_timer:
            self._flush_timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, self._flush)

    def _flush(self) -> None:
        """Save all that the host has been given, and answer for it."""
        if self._flush_timer:
            self._flush_timer.cancel()
        requests, self._unflushed, self._flush_timer = self._unflushed, [], None
        try:
            self.host.flush()
        except Unavailable as error:
            requests = [(source, give, error) for source, give, _ in requests]
        for source, give, answer in requests:
            metrics.REQUESTS[source, _outcome(answer)] += 1
            try:
                give(answer)
            except Exception:  # the others still need theirs
                log.exception("a fault in spanwatch itself")

    async def _commit(self, group: list[Export], patient: bool) -> list[Answer]:
        try:
            self._admit()
            now = clock.now()
            decoded = [self._decode(export, now) for export in group]
            pairs = zip(group, decoded, strict=True)
            requests = [(export.source, read.steps) for export, read in pairs if isinstance(read, Decoded)]
            await self._submit(requests, self.host.submit_unflushed if patient else self.host.submit)
        except Unavailable as error:
            return [error] * len(group)
        except Exception as error:
            log.exception("a fault in spanwatch itself")
            return [Unavailable(f"a fault in spanwatch itself: {type(error).__name__}")] * len(group)
        return list(map(self._answer, group, decoded))

    def _decode(self, export: Export, now: float) -> Decoded | Undecodable:
        intake = self.host.context.intake
        try:
            return (intake.json if export.is_json else intake.protobuf)(export.data, now)
        except Undecodable as error:
            return error

    def _answer(self, export: Export, decoded: Decoded | Undecodable) -> Answer:
        if isinstance(decoded, Undecodable):
            self.host.set_aside(export.source, export.peer, str(decoded))
            return decoded
        _span_counter(export.source).inc(len(decoded.steps))
        if not decoded.rejected:
            return ALL_TAKEN
        self.host.set_aside(export.source, export.peer, decoded.reason, decoded.rejected)
        response = ExportTraceServiceResponse()
        response.partial_success.rejected_spans = decoded.rejected
        response.partial_success.error_message = decoded.reason
        return response

    async def _submit(self, requests: list[tuple[str, list[Step]]], submit: Submit) -> None:
        """Takes each request's source and steps."""
        try:
            if together := [step for _, steps in requests for step in steps]:
                await submit(together)
        except UNSTORABLE:
            for source, steps in requests:
                steps[:] = storable(self.host, source, steps)
            await submit([step for _, steps in requests for step in steps])

    def _admit(self) -> None:
        if problem := self.host.problem():
            raise Unavailable(problem)

    def _hold(self, size: int, held: int = 0) -> None:
        """Bounds the memory of the requests in progress. One alone always fits."""
        if self._pending > held and self._pending + size > self.host.settings.limits.pending_bytes:
            self.host.context.limits_hit["pending_bytes"] += 1
            raise Overloaded("more requests are in progress than limits.pending_bytes allows")
        self._pending += size

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """For a request that is still being read: it says what it holds as that grows."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._hold(size, held)
            held += size

        try:
            yield hold
        finally:
            self._pending -= held

    async def traces(self, source: str, peer: str, data: bytes, is_json: bool) -> Message:
        """`take`, for a caller that has a task of its own."""
        answered: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()

        def set_answer(answer: Answer) -> None:
            if not answered.cancelled():
                answered.set_result(answer)

        self.take(Export(source, peer, data, is_json, set_answer), self._is_pressed(peer))
        answer = await answered
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _is_pressed(self, peer: str) -> bool:
        """Whether a sender may have more to send once it has its answer. Only one that is known to pause can wait."""
        now, latest = time.monotonic(), self._latest_request.get(peer)
        if len(self._latest_request) >= MOST_PEERS:
            self._latest_request.clear()
        self._latest_request[peer] = now
        return latest is None or now - latest < BACK_TO_BACK_SECONDS

    async def logs(self, source: str, peer: str, data: bytes, is_json: bool) -> Message:
        """Records that are dropped are not reported as rejected, or exporters would log a warning for each request."""
        context = self.host.context
        try:
            self._admit()
            with self.holding() as hold:
                hold(len(data))
                decoded = self._logs.decode(context.intake, data, is_json, clock.now())
                await self._submit([(source, decoded.steps)], self.host.submit)
        except (Undecodable, Unavailable) as error:
            metrics.REQUESTS[source, _outcome(error)] += 1
            if isinstance(error, Undecodable):
                self.host.set_aside(source, peer, str(error))
            raise
        metrics.REQUESTS[source, "ok"] += 1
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


def _outcome(answer: Answer) -> str:
    if not isinstance(answer, Exception):
        return "ok"
    if isinstance(answer, Undecodable):
        return "undecodable"
    return "overloaded" if isinstance(answer, Overloaded) else "unavailable"
