"""Kafka as the way to the server, and an ordinary span exporter on top of it."""

import asyncio
import logging
import os
import ssl
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from spanwatch.agent.transport.base import TIMEOUT, FlagListener, Listener, Rejected, Sasl, Unavailable
from spanwatch.agent.transport.encoding import Encoder
from spanwatch.agent.transport.forks import after_fork
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.protocol.flag import KAFKA_SETTLE_SECONDS
from spanwatch.recording.parts import key_of_part
from spanwatch.spans.extractors import Extractor
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.own_phrases import GivenPhrases
from spanwatch.spans.privacy import Redactor

log = logging.getLogger("spanwatch")

SIGNAL_LIFE = 3600
CLOCK_SLACK = 300  # by which our clock may be ahead of the one that stamped a record
REFUSALS_RETRY_SECONDS = 30.0
FLAGS_RETRY_SECONDS = 2.0
CATCH_UP_POLL_SECONDS = 0.1
SASL_MECHANISMS = ("PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512")


def client_options(bootstrap: str, tls: ssl.SSLContext | bool | None, sasl: Sasl | None) -> dict[str, Any]:
    """aiokafka's arguments."""
    try:
        import aiokafka  # noqa: F401 (here, so that it is missed at once, and HTTP users never load it)
    except ImportError:
        raise ImportError("Kafka needs aiokafka: install spanwatch-agent[kafka]") from None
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
    from spanwatch.agent.transport.oauth import OAuthLogin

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


