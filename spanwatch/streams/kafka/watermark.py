"""How far, in arrival time, all workers together have read the input."""

from collections import deque
from typing import Any

from aiokafka import TopicPartition

from spanwatch import clock
from spanwatch.streams.kafka.topics import Topics


class Watermark:
    def __init__(self, admin: Any, consumer: Any, topics: Topics) -> None:
        self._admin, self._consumer, self._topics = admin, consumer, topics
        self._ends: deque[tuple[float, dict[TopicPartition, int]]] = deque(maxlen=100)
        self._mark = 0.0

    async def measure(self) -> float:
        """Every span that arrived before this is on the steps topic. Raises KafkaError if the cluster is away."""
        now, topic = clock.now(), self._topics.input
        (description,) = await self._admin.describe_topics([topic])
        partitions = [TopicPartition(topic, each["partition"]) for each in description["partitions"]]
        self._ends.appendleft((now, await self._consumer.end_offsets(partitions)))
        committed = await self._admin.list_consumer_group_offsets(self._topics.intake_group, partitions=partitions)
        marks = [self._mark_of(partition, *committed.get(partition, (0, ""))) for partition in partitions]
        # Never past now: a note may be from a clock that was ahead, and would fire every timer.
        self._mark = min(max(self._mark, min(marks, default=0.0)), now)
        return self._mark

    def _mark_of(self, partition: TopicPartition, offset: int, note: str) -> float:
        was_the_end = next((when for when, ends in self._ends if ends.get(partition, 0) <= max(offset, 0)), 0.0)
        # In a backlog from before we looked, the commit tells: its note is the arrival of its last record.
        return max(was_the_end, float(note) if note.replace(".", "", 1).isdecimal() else 0.0)
