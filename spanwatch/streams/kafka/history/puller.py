"""Reads topics only when asked to, in large batches, and costs nothing in between."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import KafkaError

from spanwatch.streams.kafka.setup import REFUSALS, missing_right

BATCH_BYTES = 4 * 2**20
FETCH_MS = 10

Offsets = dict[TopicPartition, int]

_is_abort_marker = PartitionRecords._contains_abort_marker


def _is_abort_marker_unless_empty(records: Any, batch: Any) -> bool:
    """Compaction can leave a transaction's marker as an empty batch. aiokafka 0.14 would never get past one."""
    try:
        return bool(_is_abort_marker(records, batch))
    except KafkaError:
        return False


PartitionRecords._contains_abort_marker = _is_abort_marker_unless_empty


class Puller:
    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    async def ends(self) -> Offsets:
        """Raises KafkaError if the cluster is away."""
        self._consumer.pause(*(partitions := self._consumer.assignment()))
        return dict(await self._consumer.end_offsets(list(partitions)))

    async def batches(
        self, starts: Mapping[TopicPartition, int], ends: Offsets
    ) -> AsyncIterator[tuple[list[Any], Offsets]]:
        """The committed records up to `ends` at least, each batch with the offsets that follow it."""
        consumer = self._consumer
        behind = {partition for partition, start in starts.items() if start < ends[partition]}
        for partition in behind:
            consumer.seek(partition, starts[partition])
        consumer.resume(*behind)
        while behind:
            records: list[Any] = []
            reached: Offsets = {}
            size, deadline = 0, time.monotonic() + 1
            while behind and size < BATCH_BYTES and time.monotonic() < deadline:
                for fetched in (await consumer.getmany(timeout_ms=FETCH_MS)).values():
                    records += fetched
                    size += sum(len(record.value or b"") for record in fetched)
                reached |= {partition: await consumer.position(partition) for partition in behind}
                done = {partition for partition in behind if reached[partition] >= ends[partition]}
                consumer.pause(*done)
                behind -= done
            yield records, reached


@asynccontextmanager
async def puller(options: dict[str, Any], *topics: str) -> AsyncIterator[Puller]:
    consumer = AIOKafkaConsumer(
        *topics,
        **options,
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        fetch_max_wait_ms=FETCH_MS,
        consumer_timeout_ms=60_000,  # how often its fetcher wakes with nothing to do
    )
    try:
        await consumer.start()
        yield Puller(consumer)
    except REFUSALS as error:
        raise missing_right(error, "use") from None
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(consumer.stop(), 2)
