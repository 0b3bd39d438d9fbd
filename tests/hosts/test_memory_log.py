"""The log in memory does what a real broker and producer do, in all that the stages rely on."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from operator import attrgetter

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from spanwatch.common.errors import UserError
from spanwatch.streams.kafka.outbound import Outbound
from spanwatch.streams.kafka.outgoing import RECORD_BYTES, OutgoingRecord
from spanwatch.streams.kafka.topics import Topic
from tests.support.memory_log import MemoryLog, MemoryProducer, StoredRecord
from tests.support.samples import consume

PARTITIONS = 3


@asynccontextmanager
async def real(kafka: str, topic: str) -> AsyncIterator[AIOKafkaProducer]:
    admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
    await admin.start()
    await admin.create_topics([NewTopic(topic, PARTITIONS, 1)])
    await admin.close()
    async with AIOKafkaProducer(bootstrap_servers=kafka, enable_idempotence=True) as producer:
        yield producer


@asynccontextmanager
async def in_memory(log: MemoryLog) -> AsyncIterator[MemoryProducer]:
    async def keep_delivering() -> None:
        while True:
            producer.deliver(most=7)
            await asyncio.sleep(0)

    producer, network = MemoryProducer(log, random.Random(1)), asyncio.create_task(keep_delivering())
    yield producer
    network.cancel()


async def exercise(connection, topic: str) -> list[int]:
    """Returns the offsets that the producer reported."""
    rng, out = random.Random(1), Outbound()

    def some_records() -> list[OutgoingRecord]:
        return 4 * [
            OutgoingRecord(topic, rng.randbytes(9), None, rng.randrange(PARTITIONS)),
            OutgoingRecord(topic, rng.randbytes(9), b"%d" % rng.randrange(20)),
            OutgoingRecord(topic, b"", b"empty", 0),
            OutgoingRecord(topic, None, b"deleted", 0),
        ]

    async with connection as out.producer:
        writer = asyncio.create_task(out.run())
        for _ in range(20):
            out.put(*some_records())
            await asyncio.sleep(0)
        await asyncio.wait_for(out.flush(), 60)
        writer.cancel()
        with pytest.raises(UserError, match="must take records of 1 MB"):
            await out.write([OutgoingRecord(topic, bytes(2**20 + 1), None, 0)])
        return await out.write([*some_records(), OutgoingRecord(topic, bytes(RECORD_BYTES), None, 1)])


def test_the_same_writes_leave_the_same_records_at_the_same_offsets(kafka, prefix):
    log = MemoryLog([Topic(prefix, PARTITIONS, {})])
    assert asyncio.run(exercise(in_memory(log), prefix)) == asyncio.run(exercise(real(kafka, prefix), prefix))
    on_the_broker = sorted(map(attrgetter(*StoredRecord._fields), consume(kafka, prefix)))
    assert len(on_the_broker) > 300
    assert log.read(prefix) == on_the_broker
