"""Kafka as the way to the server, and an ordinary span exporter on top of it."""

import asyncio
import logging
import os
import ssl
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

try:
    from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
    from aiokafka.errors import MessageSizeTooLargeError, TopicAuthorizationFailedError
except ImportError:
    raise ImportError("Kafka needs aiokafka: install spanwatch-agent[kafka]") from None

from spanwatch.agent.transport.base import TIMEOUT, Cargo, Rejected, Sasl, Unavailable, after_fork, start_thread
from spanwatch.agent.transport.encoding import Encoder, Ended, in_batches
from spanwatch.agent.transport.listener import Listener
from spanwatch.agent.transport.oauth import OAuthLogin
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.agent.transport.waiting import Waiting
from spanwatch.protocol.flag import KAFKA_SETTLE_SECONDS
from spanwatch.recording.parts import key_of_part
from spanwatch.spans.extractors import Extractor
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.own_phrases import GivenPhrases
from spanwatch.spans.privacy import Redactor

log = logging.getLogger("spanwatch")

SIGNAL_LIFE = 3600
CLOCK_SLACK = 300  # by which our clock may be ahead of the one that stamped a record
RETRY_SECONDS, UNREADABLE_RETRY_SECONDS = 2.0, 30.0
CATCH_UP_POLL_SECONDS = 0.1
SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def client_options(bootstrap: str, tls: ssl.SSLContext | bool | None, sasl: Sasl | None) -> dict[str, Any]:
    """aiokafka's arguments."""
    servers = [server.strip() for server in bootstrap.strip().removeprefix("kafka://").rstrip("/").split(",")]
    if any("@" in server for server in servers):
        raise ValueError("give Kafka credentials as sasl=(mechanism, username, password), not in the address")
    for server in servers:
        host, _, port = server.rpartition(":")
        if not server or "/" in server or (host and not port.isdecimal() and not port.endswith("]")):
            raise ValueError(f"a Kafka address is HOST:PORT, or several with commas, not {bootstrap!r}")
    options: dict[str, Any] = {"bootstrap_servers": servers, "request_timeout_ms": int(TIMEOUT * 1000)}
    options["security_protocol"] = ("SASL_" if sasl else "") + ("SSL" if tls else "PLAINTEXT")
    if tls:
        options["ssl_context"] = ssl.create_default_context() if tls is True else tls
    return options | (_login(sasl) if sasl else {})


def _login(sasl: Sasl) -> dict[str, Any]:
    given: list[Any] = [*sasl, None, None]
    mechanism, first, second = str(given[0]).upper(), given[1], given[2]
    if mechanism == "OAUTHBEARER" and callable(first) and not isinstance(second, str):
        return {"sasl_mechanism": mechanism, "sasl_oauth_token_provider": OAuthLogin(first, second)}
    if mechanism in SASL_MECHANISMS and len(sasl) == 3:
        return {"sasl_mechanism": mechanism, "sasl_plain_username": first, "sasl_plain_password": second}
    raise ValueError(
        f"sasl is (mechanism, username, password), with one of {', '.join(SASL_MECHANISMS)}, "
        'or ("OAUTHBEARER", a function that returns a token), with a dict of extensions after it if need be'
    )


class _Loop(asyncio.SelectorEventLoop):
    """Looks names up on its own thread: Python shuts thread pools down before the last spans are flushed."""

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        async def inline() -> Any:
            return func(*args)

        return self.create_task(inline())


