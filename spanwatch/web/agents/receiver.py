"""What OTLP over HTTP, over gRPC and on agents' streams share.

Small requests that come close together are saved together. Large ones are read piece by piece, and take turns.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from math import inf
from typing import NamedTuple

from aiohttp import web
from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from spanwatch.common import clock
from spanwatch.engine.engine import by_end
from spanwatch.intake.otlp import Decoded, Undecodable
from spanwatch.intake.otlp.logs import LogIntake
from spanwatch.intake.otlp.pieces import pieces_of
from spanwatch.protocol.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.host import Host, Overloaded, Unavailable, Unsaved
from spanwatch.streams.storable import UNSTORABLE, storable

log = logging.getLogger(__name__)

ENOUGH_REQUESTS = 20  # a larger group would be little cheaper, so the wait is shorter where they come faster
GROUP_BYTES = 128 * 1024  # a group holds up the event loop
BACK_TO_BACK_SECONDS = 0.25  # a connection whose requests come this close would be held back by waiting for others
FLUSH_SECONDS = 1.0  # how long the spans of patient senders may stay unsaved
MOST_PEERS = 50_000
SLICE_STEPS = 512  # of a large request, which the host takes at once

# Takes the source, the peer's address and port, the body and whether that is JSON. Raises Undecodable or Unavailable.
Receive = Callable[[str, str, bytes, bool], Awaitable[Message]]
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


class Gathering:
    """One group at a time, in the order of arrival. A request that comes after a pause does not wait.

    A process that wakes for one span spends most of its time on waking and on refilling the processor's caches.
    """

    def __init__(self, deal_with: Callable[[list[Export]], Awaitable[None]], seconds: float) -> None:
        """At most `seconds` pass from one group to the next."""
        self._deal_with, self._seconds = deal_with, seconds
        self.waiting: deque[Export] = deque()
        self._bytes = 0
        self._added = self._dealt = 0  # requests
        self._progress = asyncio.Condition()
        self._worker: asyncio.Task[None] | None = None
        self._due = asyncio.Event()

    async def add(self, request: Export, hurry: bool) -> None:
        """Once a group is full, each sender adds one request and waits. So none is far ahead of the others."""
        self.waiting.append(request)
        self._bytes += len(request.data)
        self._added += 1
        if not self._worker:
            self._worker = asyncio.create_task(self._work())
        if self._bytes >= GROUP_BYTES:
            await self.catch_up()
        elif hurry:
            self._due.set()

    async def catch_up(self) -> None:
        """Returns once all that has been added is dealt with."""
        added = self._added
        if self.waiting:
            self._due.set()
        async with self._progress:
            await self._progress.wait_for(lambda: self._dealt >= added)

    async def _work(self) -> None:
        began, loop = -inf, asyncio.get_running_loop()
        try:
            while self.waiting:
                previous, began = began, time.monotonic()
                group = self._next_group()
                await self._deal_with(group)
                self._dealt += len(group)
                async with self._progress:
                    self._progress.notify_all()
                seconds = min(self._seconds, (began - previous) * ENOUGH_REQUESTS / len(group))
                timer = loop.call_later(began + seconds - time.monotonic(), self._due.set)
                await (asyncio.sleep(0) if self._due.is_set() else self._due.wait())
                timer.cancel()
        finally:
            self._worker = None
            self._due.clear()

    def _next_group(self) -> list[Export]:
        group, enough = [], self._bytes - GROUP_BYTES
        while self.waiting and self._bytes > enough:
            group.append(self.waiting.popleft())
            self._bytes -= len(group[-1].data)
        if not self.waiting:
            self._due.clear()
        return group


class Receiver:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._pending = 0  # bytes of requests in progress
        self._gathering = Gathering(lambda group: self._settle(group, self._commit(group)), host.gather_seconds)
        self._unflushed: list[tuple[str, Callable[[Answer], None], Answer]] = []  # each with its source and answer
        self._flush_timer: asyncio.TimerHandle | None = None
        self._flush_wanted = False  # for the requests that are still gathering
        self._latest_request: dict[str, float] = {}  # by peer
        self._logs = LogIntake()
        self._expiry: asyncio.TimerHandle | None = None

    async def take(self, export: Export, hurry: bool = False) -> None:
        """Returns when its sender may give the next. It gets its answer once it is saved.

        A sender's answers come in the order of taking. `hurry` is for one that can do nothing until then.
        Raises Overloaded, and then there is no answer.
        """
        try:
            self._hold(len(export.data))
        except Overloaded:
            metrics.REQUESTS[export.source, "overloaded"] += 1
            raise
        if len(export.data) <= GROUP_BYTES:
            await self._gathering.add(export, hurry)
        else:  # it is finished even if its sender gives up, which might else never get it through
            await asyncio.shield(self._settle([export], self._commit_large(export)))

    def answer_soon(self) -> None:
        """A patient sender now waits for the answers to all that it has sent."""
        self._flush_wanted = True
        self._flush()

    async def _settle(self, group: list[Export], commit: Awaitable[list[Decoded | Undecodable]]) -> None:
        answers: list[Answer]
        try:
            answers = list(map(self._answer, group, await commit))
        except Unavailable as error:
            answers = [error] * len(group)
        except Exception as error:
            log.exception("a fault in spanwatch itself")
            answers = [Unavailable(f"a fault in spanwatch itself: {type(error).__name__}")] * len(group)
        patient = all(export.patient for export in group)
        for export, answer in zip(group, answers, strict=True):
            self._pending -= len(export.data)
            self._unflushed.append((export.source, export.answer, answer))
            patient = patient and not isinstance(answer, Unavailable)
        if not patient or self._flush_wanted:
            self._flush_wanted = self._flush_wanted and bool(self._gathering.waiting)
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

    async def _commit(self, group: list[Export]) -> list[Decoded | Undecodable]:
        now = clock.now()
        decoded = [self._decode(export, now) for export in group]
        pairs = zip(group, decoded, strict=True)
        await self._submit([(export.source, read.steps) for export, read in pairs if isinstance(read, Decoded)])
        return decoded

    async def _commit_large(self, export: Export) -> list[Decoded | Undecodable]:
        await self._gathering.catch_up()  # with what its sender sent before
        try:
            whole = await self.host.decode(export.data, export.is_json, clock.now())
        except Undecodable as error:
            return [error]
        # Exporters group spans by scope, and detectors need them in the order in which they ended.
        steps, whole.steps, unsaved = sorted(whole.steps, key=by_end), [], None
        async for at in self.host.turns.share(range(0, len(steps), SLICE_STEPS)):
            some, now = steps[at : at + SLICE_STEPS], clock.now()
            for step in some:
                step.arrival = now  # the time that it has waited here is no silence of its run
            try:
                await self._submit([(export.source, some)])
            except Unsaved as error:  # the rest is watched too
                unsaved = error
            whole.steps += some
        if unsaved:
            raise unsaved
        return [whole]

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

    async def _submit(self, requests: list[tuple[str, list[Step]]]) -> None:
        """Takes each request's source and steps."""
        try:
            if together := [step for _, steps in requests for step in steps]:
                await self.host.submit(together)
        except UNSTORABLE:
            for source, steps in requests:
                steps[:] = storable(self.host, source, steps)
            await self.host.submit([step for _, steps in requests for step in steps])

    def _hold(self, size: int, held: int = 0) -> None:
        """Bounds the memory of the requests in progress. One alone always fits.

        Each must leave as much room as it takes, so that large ones cannot crowd out small ones.
        """
        others, own = self._pending - held, held + size
        if others and others + 2 * own > self.host.settings.limits.pending_bytes:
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

        await self.take(Export(source, peer, data, is_json, set_answer), self._is_pressed(peer))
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
        try:
            with self.holding() as hold:
                hold(len(data))
                async for piece in self.host.turns.share(pieces_of(data, is_json, logs=True)):
                    await self._take_logs(source, piece, is_json)
        except (Undecodable, Unavailable) as error:
            metrics.REQUESTS[source, _outcome(error)] += 1
            if isinstance(error, Undecodable):
                self.host.set_aside(source, peer, str(error))
            raise
        metrics.REQUESTS[source, "ok"] += 1
        return ExportLogsServiceResponse()

    async def _take_logs(self, source: str, data: bytes, is_json: bool) -> None:
        context = self.host.context
        decoded = self._logs.decode(context.intake, data, is_json, clock.now())
        await self._submit([(source, decoded.steps)])
        self.host.flush()
        context.limits_hit["waiting_logs"] += self._logs.accept(decoded, clock.now())
        self._expire_prompts()
        metrics.LOG_RECORDS.labels("read").inc(decoded.read)
        metrics.LOG_RECORDS.labels("dropped").inc(decoded.dropped)

    async def drop_metrics(self, source: str, peer: str, data: bytes, is_json: bool) -> Message:
        metrics.DROPPED_METRICS.inc()
        return ExportMetricsServiceResponse()

    def _expire_prompts(self) -> None:
        """On a timer too, so that content does not outstay its time when no more logs come."""
        if self._expiry:
            self._expiry.cancel()
        if seconds := self._logs.expire(clock.now()):
            self._expiry = asyncio.get_running_loop().call_later(seconds, self._expire_prompts)


RECEIVER = web.AppKey("receiver", Receiver)


def _outcome(answer: Answer) -> str:
    if not isinstance(answer, Exception):
        return "ok"
    if isinstance(answer, Undecodable):
        return "undecodable"
    return "overloaded" if isinstance(answer, Overloaded) else "unavailable"