class KafkaTransport:
    """Runs aiokafka on an event loop of its own, apart from the agent's."""

    pace = 0.02  # a broker answers at once however far behind the server is, and small records cost that most

    def __init__(self, options: dict[str, Any], topic: str, prefix: str) -> None:
        self._options = options
        self._topic = topic
        self._prefix = prefix
        self._key = os.urandom(8).hex().encode()  # one partition for this process keeps its spans in order
        self._producer: Any = None
        self._connecting = asyncio.Lock()
        self._refreshed = asyncio.Event()
        self._closed = False
        self._loop = _Loop()
        threading.Thread(target=self._serve, name="spanwatch-kafka", daemon=True).start()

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

    def send_spans(self, request: bytes) -> None:
        self._call(self._produce(self._topic, self._key, request))

    def send_receipt(self, trace_id: str, receipt: bytes) -> None:
        self._call(self._produce(f"{self._prefix}.receipts", trace_id.encode(), receipt))

    def send_recording(self, trace_id: str, part: bytes) -> None:
        self._call(self._produce(f"{self._prefix}.recordings", key_of_part(trace_id), part))

    async def _produce(self, topic: str, key: bytes, value: bytes) -> None:
        from aiokafka import AIOKafkaProducer
        from aiokafka.errors import MessageSizeTooLargeError

        async with self._connecting:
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
        others = [asyncio.create_task(self._follow_refusals(listener))]
        if listener.flags:
            others.append(asyncio.create_task(self._follow_flags(listener.flags)))
        try:
            if not listener.runs.shared:
                await self._read_own_signals(listener)
            await self._read_recent("signals", _an_hour_ago, listener.ready, listener.hear)
        finally:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=1)

    async def _read_own_signals(self, listener: Listener) -> None:
        """Until the runs become shared. While all began here, nothing older and no other trace can concern them."""
        runs = listener.runs

        def since() -> float | None:
            earliest = runs.earliest()
            return None if earliest is None else max(earliest - CLOCK_SLACK, _an_hour_ago())

        def ready() -> None:
            if not runs.shared:
                listener.ready()

        def wanted(key: bytes) -> bool:
            return bool(runs.under(key.decode(errors="replace")))

        reading = asyncio.create_task(self._read_recent("signals", since, ready, listener.hear, wanted))
        reading.add_done_callback(lambda _: self._refreshed.set())
        try:
            while not (runs.shared or reading.done()):
                await self._refreshed.wait()
                self._refreshed.clear()
            if reading.done():
                reading.result()
        finally:
            reading.cancel()

    async def _follow_flags(self, listener: FlagListener) -> None:
        """On a consumer of its own too. It begins an hour back, so a failure only delays a flag."""
        from aiokafka.errors import TopicAuthorizationFailedError

        ready = partial(listener.connected, KAFKA_SETTLE_SECONDS)
        while True:
            try:
                await self._read_recent("flags", _an_hour_ago, ready, listener.hear)
            except (Unavailable, TopicAuthorizationFailedError):
                listener.connected(None)
                await asyncio.sleep(REFUSALS_RETRY_SECONDS)
            except Exception:  # the broker is away, as the reader of signals says
                await asyncio.sleep(FLAGS_RETRY_SECONDS)

    async def _follow_refusals(self, listener: Listener) -> None:
        """On a consumer of its own, so that signals still come if this topic is missing or forbidden."""
        level = logging.INFO
        while True:
            try:
                await self._read_refusals(listener)
            except Unavailable as error:
                log.log(level, "%s, so runs over a budget are stopped only after their first call", error)
                level = logging.DEBUG
            except Exception:  # the broker is away, as the reader of signals says
                log.debug("cannot read the refusal list", exc_info=True)
            listener.adopt(RefusalList())
            await asyncio.sleep(REFUSALS_RETRY_SECONDS)

    async def _read_refusals(self, listener: Listener) -> None:
        from aiokafka import AIOKafkaConsumer, TopicPartition
        from aiokafka.errors import TopicAuthorizationFailedError

        partition, refusals = TopicPartition(f"{self._prefix}.refusals", 0), RefusalList()
        unreadable = Unavailable(f"the topic {partition.topic} is missing, or we lack the right to read it")
        consumer = AIOKafkaConsumer(**self._options, auto_offset_reset="earliest")
        try:
            async with asyncio.timeout(TIMEOUT):
                await consumer.start()
                # All are listed, because to ask for one by name may create it with the broker's defaults.
                if partition.topic not in await consumer.topics():
                    raise unreadable
                consumer.assign([partition])
                end = (await consumer.end_offsets([partition]))[partition]
            while True:
                if await consumer.position(partition) >= end:
                    listener.adopt(refusals)
                for record in (await consumer.getmany(timeout_ms=int(TIMEOUT * 1000))).get(partition, ()):
                    # Only our own clock can tell whether a lease from before we came is that of a server long gone.
                    age = max(0.0, time.time() - record.timestamp / 1000) if record.offset < end else 0.0
                    refusals.put((record.key or b"").decode(errors="replace"), record.value, age)
        except TopicAuthorizationFailedError:
            raise unreadable from None
        finally:
            await _stop(consumer, consumer._client)

    async def _read_recent(
        self,
        name: str,
        since: Callable[[], float | None],
        ready: Callable[[], None],
        hear: Callable[[bytes], None],
        wanted: Callable[[bytes], bool] = lambda key: True,
    ) -> None:
        """`since` gives the time to begin at, or None for the end. `ready` is called once the end has been reached."""
        from aiokafka import AIOKafkaConsumer

        async def read(timeout: float) -> None:
            for records in (await consumer.getmany(timeout_ms=int(timeout * 1000))).values():
                for record in records:
                    if not record.key or wanted(record.key):
                        hear(record.value or b"")

        topic = f"{self._prefix}.{name}"
        consumer = AIOKafkaConsumer(topic, **self._options, auto_offset_reset="earliest", metadata_max_age_ms=30_000)
        try:
            async with asyncio.timeout(TIMEOUT):
                await consumer.start()
                if not (partitions := list(consumer.assignment())):
                    raise Unavailable(f"there is no topic {topic}")
                ends = await consumer.end_offsets(partitions)
                firsts = {}
                if start := since():  # asked only now, so that any run that it leaves out begins after the ends
                    firsts = await consumer.offsets_for_times(dict.fromkeys(partitions, int(start * 1000)))
                for partition, end in ends.items():
                    consumer.seek(partition, min(first.offset, end) if (first := firsts.get(partition)) else end)
            for partition, end in ends.items():
                while await consumer.position(partition) < end:
                    await read(CATCH_UP_POLL_SECONDS)
            ready()
            while True:
                await read(TIMEOUT)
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
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=1)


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
        self._open = partial(KafkaTransport, client_options(bootstrap, tls, sasl), topic, "")
        self._transport: KafkaTransport | None = self._open()
        self._inherited: list[object] = []
        self._encoder = Encoder(None if content else Redactor(mapping, extractors, phrases))
        self._failing = False
        after_fork(self._forget_parent)

    def _forget_parent(self) -> None:
        self._inherited.append(self._transport)  # finalizers must not touch the parent's connections
        self._transport = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        transport = self._transport = self._transport or self._open()
        try:
            for batch in self._encoder.encode([(span, {}) for span in spans]):
                transport.send_spans(batch.request)
        except (Unavailable, Rejected) as error:
            if not self._failing:
                log.warning("cannot write spans to Kafka: %s", error)
            self._failing = True
            return SpanExportResult.FAILURE
        self._failing = False
        return SpanExportResult.SUCCESS

    def force_flush(self, timeout_millis: int = 30000) -> bool:
        return True  # `export` returns only once the broker has the spans

    def shutdown(self) -> None:
        if self._transport:
            self._transport.close()
