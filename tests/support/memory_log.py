"""Kafka's topics in memory. tests/hosts/test_memory_log.py holds it to what a real broker does."""

import asyncio
import random
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from aiokafka.errors import MessageSizeTooLargeError, RequestTimedOutError, UnknownTopicOrPartitionError
from aiokafka.partitioner import DefaultPartitioner

from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.topics import Topic

LARGEST_RECORD = 2**20


class StoredRecord(NamedTuple):
    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None


class MemoryLog:
    def __init__(self, topics: Iterable[Topic]) -> None:
        self._topics: dict[str, list[list[StoredRecord]]] = {
            topic.name: [[] for _ in range(topic.partitions)] for topic in topics
        }
        self._first: dict[str, int] = {}  # the oldest offset, where retention has moved it

    def expire(self, topic: str) -> None:
        """Retention takes all that a topic of one partition has now."""
        self._first[topic] = len(self._topics[topic][0])

    def place(self, record: OutgoingRecord) -> int:
        """The record's partition. Raises what aiokafka does if it has none."""
        assert record.key is not None or record.value is not None
        if record.topic not in self._topics:
            raise UnknownTopicOrPartitionError
        if len(record.value or b"") + len(record.key or b"") > LARGEST_RECORD:
            raise MessageSizeTooLargeError
        numbers = list(range(len(self._topics[record.topic])))
        return DefaultPartitioner()(record.key, numbers, numbers) if record.partition is None else record.partition

    def append(self, record: OutgoingRecord) -> StoredRecord:
        number = self.place(record)
        records = self._topics[record.topic][number]
        records.append(StoredRecord(record.topic, number, len(records), record.key, record.value))
        return records[-1]

    def read(self, topic: str, partition: int | None = None, start: int = 0) -> list[StoredRecord]:
        chosen = self._topics[topic] if partition is None else [self._topics[topic][partition]]
        return [record for records in chosen for record in records[max(start, self._first.get(topic, 0)) :]]

    def table(self, topic: str, partition: int) -> dict[bytes, bytes]:
        """What compaction leaves: the last value of each key, unless that is a tombstone."""
        latest = {record.key: record.value for record in self.read(topic, partition)}
        return {key: value for key, value in latest.items() if key and value is not None}


class MemoryProducer:
    """Its records reach the log when the test says so: in order within a partition, and in any order across them."""

    def __init__(self, log: MemoryLog, rng: random.Random) -> None:
        self._log, self._rng = log, rng
        self._queues: defaultdict[tuple[str, int], deque[tuple[OutgoingRecord, asyncio.Future]]] = defaultdict(deque)

    async def send(self, topic: str, value: bytes | None, key: bytes | None, partition: int | None) -> asyncio.Future:
        number = self._log.place(record := OutgoingRecord(topic, value, key, partition))
        future = asyncio.get_running_loop().create_future()
        self._queues[topic, number].append((record._replace(partition=number), future))
        return future

    def deliver(self, most: float = float("inf"), lose_answers: bool = False) -> int:
        """Returns how many records it has delivered."""
        delivered = 0
        while self._queues and delivered < most:
            queue = self._queues[place := self._rng.choice(list(self._queues))]
            record, future = queue.popleft()
            if not queue:
                del self._queues[place]
            stored, delivered = self._log.append(record), delivered + 1
            if lose_answers and not future.done():
                future.set_exception(RequestTimedOutError())
                future.exception()  # the writer stops at its first failure, and never looks at the others
            elif not future.done():
                future.set_result(stored)
        return delivered
