"""The Kafka host: one worker of any number."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

import msgspec
from aiokafka import AIOKafkaProducer
from aiokafka.errors import ClusterAuthorizationFailedError, KafkaError
from faust.types import TP

from spanwatch.engine.context import Context
from spanwatch.engine.observation import observations_of
from spanwatch.errors import UserError
from spanwatch.records import AnyRecord, Command, Erasure, Receipt, Signal, Verdict
from spanwatch.settings import Settings
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.host import DEAD_LETTERS, DeadLetter, Host, Unavailable
from spanwatch.streams.kafka import setup
from spanwatch.streams.kafka.client import client_options
from spanwatch.streams.kafka.control import CONTROL, Control
from spanwatch.streams.kafka.intake import KafkaIntake
from spanwatch.streams.kafka.outbound import Outbound, OutgoingRecord, produce, step_messages
from spanwatch.streams.kafka.partitions import AlertsPartition, Partition, RunPartition, Wiring
from spanwatch.streams.kafka.sequencer import BEHIND_SECONDS
from spanwatch.streams.kafka.stages import Restart, Stages
from spanwatch.streams.kafka.tail import Tail, tail
from spanwatch.streams.kafka.topics import (
    DEAD_LETTER,
    OBSERVATIONS,
    PEOPLE,
    RECORDS,
    STEPS,
    THRESHOLD,
    Observations,
    Steps,
    Topics,
)
from spanwatch.streams.kafka.watermark import Watermark
from spanwatch.streams.watchdog import Watchdog

log = logging.getLogger(__name__)

P = TypeVar("P", bound=Partition)

WRITE_SECONDS = 5  # within an exporter's 10 s, so that it hears the 503
STALLED_SECONDS = 40  # a rebalance may wait 20 s for a worker
RESTARTS = 5  # in a row, with no progress between them


class KafkaHost(Host):
    def __init__(self, settings: Settings, watchdog: Watchdog) -> None:
        super().__init__(Context(settings, time.time), watchdog)
        self._topics = Topics(settings.kafka)
        self._options = client_options(settings.kafka)
        self._owned: dict[TP, Partition] = {}
        self._stages: Stages | None = None
        self._control: Control | None = None
        self._away = False  # the cluster does not answer
        self._commands_read = -1
        # Faust logs each step of a rebalance, and a traceback for a crash that we report in one line.
        for name in ("faust", "mode", "spanwatch.streams.kafka.driver"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    async def run(self, started: Callable[[], None]) -> None:
        kafka, topics = self.settings.kafka, self._topics
        async with AsyncExitStack() as stack:
            try:
                admin = await stack.enter_async_context(setup.connect(kafka, kafka.wait_seconds))
                if created := await setup.ensure_topics(admin, kafka, kafka.create_topics):
                    log.info("created the topics %s", ", ".join(topic.name for topic in created))
                await setup.start_at_latest(admin, kafka)
                self._wiring = Wiring(self, topics, await self._outbound(stack), await self._outbound(stack))
                await produce(self._wiring.urgent.producer, [self._tick_message(0, 0.0)])  # may we write?
                notices = (topics.signals, topics.commands, topics.thresholds, topics.dead_letters)
                source = await stack.enter_async_context(tail(self._options, *notices))
                await self._catch_up(source)
            except ClusterAuthorizationFailedError as error:  # what a producer gets that may write to no topic
                raise setup.missing_right(error, "write to the topics", f"{kafka.prefix}.*") from None
            except setup.REFUSALS as error:
                raise setup.missing_right(error, "use") from None
            except KafkaError as error:
                raise UserError(f"Kafka at {kafka.bootstrap} failed while we were starting: {error!r}") from None
            await self._work(admin, source, started)

    async def _outbound(self, stack: AsyncExitStack) -> Outbound:
        producer = AIOKafkaProducer(**self._options, enable_idempotence=True, max_batch_size=2**19)

        async def stop() -> None:
            await asyncio.wait([asyncio.create_task(producer.stop())], timeout=2)

        stack.push_async_callback(stop)
        await producer.start()
        return Outbound(producer)

    async def _work(self, admin: Any, source: Tail, started: Callable[[], None]) -> None:
        intake = KafkaIntake(self, self._topics, self._options, self._wiring.urgent)
        # The writers stop last, so that the stages can save on their way out.
        writers = [asyncio.create_task(out.run()) for out in (self._wiring.urgent, self._wiring.bulk)]
        jobs = (
            self._keep_stages(),
            intake.run(),
            self._keep_control(),
            self._follow(source),
            self._tick(admin, source, intake),
        )
        workers = [*map(asyncio.create_task, jobs), asyncio.create_task(self._announce(intake, started))]
        try:
            done, _ = await asyncio.wait(writers + workers, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            self.started = False
            for tasks in (workers, writers):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=20)

    async def _announce(self, intake: KafkaIntake, started: Callable[[], None]) -> None:
        await intake.joined.wait()
        while not (self._stages and self._stages.settled.is_set() and CONTROL in self.published):
            await asyncio.sleep(0.05)
        self.started = True
        started()

    async def _keep_stages(self) -> None:
        failures = 0
        while True:
            self._stages, began = Stages(self._wiring, self._options, self._owned), time.monotonic()
            try:
                await self._stages.run()
            except Restart as reason:
                if isinstance(reason.__cause__, setup.REFUSALS):
                    raise setup.missing_right(reason.__cause__, "read") from None
                failures = 0 if self._away or time.monotonic() > began + 5 * STALLED_SECONDS else failures + 1
                if failures == RESTARTS:
                    raise UserError(f"the stream stages keep failing: {reason}") from None
                log.warning("restarting the stream stages from their checkpoints: %s", reason)
            await asyncio.sleep(1 if self._away else 0)

    async def _keep_control(self) -> None:
        while True:
            await asyncio.sleep(0.05)
            partition = self._owned.get(tp := TP(self._topics.findings, 0))
            if isinstance(partition, AlertsPartition):
                self._control = Control(partition, self._options)
                work = asyncio.create_task(self._control.run())
                try:
                    while self._owned.get(tp) is partition and not work.done():
                        await asyncio.wait([work], timeout=0.1)
                finally:
                    self._control = None
                    work.cancel()
                    await asyncio.wait([work])
                if not work.cancelled():
                    work.result()

    async def _tick(self, admin: Any, source: Tail, intake: KafkaIntake) -> None:
        """Moves the clocks of our partitions, and notices an absent cluster or stalled stages."""
        watermark, pause = Watermark(admin, source.consumer, self._topics), 0.0
        while True:
            await asyncio.sleep(pause)
            self.expire()
            stages, pause = self._stages, 1.0
            try:
                async with asyncio.timeout(WRITE_SECONDS):
                    mark = await watermark.measure()
                    ticks = [self._tick_message(each.number, mark) for each in self._partitions(RunPartition)]
                    await produce(self._wiring.urgent.producer, ticks)
            except (KafkaError, TimeoutError) as error:
                if not self._away:
                    log.error("Kafka at %s does not answer (%r); refusing spans", self.settings.kafka.bootstrap, error)
                self._away = True
            else:
                if self._away:
                    log.info("Kafka answers again")
                self._away = False
                if mark:
                    metrics.LAG_SECONDS.set(behind := time.time() - mark)
                    pause = 0.25 if behind > BEHIND_SECONDS else 1.0
            if self._away:
                intake.polled = time.monotonic()
            if time.monotonic() < intake.polled + STALLED_SECONDS:
                self.watchdog.beat("the Kafka intake")
            if stages and (self._away or (stages.settled.is_set() and not self._owned)):
                stages.progress = time.monotonic()
            elif stages and time.monotonic() > stages.progress + STALLED_SECONDS:
                stages.fail(Restart(f"no record for {STALLED_SECONDS} s"))

    def _tick_message(self, partition: int, mark: float) -> OutgoingRecord:
        return OutgoingRecord(self._topics.steps, STEPS.pack(Steps([], time.time(), mark)), None, partition)

    async def _catch_up(self, source: Tail) -> None:
        """Signals, orders and thresholds are known before the first run is."""
        ends = await source.consumer.end_offsets(source.partitions)
        for partition, first in (await source.consumer.beginning_offsets(source.partitions)).items():
            recent = ends[partition] - DEAD_LETTERS if partition.topic == self._topics.dead_letters else 0
            source.consumer.seek(partition, max(first, recent))
        while not await source.reached(ends):
            self._take(await source.read())

    async def _follow(self, source: Tail) -> None:
        while True:
            self._take(await source.read())

    def _take(self, records: list[Any]) -> None:
        topics = self._topics
        for record in records:
            with suppress(ValueError, TypeError, msgspec.DecodeError):  # not ours
                if record.topic == topics.signals:
                    self.signals.hear(msgspec.json.decode(record.value, type=Signal))
                elif record.topic == topics.thresholds:
                    key = msgspec.msgpack.decode(record.key, type=tuple[str, str, str])
                    self.context.publish(key, record.value and THRESHOLD.unpack(record.value))
                elif record.topic == topics.dead_letters:
                    self.dead_letters.append(DEAD_LETTER.unpack(record.value))
                else:
                    self._commands_read = record.offset
                    for order in RECORDS.unpack(record.value):
                        self._obey(order)

    def _obey(self, order: AnyRecord) -> None:
        self.orders.hear(order)
        self.signals.hear(order)
        for partition in self._owned.values():
            partition.hear(order)

    def _partitions(self, kind: type[P]) -> list[P]:
        return [partition for partition in self._owned.values() if isinstance(partition, kind)]

    async def submit(self, steps: list[Step]) -> None:
        await self._write(step_messages(self._topics, steps, sent=0.0))

    async def send(self, record: AnyRecord) -> None:
        if isinstance(record, Verdict):  # first, so that no verdict shows in the console that a detector has not got
            await self._write(self._verdict_messages(record))
        topic = self._topics.commands if isinstance(record, Command | Erasure) else self._topics.findings
        (landed,) = await self._write([OutgoingRecord(topic, RECORDS.pack([record]))])
        deadline = time.monotonic() + WRITE_SECONDS
        while not (isinstance(record, Receipt) or self._shows(topic, landed.offset) or time.monotonic() > deadline):
            await asyncio.sleep(0.02)

    def _verdict_messages(self, verdict: Verdict) -> list[OutgoingRecord]:
        topics = self._topics
        return [
            OutgoingRecord(
                topics.observations,
                OBSERVATIONS.pack(Observations(PEOPLE, [each])),
                None,
                topics.fleet_partition_of(each),
            )
            for each in observations_of(verdict, self.context)
        ]

    def _shows(self, topic: str, offset: int) -> bool:
        """Whether the page that is loaded next would show that record."""
        control = self._control
        if control and control.positions.get(f"{topic}/0", 0) <= offset:
            return False
        if topic == self._topics.commands:
            return self._commands_read >= offset
        return not control or control.partition.position >= offset

    async def _write(self, messages: list[OutgoingRecord]) -> list[Any]:
        if problem := self.problem():
            raise Unavailable(problem)
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                return await produce(self._wiring.urgent.producer, messages)
        except (KafkaError, TimeoutError, UserError) as error:
            raise Unavailable(f"cannot write to Kafka: {str(error) or 'no answer'}") from None

    def _keep(self, letter: DeadLetter) -> None:
        if self._stages and not self._away:
            self._wiring.urgent.put(OutgoingRecord(self._topics.dead_letters, DEAD_LETTER.pack(letter)))

    def configure(self, settings: Settings) -> None:
        self.context.configure(settings)
        for partition in self._owned.values():
            partition.adopt_settings()
        if self._control and self._control.open:
            self.history.settings = settings.history

    def problem(self) -> str | None:
        if not self.started:
            return f"the server is starting or stopping, or waiting for Kafka at {self.settings.kafka.bootstrap}"
        return f"Kafka at {self.settings.kafka.bootstrap} does not answer" if self._away else None

    def open_runs(self) -> int:
        return sum(partition.stage.open_runs for partition in self._partitions(RunPartition))

    def control_url(self) -> str | None:
        if self._control and self._control.open:
            return None
        url = self.published.get(CONTROL)
        if not isinstance(url, str) or url == self.url:
            raise Unavailable("no worker is the control process just now")
        return url
