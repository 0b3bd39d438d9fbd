"""Reads topics in few fetches: each record at once while they are few, and in batches while they come fast."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from math import inf
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from spanwatch.streams.kafka.client import FETCH_WAIT_MS
from spanwatch.streams.kafka.setup import REFUSALS, missing_right

LONG_POLL_SECONDS = 2.0  # any other request of the same consumer may queue behind it for this long
GATHER_RATE = 100  # records a second, below which gathering saves too little to be worth its delay
GATHER_BYTES = 64 * 1024  # a broker that has this much for us does not wait for more
FIRST_RECORDS, READ_BYTES = 2, 16 * 2**20
WAKE_MS = 5000  # aiokafka's fetcher looks for work this often, besides whenever there is some


class Tail:
    def __init__(self, consumer: Any, gather: float = 0.0, long_poll: float = LONG_POLL_SECONDS) -> None:
        """While records come fast, the broker gathers them for `gather` seconds. Seek before the first read."""
        self.consumer = consumer
        self.partitions: list[TopicPartition] = sorted(consumer.assignment())
        self._gather, self._long_poll = gather, long_poll
        self._gathering = False
        self._last_records = -inf

    async def read(self, seconds: float = 0.25) -> list[Any]:
        return [record for records in (await self.batches(seconds)).values() for record in records]

    async def batches(self, seconds: float) -> dict[TopicPartition, list[Any]]:
        """Waits at most that long for the first record."""
        self._shape_fetches()
        batches: dict[TopicPartition, list[Any]] = {}
        try:
            wait = min(seconds, 2 * self._gather) if self._gathering else seconds
            await self._take(batches, wait)
        except REFUSALS as error:
            raise missing_right(error, "read") from None
        except KafkaError:
            if not batches:
                await asyncio.sleep(0.5)
        now, count = time.monotonic(), sum(map(len, batches.values()))
        self._gathering = bool(self._gather) and count > GATHER_RATE * (now - self._last_records)
        if batches:
            self._last_records = now
        self._shape_fetches()  # the next one leaves as soon as our caller waits for anything
        return batches

    async def _take(self, batches: dict[TopicPartition, list[Any]], seconds: float) -> None:
        """Few records at first, and then more: each is decompressed as it is taken, and may grow a hundredfold."""
        most, size = FIRST_RECORDS, 0
        while size < READ_BYTES:
            more = await self.consumer.getmany(timeout_ms=1000 * seconds, max_records=most)
            for partition, records in more.items():
                batches.setdefault(partition, []).extend(records)
                size += sum(len(record.value or b"") for record in records)
            if sum(map(len, more.values())) < most:
                return
            most, seconds = 2 * most, 0

    def _shape_fetches(self) -> None:
        """aiokafka takes these only as it starts. A test checks that the private names are still in use."""
        fetcher = self.consumer._fetcher
        fetcher._fetch_min_bytes = GATHER_BYTES if self._gathering else 1
        fetcher._fetch_max_wait_ms = round(1000 * (self._gather if self._gathering else self._long_poll))
        # Else it would leave out a partition whose records we have yet to take, which then sits out a long poll.
        fetcher._prefetch_backoff = 86400

    async def reached(self, ends: Mapping[TopicPartition, int]) -> bool:
        return all([await self.consumer.position(partition) >= end for partition, end in ends.items()])


@asynccontextmanager
async def tail(
    options: dict[str, Any], *topics: str, start: Mapping[TopicPartition, int] | None = None
) -> AsyncIterator[Tail]:
    """With no group. It reads whole topics, or else the partitions in `start` from those offsets."""
    consumer = AIOKafkaConsumer(
        *topics, **options, auto_offset_reset="earliest", fetch_max_wait_ms=FETCH_WAIT_MS, consumer_timeout_ms=WAKE_MS
    )
    try:
        await consumer.start()
        if start:
            consumer.assign(list(start))
            for partition, offset in start.items():
                consumer.seek(partition, offset)
        yield Tail(consumer)
    finally:
        with suppress(TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(consumer.stop(), 2)
