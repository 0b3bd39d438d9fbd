"""The stateless first hop: OTLP records in, Steps out, partitioned by trace."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import msgspec
from aiokafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from aiokafka.errors import KafkaError

from spanwatch.common import clock
from spanwatch.control.signals import read_receipt
from spanwatch.intake.otlp import Decoded, Undecodable
from spanwatch.protocol.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.client import GROUP_OPTIONS
from spanwatch.streams.kafka.commits import Commits
from spanwatch.streams.kafka.consumers import consuming, size_of, take
from spanwatch.streams.kafka.partitions.base import Wiring
from spanwatch.streams.kafka.partitions.sequencer import in_order
from spanwatch.streams.kafka.watermark import Watermark
from spanwatch.streams.storable import UNSTORABLE, storable
from spanwatch.streams.tasks import at_most, race

COMMIT_SECONDS = 0.25  # the watermark waits for commits
GATHER_SECONDS, GATHER_BYTES = 0.04, 64 * 1024  # so that many agents' small records make one record of steps
POLL_MS = 500  # after a rebalance, the first fetch may wait this long
BATCH_STEPS, BATCH_SECONDS = 1000, 0.5  # then what has been read is passed on


class KafkaIntake(ConsumerRebalanceListener):  # type: ignore[misc]
    _consumer: Any

    def __init__(self, wiring: Wiring, watermark: Watermark) -> None:
        self.joined = asyncio.Event()
        self.polled = time.monotonic()
        self._host, self._topics, self._out = wiring.host, wiring.topics, wiring.urgent
        self._options, self._owned, self._watermark = wiring.options, wiring.owned, watermark
        self._next: dict[TopicPartition, int] = {}  # the offset at which each partition should go on
        self._done: dict[TopicPartition, OffsetAndMetadata] = {}  # passed on, and not yet committed
        self._floors: dict[TopicPartition, float] = {}  # no record that is still to come arrived before this
        self._reviewed = self._next_fetch = 0.0
        self._commits = Commits(self._commit, COMMIT_SECONDS)

    async def on_partitions_revoked(self, revoked: object) -> None:
        await self._commit()
        self._floors.clear()

    def on_partitions_assigned(self, assigned: object) -> None:
        self._done.clear()
        self._next.clear()
        self.joined.set()

    async def run(self) -> None:
        own = {"group_id": self._topics.intake_group, "fetch_max_wait_ms": POLL_MS, "metadata_max_age_ms": 30_000}
        async with consuming(self._options | GROUP_OPTIONS | own) as self._consumer:
            self._consumer.subscribe([self._topics.input, self._topics.receipts], listener=self)
            await race(self._keep_polling(), self._commits.run())

    async def _keep_polling(self) -> None:
        while True:
            await self._poll()

    async def _fetch(self) -> list[Any]:
        """After a small batch, the next one gathers at the broker for a moment."""
        consumer = self._consumer
        await asyncio.sleep(self._next_fetch - time.monotonic())
        consumer.resume(*consumer.paused())
        records = await take(consumer, POLL_MS)
        if records and size_of(records) < GATHER_BYTES:
            consumer.pause(*consumer.assignment())
            self._next_fetch = time.monotonic() + GATHER_SECONDS
        return records

    async def _poll(self) -> None:
        asked = clock.now()
        records = await self._fetch()
        now, self.polled, arrivals = clock.now(), time.monotonic(), []
        read_from = set()
        for record in records:
            partition = TopicPartition(record.topic, record.partition)
            if partition not in read_from:  # a gap within one fetch is a transaction's
                read_from.add(partition)
                await self._look_for_loss(partition, record.offset)
            self._next[partition] = record.offset + 1
            # On a topic that keeps producers' timestamps, this bounds what a wrong clock can claim.
            floor = self._floors.get(partition) or self._watermark.arrived_after(partition, record.offset)
            arrival = self._floors[partition] = min(max(floor, record.timestamp / 1000), now)
            arrivals.append((arrival, partition, record))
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
            with suppress(KafkaError):  # a rebalance has begun
                await at_most(1, self._review(asked))

    async def _review(self, asked: float) -> None:
        consumer, lag = self._consumer, 0
        for partition in consumer.assignment():
            if (end := consumer.highwater(partition)) is not None:
                position = await consumer.position(partition)
                lag += max(0, end - position)
                if position >= end:
                    floor = self._floors[partition] = max(self._floors.get(partition, 0.0), asked - 1)
                    if self._next.get(partition) != position:  # past a transaction's marker, say
                        await self._look_for_loss(partition, position)
                        self._done[partition] = OffsetAndMetadata(position, repr(floor))
        metrics.LAG.labels("intake").set(lag)

    async def _look_for_loss(self, partition: TopicPartition, offset: int) -> None:
        """Raises the alarm if records before that offset were deleted unread. A transaction leaves a gap too."""
        with suppress(KafkaError):  # a rebalance has begun
            expected = self._next[partition] if partition in self._next else await self._consumer.committed(partition)
            if expected is not None and offset > expected:
                first = await self._watermark.beginning_of(partition)
                if (lost := min(first, offset) - expected) > 0:
                    self._out.put(*outgoing.loss(self._topics, partition.topic, partition.partition, lost))
        self._next[partition] = offset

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
                self._done = {key: offset for key, offset in self._done.items() if offset is not done.get(key)}