class KafkaClient:
    """Runs aiokafka on an event loop of its own, apart from the agent's."""

    pace = 0.02  # a broker answers at once however far behind the server is, and small records cost that most

    def __init__(self, options: dict[str, Any], topic: str, prefix: str) -> None:
        self._options, self._topic, self._prefix = options, topic, prefix
        self._key = os.urandom(8).hex().encode()  # one partition for this process keeps its spans in order
        self._producer: Any = None
        self._producing = asyncio.Lock()
        self._refreshed = asyncio.Event()
        self._closed = False
        self._loop = _Loop()
        start_thread("kafka", self._serve)

    def _serve(self) -> None:
        # aiokafka logs each failed attempt to connect. We say it once; the user's own clients log as ever.
        ours = threading.get_ident()
        for name in list(logging.root.manager.loggerDict):
            if name.partition(".")[0] == "aiokafka":
                logging.getLogger(name).addFilter(lambda record: record.thread != ours or self._loop.is_closed())
        self._loop.run_forever()
        self._loop.close()

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        if self._closed:
            work.close()
            raise Unavailable("the connection is closed")
        try:
            asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except CancelledError:
            raise Unavailable("the connection is closed") from None

    def send(self, cargo: Cargo, body: bytes, trace_id: str = "") -> None:
        topic = self._topic if cargo == "traces" else f"{self._prefix}.{cargo}"
        key = key_of_part(trace_id) if cargo == "recordings" else trace_id.encode() or self._key
        self._call(self._produce(topic, key, body))

    async def _produce(self, topic: str, key: bytes, value: bytes) -> None:
        async with self._producing:
            try:
                async with asyncio.timeout(TIMEOUT):
                    if self._producer is None:
                        self._producer = AIOKafkaProducer(**self._options, acks="all")
                        await self._producer.start()
                    await self._producer.send_and_wait(topic, value, key)
            except MessageSizeTooLargeError as error:
                raise Rejected(str(error)) from None
            except Exception as error:
                await self._stop_producer()
                raise Unavailable(f"{topic}: {str(error) or 'no answer, or no such topic'}") from None

    async def _stop_producer(self) -> None:
        producer, self._producer = self._producer, None
        if producer:
            await _stop(producer, producer.client)

    def listen(self, listener: Listener) -> None:
        self._call(self._listen(listener))

    async def _listen(self, listener: Listener) -> None:
        """Each topic has a consumer of its own, so that signals still come if another is missing or forbidden."""
        self._refreshed.clear()
        start = asyncio.create_task
        endings = {start(self._read_signals(listener)), start(self._refreshed.wait())}
        others = {start(_keep_reading(partial(self._read_refusals, listener), lambda: listener.adopt(RefusalList())))}
        if recorder := listener.recorder:
            caught_up = partial(recorder.connected, KAFKA_SETTLE_SECONDS)
            flags = partial(self._read, "flags", _an_hour_ago, lambda _, value, __: recorder.hear(value), caught_up)
            others.add(start(_keep_reading(flags, partial(recorder.connected, None))))
        try:
            for task in (await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            await _cancel(endings | others)

    async def _read_signals(self, listener: Listener) -> None:
        """While all runs began here, nothing older and no other trace can concern them."""
        holdings, shared = listener.holdings, listener.holdings.shared

        def since() -> float | None:
            earliest = 0.0 if shared else holdings.earliest()
            return None if earliest is None else max(earliest - CLOCK_SLACK, _an_hour_ago())

        def take(key: str, value: bytes, age: float) -> None:
            if shared or not key or holdings.under(key):
                listener.hear(value)

        await self._read("signals", since, take, partial(listener.caught_up, shared))

    async def _read_refusals(self, listener: Listener) -> None:
        refusals = RefusalList()
        await self._read("refusals", lambda: 0.0, refusals.put, partial(listener.adopt, refusals))

    async def _read(
        self,
        name: str,
        since: Callable[[], float | None],
        take: Callable[[str, bytes, float], None],
        caught_up: Callable[[], None],
    ) -> None:
        """`since` gives the time to begin at, or None for the end. `take` gets a record's key, value and age."""
        topic = f"{self._prefix}.{name}"
        unreadable = Unavailable(f"the topic {topic} is missing, or we lack the right to read it")
        consumer = AIOKafkaConsumer(**self._options, auto_offset_reset="earliest", metadata_max_age_ms=30_000)

        async def read(timeout: float) -> None:
            for partition, records in (await consumer.getmany(timeout_ms=int(timeout * 1000))).items():
                for record in records:
                    # Only what is from before we came is aged, since that takes our own clock.
                    age = max(0.0, time.time() - record.timestamp / 1000) * (record.offset < ends.get(partition, 0))
                    take((record.key or b"").decode(errors="replace"), record.value or b"", age)

        try:
            async with asyncio.timeout(TIMEOUT):
                await consumer.start()
                # All are listed, because to ask for one by name may create it with the broker's defaults.
                if topic not in await consumer.topics():
                    raise unreadable
                consumer.subscribe([topic])
                await Waiting(consumer.assignment, TIMEOUT).wait()
                ends, firsts = await consumer.end_offsets(list(consumer.assignment())), {}
                if (start := since()) is not None:  # only now, so that any run that it leaves out begins after the ends
                    firsts = await consumer.offsets_for_times(dict.fromkeys(ends, int(start * 1000)))
                for partition, end in ends.items():
                    consumer.seek(partition, min(first.offset, end) if (first := firsts.get(partition)) else end)
            for partition, end in ends.items():
                while await consumer.position(partition) < end:
                    await read(CATCH_UP_POLL_SECONDS)
            caught_up()
            while True:
                await read(TIMEOUT)
        except TopicAuthorizationFailedError:
            raise unreadable from None
        finally:
            await _stop(consumer, consumer._client)

    def rest(self) -> None:
        """The producer is the only way out."""

    def refresh(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._refreshed.set)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)

    async def _close(self) -> None:
        await self._stop_producer()
        await _cancel(asyncio.all_tasks() - {asyncio.current_task()})


