"""Reads a time range of a Kafka topic of OTLP records. It joins no group and commits nothing."""

import asyncio
import heapq
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from spanwatch.common.errors import UserError
from spanwatch.intake.otlp import Decoded, Intake, Undecodable
from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka.client import client_options
from spanwatch.streams.kafka.consumers import Offsets, consuming

DISORDER_SECONDS = 600
_OPTIONS = {"isolation_level": "read_committed", "fetch_max_wait_ms": 50}


def read_topic(kafka: KafkaSettings, since: float, until: float, intake: Intake) -> Iterator[Decoded]:
    """The partitions are merged by timestamp, which is also each step's arrival, as it is for a server."""
    with asyncio.Runner() as runner:
        closing = AsyncExitStack()
        try:
            consumer, ranges = runner.run(asyncio.wait_for(_open(closing, kafka, since), kafka.wait_seconds))
            partitions = [_records(runner, consumer, *each, until, kafka.wait_seconds) for each in ranges.items()]
            for record in heapq.merge(*partitions, key=lambda record: record.timestamp):
                if since <= record.timestamp / 1000 < until and record.value:
                    yield _decode(intake, record)
        except (KafkaError, OSError) as error:
            raise UserError(f"cannot read from Kafka at {kafka.bootstrap}: {str(error) or 'no answer'}") from None
        finally:
            runner.run(closing.aclose())


async def _open(closing: AsyncExitStack, kafka: KafkaSettings, since: float) -> tuple[Any, Offsets]:
    """A consumer that is at the start in each partition, and the offset at which each ends now."""
    consumer = await closing.enter_async_context(consuming(client_options(kafka) | _OPTIONS))
    topic = kafka.input_topic
    # Asking for one topic by name could make the broker create it.
    if topic not in await consumer.topics():
        raise UserError(f"Kafka at {kafka.bootstrap} has no topic {topic} that we may read")
    consumer.subscribe([topic])
    while not consumer.assignment():
        await asyncio.sleep(0.02)
    partitions = sorted(consumer.assignment())
    ends = await consumer.end_offsets(partitions)
    starts = await consumer.offsets_for_times(dict.fromkeys(partitions, int(since * 1000)))
    for partition in partitions:
        start = starts.get(partition)
        consumer.seek(partition, start.offset if start else ends[partition])
    return consumer, ends


def _records(
    runner: asyncio.Runner, consumer: Any, partition: TopicPartition, end: int, until: float, patience: float
) -> Iterator[Any]:
    while records := runner.run(asyncio.wait_for(_fetch(consumer, partition, end), patience)):
        yield from records
        # Producers set the timestamps, so they are only roughly in order.
        if all(record.timestamp / 1000 >= until + DISORDER_SECONDS for record in records):
            return


async def _fetch(consumer: Any, partition: TopicPartition, end: int) -> list[Any]:
    while await consumer.position(partition) < end:
        batch = await consumer.getmany(partition, timeout_ms=200)
        if records := [record for record in batch.get(partition, ()) if record.offset < end]:
            return records
    return []


def _decode(intake: Intake, record: Any) -> Decoded:
    try:
        read = intake.json if record.value.startswith(b"{") else intake.protobuf  # a record does not say which it is
        decoded = read(record.value, record.timestamp / 1000)
    except Undecodable as error:
        decoded = Decoded([], 1, str(error))
    if decoded.reason:
        decoded.reason = f"{record.topic}, partition {record.partition}, offset {record.offset}: {decoded.reason}"
    return decoded
