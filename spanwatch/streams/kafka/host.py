"""The Kafka host: connects one worker of any number, and puts on the topics what comes to its ports."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack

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
from spanwatch.streams.kafka.consumers import RETRY_SECONDS, consuming, puller
from spanwatch.streams.kafka.notices import Notices
from spanwatch.streams.kafka.outbound import WRITE_SECONDS, Producer
from spanwatch.streams.kafka.outgoing import DEAD_LETTER, PEOPLE, RECORDS, OutgoingRecord
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Wiring
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.watermark import Watermark
from spanwatch.streams.kafka.worker import CONTROL, Worker
from spanwatch.streams.tasks import until
from spanwatch.streams.watchdog import Watchdog

log = logging.getLogger(__name__)


class KafkaHost(Host):
    gather_seconds = 0.06  # each write costs a round trip, and a fetch for each of its readers
    timer_lag = 5.0  # a tick waits for the watermark

    def __init__(self, settings: Settings, watchdog: Watchdog) -> None:
        super().__init__(Context(settings, clock.now), watchdog)
        self.wiring = Wiring(self)
        self._topics, self.owned = self.wiring.topics, self.wiring.owned
        self.notices = Notices(self.wiring)
        self._worker = Worker(self.wiring)
        assert self.context.safeguards
        self.context.safeguards.sent_already = self.signals.knows

    async def run(self, started: Callable[[], None]) -> None:
        kafka = self.settings.kafka
        deadline = time.monotonic() + kafka.wait_seconds
        while True:
            async with AsyncExitStack() as stack:
                try:
                    watermark = await self._connect(stack)
                except KafkaError as error:
                    if not error.retriable or time.monotonic() > deadline:
                        cause = f"Kafka at {kafka.bootstrap} failed while we were starting: {error!r}"
                        raise UserError(cause) from None
                else:
                    return await self._worker.run(watermark, self.notices, started)
            await asyncio.sleep(RETRY_SECONDS)  # a broker may be restarting just as we are

    async def _connect(self, stack: AsyncExitStack) -> Watermark:
        kafka, options = self.settings.kafka, self.wiring.options
        try:
            admin = await stack.enter_async_context(setup.connect(kafka, kafka.wait_seconds))
            if created := await setup.ensure_topics(admin, kafka, self._topics.all, kafka.create_topics):
                log.info("created the topics %s", ", ".join(topic.name for topic in created))
            await setup.check_rights(admin, self._topics)
            await setup.start_at_latest(admin, kafka)
            for out in (self.wiring.urgent, self.wiring.bulk):
                out.producer = Producer(**options)
                stack.push_async_callback(out.producer.close)
                await out.producer.start()
            await self.wiring.urgent.write([outgoing.tick(self._topics, 0, 0.0)])  # may we write? And what time is it?
            async with puller(options, *self.notices.topics) as source:
                await self.notices.catch_up(source)  # orders and thresholds are known before the first run is
        except ClusterAuthorizationFailedError as error:  # what a producer gets that may write to no topic
            raise setup.missing_right(error, "write to the topics", f"{kafka.prefix}.*") from None
        except setup.REFUSALS as error:
            raise setup.missing_right(error, "use") from None
        return Watermark(admin, await stack.enter_async_context(consuming(options)), self._topics)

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
            await until(lambda: self.wiring.commands_read >= offset, WRITE_SECONDS)
        else:
            await until(lambda: all(each.position >= offset for each in self.owned.of(AlertsPartition)), WRITE_SECONDS)
        if (keeper := self._worker.keeper) and not self.history.behind:  # so that the next page shows it
            await keeper.next_round(WRITE_SECONDS)

    async def record(self, part: RecordingPart) -> None:
        await self._write(outgoing.recording(self._topics, part))

    async def history_current(self) -> None:
        if keeper := self._worker.keeper:
            await keeper.freshen()

    def expire(self) -> None:
        super().expire()
        self.flags.by_trace.touched.clear()  # their topics keep them
        self.signals.by_id.touched.clear()

    async def _write(self, records: list[OutgoingRecord]) -> list[int]:
        if problem := self.problem():
            raise Unavailable(problem)
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                return await self.wiring.urgent.write(records)
        except (KafkaError, TimeoutError, UserError) as error:
            raise Unavailable(f"cannot write to Kafka: {str(error) or 'no answer'}") from None

    def _keep(self, letter: DeadLetter) -> None:
        if self.wiring.urgent.running and not self.wiring.away:
            self.wiring.urgent.put(OutgoingRecord(self._topics.dead_letters, DEAD_LETTER.pack(letter)))

    def configure(self, settings: Settings) -> None:
        super().configure(settings)
        for partition in self.owned.values():
            partition.adopt_settings()
        if self._worker.keeper:
            self.history.settings = settings.history

    def problem(self) -> str | None:
        if not self.started:
            return f"the server is starting or stopping, or waiting for Kafka at {self.settings.kafka.bootstrap}"
        return f"Kafka at {self.settings.kafka.bootstrap} does not answer" if self.wiring.away else None

    def open_runs(self) -> int:
        return sum(len(partition.stage.open) for partition in self.owned.of(RunPartition))

    def control_url(self) -> str | None:
        if self._worker.keeper:
            return None
        url = self.published.get(CONTROL)
        if not isinstance(url, str) or url == self.url:
            raise Unavailable("no worker is the control process just now")
        return url