async def _keep_reading(read: Callable[[], Awaitable[None]], do_without: Callable[[], None]) -> NoReturn:
    level = logging.INFO
    while True:
        try:
            await read()
        except Unavailable as error:
            log.log(level, "%s, so we do without it", error)
            level = logging.DEBUG
            do_without()
            await asyncio.sleep(UNREADABLE_RETRY_SECONDS)
        except Exception:  # the broker is away, as the reader of signals says
            await asyncio.sleep(RETRY_SECONDS)


async def _cancel(tasks: set[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=1)


def _an_hour_ago() -> float:
    return time.time() - SIGNAL_LIFE


async def _stop(user: Any, client: Any) -> None:
    """Stop a producer or consumer without waiting for a broker that may be gone."""
    try:
        await asyncio.wait_for(user.stop(), 0.5)
    except (Exception, asyncio.CancelledError):
        await client.close()


class KafkaSpanExporter(SpanExporter):
    """Writes OTLP to Kafka as the Collector does, with content reduced to fingerprints unless `content` is set."""

    def __init__(
        self,
        bootstrap: str,
        *,
        topic: str = "otlp_spans",
        tls: ssl.SSLContext | bool | None = None,
        sasl: Sasl | None = None,
        content: bool = False,
        mapping: Mapping | None = None,
        extractors: Iterable[Extractor] = (),
        phrases: GivenPhrases = None,
    ) -> None:
        self._open = partial(KafkaClient, client_options(bootstrap, tls, sasl), topic, "")
        self._transport: KafkaClient | None = self._open()
        self._encoder = None if content else Encoder(Redactor(mapping, extractors, phrases))
        self._outage = Outage(bootstrap)
        after_fork(self._forget_parent)

    def _forget_parent(self) -> None:
        self._inherited = vars(self).copy()  # finalizers must not touch the parent's connections
        self._transport = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        transport = self._transport = self._transport or self._open()
        ended: list[Ended] = [(span, {}) for span in spans]
        try:
            for batch in self._encoder.encode(ended) if self._encoder else in_batches(spans, encode_spans):
                if batch.request:
                    transport.send("traces", batch.request)
        except Unavailable as error:
            self._outage.failed("spans", error)
            return SpanExportResult.FAILURE
        self._outage.worked("spans")
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True  # `export` returns only once the broker has the spans

    def shutdown(self) -> None:
        if self._transport:
            self._transport.close()
