"""Feeds a worker's partitions from their topics, from one rebalance to the next.

Faust could stream these records, but it costs more for each than their detection does, and it fetches on a thread
that must take turns with ours.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.commits import Commits
from spanwatch.streams.kafka.keeper import PartitionKeeper
from spanwatch.streams.kafka.partitions.base import Owned, Partition
from spanwatch.streams.kafka.tail import LONG_POLL_SECONDS, Tail, tail

COMMIT_SECONDS = 2.0
TURN_SECONDS = 0.005  # then the rest of the process has a turn
RETRY_SECONDS = 1.0

Offsets = Mapping[TopicPartition, int]


class StageReader:
    def __init__(self, owned: Owned, options: dict[str, Any], commit: Callable[[Offsets], Awaitable[bool]]) -> None:
        """Positions come from the checkpoints, and `commit` only shows the lag to others."""
        self.partitions = {TopicPartition(*place): partition for place, partition in owned.items()}
        self.progress = time.monotonic()  # when it last took a record
        self._options, self._commit = options, commit
        self._keeper = PartitionKeeper(list(owned.values()))
        self._commits = Commits(self._commit_moved, COMMIT_SECONDS)
        self._committed: dict[TopicPartition, int] = {}
        self._source: Tail | None = None

    async def run(self) -> None:
        """Raises UserError at a record from a newer spanwatch."""
        jobs = [asyncio.create_task(job) for job in (self._read(), self._keeper.run(), self._commits.run())]
        try:
            await next(asyncio.as_completed(jobs))
        finally:
            for job in jobs:
                job.cancel()
            await asyncio.wait(jobs)

    async def _read(self) -> None:
        while True:
            start = {place: partition.position + 1 for place, partition in self.partitions.items()}
            with suppress(KafkaError):
                async with tail(self._options, start=start) as self._source:
                    while True:
                        await self._take(await self._source.batches(LONG_POLL_SECONDS))
            self._source = None
            await asyncio.sleep(RETRY_SECONDS)

    async def _take(self, batches: Mapping[TopicPartition, list[Any]]) -> None:
        turn_ends = time.monotonic() + TURN_SECONDS
        for place, records in batches.items():
            partition = self.partitions[place]
            for record in records:
                _apply(partition, record)
                self.progress = time.monotonic()
                if self.progress > turn_ends or partition.needs_saving():
                    self._keeper.took_input()
                    await partition.room()
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + TURN_SECONDS
            self._commits.count(len(records))
        if batches:
            self._keeper.took_input()
            await partition.room()

    async def _commit_moved(self) -> None:
        if source := self._source:
            with suppress(KafkaError):
                offsets = {place: await source.consumer.position(place) for place in self.partitions}
                moved = dict(offsets.items() - self._committed.items())
                if moved and await self._commit(moved):
                    self._committed |= moved

    async def has_read(self, ends: Offsets) -> bool:
        return self._source is not None and await self._source.reached(ends)

    def lag(self, topic: str) -> int:
        if not (source := self._source):
            return 0
        return sum(
            max(0, (source.consumer.highwater(place) or 0) - partition.position - 1)
            for place, partition in self.partitions.items()
            if place.topic == topic
        )


def _apply(partition: Partition, record: Any) -> None:
    if (lost := record.offset - partition.position - 1) < 0:
        return
    if lost and partition.position >= 0:
        partition.bulk.put(*outgoing.loss(partition.topics, record.topic, record.partition, lost))
    partition.take(record.offset, record.value or b"")
