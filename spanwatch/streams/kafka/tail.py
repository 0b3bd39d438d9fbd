"""Reads whole topics with no group."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from spanwatch.streams.kafka.client import FETCH_WAIT_MS
from spanwatch.streams.kafka.setup import REFUSALS, missing_right


class Tail:
    def __init__(self, consumer: Any) -> None:
        self.consumer = consumer
        self.partitions: list[TopicPartition] = sorted(consumer.assignment())

    async def read(self) -> list[Any]:
        try:
            batches = await self.consumer.getmany(timeout_ms=250)
        except REFUSALS as error:
            raise missing_right(error, "read") from None
        except KafkaError:
            await asyncio.sleep(0.5)
            return []
        return [record for records in batches.values() for record in records]

    async def reached(self, ends: dict[TopicPartition, int]) -> bool:
        return all([await self.consumer.position(partition) >= end for partition, end in ends.items()])

    async def lag(self) -> int:
        consumer = self.consumer
        return sum(
            [max(0, (consumer.highwater(each) or 0) - await consumer.position(each)) for each in self.partitions]
        )


@asynccontextmanager
async def tail(options: dict[str, Any], *topics: str) -> AsyncIterator[Tail]:
    consumer = AIOKafkaConsumer(*topics, **options, auto_offset_reset="earliest", fetch_max_wait_ms=FETCH_WAIT_MS)
    try:
        await consumer.start()
        yield Tail(consumer)
    finally:
        with suppress(TimeoutError, asyncio.CancelledError):
            await asyncio.wait_for(consumer.stop(), 2)
