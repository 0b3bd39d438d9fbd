"""Two ways to read topics: follow them record by record, or pull what has gathered, in large batches."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import KafkaError

from spanwatch.streams.kafka.setup import REFUSALS, missing_right

LONG_POLL_MS = 2000  # any other request of the same consumer may queue behind it for this long
PULL_MS = 10
WAKE_MS = 5000  # aiokafka's fetcher looks for work this often, besides whenever there is some
FIRST_RECORDS, TAKE_BYTES, PULL_BYTES = 2, 16 * 2**20, 4 * 2**20
RETRY_SECONDS = 0.5

Offsets = dict[TopicPartition, int]

_is_abort_marker = PartitionRecords._contains_abort_marker


def _is_abort_marker_unless_empty(records: Any, batch: Any) -> bool:
    """Compaction can leave a transaction's marker as an empty batch. aiokafka 0.14 would never get past one."""
    try:
        return bool(_is_abort_marker(records, batch))
    except KafkaError:
        return False


PartitionRecords._contains_abort_marker = _is_abort_marker_unless_empty


@asynccontextmanager
async def consuming(options: Mapping[str, Any], *topics: str) -> AsyncIterator[Any]:
    usual = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": LONG_POLL_MS, "consumer_timeout_ms": WAKE_MS}
    consumer = AIOKafkaConsumer(*topics, **{**usual, **options})
    try:
        await consumer.start()
        # Else it would leave out a partition whose records we have yet to take, which then sits out a long poll.
        consumer._fetcher._prefetch_backoff = 86400
        yield consumer
    except REFUSALS as error:
        raise missing_right(error, "read") from None
    finally:
        await asyncio.wait([asyncio.create_task(consumer.stop())], timeout=2)  # without a broker, it never stops


async def persist(job: Callable[[], Awaitable[None]]) -> None:
    """Begins it again whenever it ends, as when the broker is away just as its consumer starts."""
    while True:
        with suppress(KafkaError):
            await job()
        await asyncio.sleep(RETRY_SECONDS)


async def take(consumer: Any, wait_ms: int = LONG_POLL_MS) -> list[Any]:
    """What has come. Few records at first, and then more: each is decompressed as it is taken, and may be huge."""
    records: list[Any] = []
    most, size = FIRST_RECORDS, 0
    try:
        while size < TAKE_BYTES:
            records += (more := await _fetch(consumer, wait_ms, most))
            if len(more) < most:
                break
            most, wait_ms, size = 2 * most, 0, size + size_of(more)
    except REFUSALS:
        raise
    except KafkaError:
        if not records:
            await asyncio.sleep(RETRY_SECONDS)
    return records


async def _fetch(consumer: Any, wait_ms: int, most: int | None = None) -> list[Any]:
    batches = await consumer.getmany(timeout_ms=wait_ms, max_records=most)
    return [record for batch in batches.values() for record in batch]


def size_of(records: list[Any]) -> int:
    return sum(len(record.value or b"") for record in records)


def seek(consumer: Any, offsets: Offsets) -> None:
    for partition, offset in offsets.items():
        consumer.seek(partition, offset)


class Puller:
    """It reads only when asked to, and costs nothing in between."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer

    async def ends(self) -> Offsets:
        """Raises KafkaError if the cluster is away."""
        self._consumer.pause(*(partitions := self._consumer.assignment()))
        return dict(await self._consumer.end_offsets(list(partitions)))

    async def batches(self, starts: Offsets, ends: Offsets) -> AsyncIterator[tuple[list[Any], Offsets]]:
        """The committed records up to `ends` at least, each batch with the offsets that follow it."""
        consumer = self._consumer
        behind = {partition for partition, start in starts.items() if start < ends[partition]}
        seek(consumer, {partition: starts[partition] for partition in behind})
        consumer.resume(*behind)
        while behind:
            records: list[Any] = []
            reached: Offsets = {}
            size, deadline = 0, time.monotonic() + 1
            while behind and size < PULL_BYTES and time.monotonic() < deadline:
                records += (more := await _fetch(consumer, PULL_MS))
                size += size_of(more)
                reached |= {partition: await consumer.position(partition) for partition in behind}
                done = {partition for partition in behind if reached[partition] >= ends[partition]}
                consumer.pause(*done)
                behind -= done
            yield records, reached


@asynccontextmanager
async def puller(options: Mapping[str, Any], *topics: str) -> AsyncIterator[Puller]:
    own = {"isolation_level": "read_committed", "fetch_max_wait_ms": PULL_MS, "consumer_timeout_ms": 60_000}
    async with consuming({**options, **own}, *topics) as consumer:
        yield Puller(consumer)
