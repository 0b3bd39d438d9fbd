"""The stateless first hop: OTLP records in, Steps out, partitioned by trace."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from aiokafka.errors import KafkaError

from spanwatch.common import clock
from spanwatch.control.signals import read_receipt
from spanwatch.intake.otlp import Decoded, Undecodable
from spanwatch.protocol.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.client import GROUP_OPTIONS
from spanwatch.streams.kafka.commits import Commits
from spanwatch.streams.kafka.partitions.base import Owned, Wiring
from spanwatch.streams.kafka.partitions.sequencer import in_order
from spanwatch.streams.kafka.tail import WAKE_MS, Tail
from spanwatch.streams.kafka.watermark import Watermark
from spanwatch.streams.storable import UNSTORABLE, storable

COMMIT_SECONDS = 0.25  # the watermark waits for commits
GATHER_SECONDS = 0.04  # so that many agents' small records make one record of steps
POLL_SECONDS = 0.5  # after a rebalance, the first fetch may wait this long
BATCH_STEPS, BATCH_SECONDS = 1000, 0.5  # then what has been read is passed on


class KafkaIntake(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, wiring: Wiring, options: dict[str, Any], owned: Owned, watermark: Watermark) -> None:
        self.joined = asyncio.Event()
        self.polled = time.monotonic()
        self._host, self._topics, self._out = wiring.host, wiring.topics, wiring.urgent
        self._owned, self._watermark = owned, watermark
        self._next: dict[TopicPartition, int | None] = {}  # the offset at which each partition should go on
        self._done: dict[TopicPartition, OffsetAndMetadata] = {}  # passed on, and not yet committed
        self._floors: dict[TopicPartition, float] = {}  # no record that is still to come arrived before this
        self._committed: dict[TopicPartition, int] = {}
        self._reviewed = 0.0
        self._consumer = AIOKafkaConsumer(
            **options,
            group_id=self._topics.intake_group,
            **GROUP_OPTIONS,
            metadata_max_age_ms=30_000,
            consumer_timeout_ms=WAKE_MS,
        )
        self._source = Tail(self._consumer, GATHER_SECONDS, POLL_SECONDS)
        self._commits = Commits(self._commit, COMMIT_SECONDS)

    async def on_partitions_revoked(self, revoked: object) -> None:
        await self._commit()
        self._floors.clear()

    def on_partitions_assigned(self, assigned: object) -> None:
        self._done.clear()
        self._next.clear()
        self.joined.set()

    async def run(self) -> None:
        consumer = self._consumer
        consumer.subscribe([self._topics.input, self._topics.receipts], listener=self)
        committer = asyncio.create_task(self._commits.run())
        try:
            await consumer.start()
            while True:
                await self._poll()
        finally:
            committer.cancel()
            with suppress(TimeoutError):
                await asyncio.wait_for(consumer.stop(), 3)

    async def _poll(self) -> None:
        asked = clock.now()
        batches = await self._source.batches(POLL_SECONDS)
        now, self.polled, arrivals = clock.now(), time.monotonic(), []
        for partition, records in batches.items():
            await self._go_on_at(partition, records[0].offset, records[-1].offset + 1)
            # On a topic that keeps producers' timestamps, this bounds what a wrong clock can claim.
            floor = min(self._floors.get(partition) or self._watermark.arrived_after(partition, records[0].offset), now)
            for record in records:
                floor = max(floor, min(record.timestamp / 1000, now))
                arrivals.append((floor, partition, record))
            self._floors[partition] = floor
        arrivals.sort(key=lambda pair: pair[0])
        steps: list[Step] = []
        read: dict[TopicPartition, tuple[int, float]] = {}
        async for arrival, partition, record in self._host.turns.share(arrivals):
            steps += await self._read(record, arrival)
            read[partition] = record.offset, arrival
            if len(steps) >= BATCH_STEPS or time.monotonic() > self.polled + BATCH_SECONDS:
                await self._pass_on(steps, read)
        await self._pass_on(steps, read)
        self._commits.count(len(arrivals))
        if asked > self._reviewed + 1:
            self._reviewed = asked
            with suppress(KafkaError, TimeoutError):  # a rebalance has begun
                await asyncio.wait_for(self._review(asked), 1)

    async def _review(self, asked: float) -> None:
        consumer, lag = self._consumer, 0
        for partition in consumer.assignment():
            if (end := consumer.highwater(partition)) is not None:
                position = await consumer.position(partition)
                lag += max(0, end - position)
                if position >= end:
                    await self._go_on_at(partition, position, position)
                    floor = self._floors[partition] = max(self._floors.get(partition, 0.0), asked - 1)
                    if self._committed.get(partition) != position:  # past a transaction's marker, say
                        self._done[partition] = OffsetAndMetadata(position, repr(floor))
        metrics.LAG.labels("intake").set(lag)

    async def _go_on_at(self, partition: TopicPartition, offset: int, then: int) -> None:
        """Raises the alarm if records before that offset were deleted unread. A transaction leaves a gap too."""
        with suppress(KafkaError):  # a rebalance has begun
            expected = self._next[partition] if partition in self._next else await self._consumer.committed(partition)
            if expected is not None and offset > expected:
                first = await self._watermark.beginning_of(partition)
                if (lost := min(first, offset) - expected) > 0:
                    self._out.put(*outgoing.loss(self._topics, partition.topic, partition.partition, lost))
        self._next[partition] = then

    async def _pass_on(self, steps: list[Step], read: dict[TopicPartition, tuple[int, float]]) -> None:
        """Empties both. `read` has the offset and arrival of each partition's last record."""
        metrics.SPANS.labels("kafka").inc(len(steps))
        if len(steps) > BATCH_STEPS:
            steps.sort(key=in_order)
        for at in range(0, len(steps), BATCH_STEPS):
            some = steps[at : at + BATCH_STEPS]
            try:
                self._out.put(*outgoing.steps(self._topics, some, clock.now()))
            except UNSTORABLE:
                self._out.put(*outgoing.steps(self._topics, storable(self._host, "kafka", some), clock.now()))
            await self._out.flush()
            await self._owned.keep_pace(len(some), self._out)
            self.polled = time.monotonic()
        await self._out.flush()  # receipts too
        self._done |= {each: OffsetAndMetadata(offset + 1, repr(arrival)) for each, (offset, arrival) in read.items()}
        self.polled = time.monotonic()
        steps.clear()
        read.clear()

    async def _read(self, record: Any, arrival: float) -> list[Step]:
        host, data = self._host, record.value or b""
        decoded = Decoded()
        try:
            if record.topic == self._topics.receipts:
                receipt = read_receipt(data, arrival)
                self._out.put(*outgoing.findings(self._topics, [receipt]), *outgoing.said(self._topics, receipt))
            elif len(data) > host.settings.limits.request_bytes:
                host.context.limits_hit["request_bytes"] += 1
                raise Undecodable("the record is larger than limits.request_bytes")
            else:
                decoded = await host.decode(data, data.startswith(b"{"), arrival)
        except Undecodable as error:
            decoded = Decoded(rejected=1, reason=str(error))
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            decoded = Decoded(rejected=1, reason="not a receipt")
        if decoded.reason:
            place = f"{record.topic}[{record.partition}]@{record.offset}"
            host.set_aside("kafka", place, decoded.reason, decoded.rejected)
        return decoded.steps

    async def _commit(self) -> None:
        ours = self._consumer.assignment()
        done = {partition: offset for partition, offset in self._done.items() if partition in ours}
        if done:
            with suppress(KafkaError):  # then the records come again, and the run stage knows their spans
                await self._consumer.commit(done)
                self._committed |= {partition: offset.offset for partition, offset in done.items()}
                self._done = {key: offset for key, offset in self._done.items() if offset is not done.get(key)}
