"""How far, in arrival time, all workers together have read the input."""

import time
from collections import deque
from math import inf
from typing import Any

from aiokafka import TopicPartition

from spanwatch.common import clock
from spanwatch.streams.kafka.topics import Topics

DESCRIBE_SECONDS = 30  # the input topic may gain partitions


class Watermark:
    def __init__(self, admin: Any, consumer: Any, topics: Topics) -> None:
        """`consumer` must fetch nothing, or our questions would queue behind its long polls."""
        self._admin, self._consumer, self._topics = admin, consumer, topics
        self._ends: deque[tuple[float, dict[TopicPartition, int]]] = deque(maxlen=100)
        self._mark = 0.0
        self._partitions: list[TopicPartition] = []
        self._describe_at = 0.0
        self._committed: dict[TopicPartition, tuple[int, str]] = {}  # each offset with its note

    async def measure(self) -> float:
        """Every span that arrived before this is on the steps topic. Raises KafkaError if the cluster is away."""
        now, partitions = clock.now(), await self._input_partitions()
        self._ends.appendleft((now, ends := await self._consumer.end_offsets(partitions)))
        if any(each not in self._committed or self._committed[each][0] < end for each, end in ends.items()):
            group = self._topics.intake_group
            self._committed = await self._admin.list_consumer_group_offsets(group, partitions=partitions)
        marks = [self._mark_of(partition, *self._committed.get(partition, (0, ""))) for partition in partitions]
        # Never past now: a note may be from a clock that was ahead, and would fire every timer.
        self._mark = min(max(self._mark, min(marks, default=0.0)), now)
        return self._mark

    async def beginning_of(self, partition: TopicPartition) -> int:
        return int((await self._consumer.beginning_offsets([partition]))[partition])

    async def _input_partitions(self) -> list[TopicPartition]:
        if time.monotonic() >= self._describe_at:
            topic = self._topics.input
            (description,) = await self._admin.describe_topics([topic])
            self._partitions = [TopicPartition(topic, each["partition"]) for each in description["partitions"]]
            self._describe_at = time.monotonic() + DESCRIBE_SECONDS * bool(self._partitions)
        return self._partitions

    def arrived_after(self, partition: TopicPartition, offset: int) -> float:
        """The last time that we saw an input partition end before that offset, or 0."""
        return next((when for when, ends in self._ends if ends.get(partition, inf) <= offset), 0.0)

    def _mark_of(self, partition: TopicPartition, offset: int, note: str) -> float:
        was_the_end = self.arrived_after(partition, max(offset, 0))
        # In a backlog from before we looked, the commit tells: its note is the arrival of its last record.
        return max(was_the_end, float(note) if note.replace(".", "", 1).isdecimal() else 0.0)
