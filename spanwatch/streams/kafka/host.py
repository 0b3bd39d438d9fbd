"""The Kafka host: connects one worker of any number, and puts on the topics what comes to its ports."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from aiokafka.errors import ClusterAuthorizationFailedError, KafkaError

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.control.records import AnyRecord, Command, Erasure, Judgement, Receipt, Verdict
from spanwatch.engine.context import Context
from spanwatch.engine.observation import observations_of
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart
from spanwatch.settings import Settings
from spanwatch.streams.host import DeadLetter, Host, Unavailable
from spanwatch.streams.kafka import outgoing, setup
from spanwatch.streams.kafka.client import client_options
from spanwatch.streams.kafka.control import CONTROL
from spanwatch.streams.kafka.notices import Notices
from spanwatch.streams.kafka.outbound import WRITE_SECONDS, Outbound
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.partitions.base import Owned, Wiring
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.producer import TimedProducer
from spanwatch.streams.kafka.tail import Tail, tail
from spanwatch.streams.kafka.topics import DEAD_LETTER, PEOPLE, RECORDS, Topics
from spanwatch.streams.kafka.watermark import Watermark
from spanwatch.streams.kafka.worker import Worker
from spanwatch.streams.watchdog import Watchdog

log = logging.getLogger(__name__)

RETRY_SECONDS = 0.5


class KafkaHost(Host):
    gather_seconds = 0.06  # each write costs a round trip, and a fetch for each of its readers
    timer_lag = 5.0  # a tick waits for the watermark

    def __init__(self, settings: Settings, watchdog: Watchdog) -> None:
        super().__init__(Context(settings, clock.now), watchdog)
        self._topics = Topics(settings.kafka)
        self._options = client_options(settings.kafka)
        self.owned = Owned()
        self.notices = Notices(self, self._topics, self.owned)
        self.wiring = Wiring(self, self._topics, Outbound(), Outbound(), lambda: self.notices.commands_read)
        self._worker = Worker(self.wiring, self._options, self.owned)
        assert self.context.safeguards
        self.context.safeguards.sent_already = self.signals.knows

    async def run(self, started: Callable[[], None]) -> None:
        kafka = self.settings.kafka
        deadline = time.monotonic() + kafka.wait_seconds
        while True:
            async with AsyncExitStack() as stack:
                try:
                    watermark, source = await self._connect(stack)
                except KafkaError as error:
                    if not error.retriable or time.monotonic() > deadline:
                        cause = f"Kafka at {kafka.bootstrap} failed while we were starting: {error!r}"
                        raise UserError(cause) from None
                else:
                    return await self._worker.run(watermark, self.notices.follow(source), started)
            await asyncio.sleep(RETRY_SECONDS)  # a broker may be restarting just as we are

    async def _connect(self, stack: AsyncExitStack) -> tuple[Watermark, Tail]:
        kafka = self.settings.kafka
        try:
            admin = await stack.enter_async_context(setup.connect(kafka, kafka.wait_seconds))
            if created := await setup.ensure_topics(admin, kafka, self._topics.all, kafka.create_topics):
                log.info("created the topics %s", ", ".join(topic.name for topic in created))
            await setup.check_rights(admin, self._topics)
            await setup.start_at_latest(admin, kafka)
            for out in (self.wiring.urgent, self.wiring.bulk):
                out.producer = await self._producer(stack)
            await self.wiring.urgent.write([outgoing.tick(self._topics, 0, 0.0)])  # may we write? And what time is it?
            source = await stack.enter_async_context(tail(self._options, *self.notices.topics))
            await self.notices.catch_up(source)  # orders and thresholds are known before the first run is
            asker = await stack.enter_async_context(tail(self._options))
        except ClusterAuthorizationFailedError as error:  # what a producer gets that may write to no topic
            raise setup.missing_right(error, "write to the topics", f"{kafka.prefix}.*") from None
        except setup.REFUSALS as error:
            raise setup.missing_right(error, "use") from None
        return Watermark(admin, asker.consumer, self._topics), source

    async def _producer(self, stack: AsyncExitStack) -> Any:
        producer = TimedProducer(**self._options, enable_idempotence=True, max_batch_size=2**19)
        stack.push_async_callback(lambda: asyncio.wait([asyncio.create_task(producer.stop())], timeout=2))
        await producer.start()
        return producer

    async def submit(self, steps: list[Step]) -> None:
        await self._write(outgoing.steps(self._topics, steps, sent=0.0))
        await self.owned.keep_pace(len(steps), self.wiring.urgent)

    async def send(self, record: AnyRecord) -> None:
        topics = self._topics
        if isinstance(record, Receipt):
            await self._write([*outgoing.findings(topics, [record]), *outgoing.said(topics, record)])
            return
        # First, so that no verdict or score shows in the console that a detector has not got.
        if isinstance(record, Verdict | Judgement):
            await self._write(outgoing.observations(topics, PEOPLE, observations_of(record, self.context)))
        topic = topics.commands if isinstance(record, Command | Erasure) else topics.findings
        (offset,) = await self._write([OutgoingRecord(topic, RECORDS.pack([record]))])
        if topic == topics.commands:
            await self._write(outgoing.said(topics, record, offset))
        deadline = time.monotonic() + WRITE_SECONDS
        while not self._shows(topic, offset) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def record(self, part: RecordingPart) -> None:
        await self._write(outgoing.recording(self._topics, part))

    async def history_current(self) -> None:
        if (control := self._worker.control) and control.keeper:
            await control.keeper.freshen()

    def expire(self) -> None:
        super().expire()
        self.flags.touched.clear()  # their topic keeps them

    def _shows(self, topic: str, offset: int) -> bool:
        """Whether the page that is loaded next would show that record."""
        control = self._worker.control
        if control and control.keeper and not (self.history.behind or control.keeper.has(topic, offset)):
            return False
        if topic == self._topics.commands:
            return self.notices.commands_read >= offset
        return not control or control.partition.position >= offset

    async def _write(self, records: list[OutgoingRecord]) -> list[int]:
        if problem := self.problem():
            raise Unavailable(problem)
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                return await self.wiring.urgent.write(records)
        except (KafkaError, TimeoutError, UserError) as error:
            raise Unavailable(f"cannot write to Kafka: {str(error) or 'no answer'}") from None

    def _keep(self, letter: DeadLetter) -> None:
        if self.wiring.urgent.running and not self._worker.away:
            self.wiring.urgent.put(OutgoingRecord(self._topics.dead_letters, DEAD_LETTER.pack(letter)))

    def configure(self, settings: Settings) -> None:
        self.context.configure(settings)
        self.recording.adopt_settings()
        for partition in self.owned.values():
            partition.adopt_settings()
        if self._in_control():
            self.history.settings = settings.history

    def problem(self) -> str | None:
        if not self.started:
            return f"the server is starting or stopping, or waiting for Kafka at {self.settings.kafka.bootstrap}"
        return f"Kafka at {self.settings.kafka.bootstrap} does not answer" if self._worker.away else None

    def open_runs(self) -> int:
        return sum(partition.stage.open_runs for partition in self.owned.of(RunPartition))

    def _in_control(self) -> bool:
        return bool(self._worker.control and self._worker.control.keeper)

    def control_url(self) -> str | None:
        if self._in_control():
            return None
        url = self.published.get(CONTROL)
        if not isinstance(url, str) or url == self.url:
            raise Unavailable("no worker is the control process just now")
        return url
