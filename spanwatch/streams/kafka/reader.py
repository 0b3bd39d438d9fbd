"""Feeds a worker's partitions from their topics, from one rebalance to the next, and decides when they save.

Faust could stream these records, but it costs more for each than their detection does, and it fetches on a thread
that must take turns with ours.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any

from aiokafka import TopicPartition

from spanwatch.streams.kafka.commits import Commits
from spanwatch.streams.kafka.consumers import Offsets, consuming, persist, seek, take
from spanwatch.streams.kafka.partitions.base import Partition, Wiring
from spanwatch.streams.tasks import race

COMMIT_SECONDS = 2.0
TURN_SECONDS = 0.005  # then the rest of the process has a turn
OUTPUT_SECONDS = 0.25  # for observations. Signals and findings never wait.
SAVE_SECONDS = 0.5  # the least between two saves that nothing waits for
LULL_SECONDS = 0.2
STEADY_SAVE_SECONDS = 4.0  # a run is saved whole, so under light and steady input it pays to let it change often


class StageReader:
    def __init__(self, wiring: Wiring, commit: Callable[[Offsets], Awaitable[bool]]) -> None:
        """Positions come from the checkpoints, and `commit` only shows the lag to others."""
        self.progress = time.monotonic()  # when it last took a record, or found none
        self._wiring, self._commit = wiring, commit
        self._partitions = {TopicPartition(*place): partition for place, partition in wiring.owned.items()}
        self._commits = Commits(self._commit_moved, COMMIT_SECONDS)
        self._committed: Offsets = {}
        self._ends: Offsets = {}
        self._saves: dict[Partition, asyncio.Task[None]] = {}
        self._sent = self._last_input = -inf
        self._all_saved = time.monotonic()
        self._saved = dict.fromkeys(self._partitions.values(), self._all_saved)

    async def run(self) -> None:
        """Raises UserError at a record from a newer spanwatch."""
        await race(persist(self._read), self._keep_tending(), self._commits.run())

    def _next_offsets(self) -> Offsets:
        return {place: partition.position + 1 for place, partition in self._partitions.items()}

    async def _read(self) -> None:
        async with consuming(self._wiring.options) as consumer:
            consumer.assign(list(self._partitions))
            seek(consumer, self._next_offsets())
            while True:
                records = await take(consumer)
                self._ends = {place: consumer.highwater(place) or 0 for place in self._partitions}
                await self._apply(records)

    async def _apply(self, records: list[Any]) -> None:
        turn_began = self.progress = time.monotonic()
        for record in records:
            partition = self._partitions[record.topic, record.partition]
            partition.take(record.offset, record.value or b"")
            self._last_input = self.progress = time.monotonic()
            if self.progress > turn_began + TURN_SECONDS or partition.needs_saving() or record is records[-1]:
                self._tend()
                await partition.room()
                await asyncio.sleep(0)
                turn_began = time.monotonic()
        self._commits.count(len(records))

    def lag(self, topic: str) -> int:
        offsets = self._next_offsets()
        return sum(max(0, end - offsets[place]) for place, end in self._ends.items() if place.topic == topic)

    async def _commit_moved(self) -> None:
        moved = dict(self._next_offsets().items() - self._committed.items())
        if moved and await self._commit(moved):
            self._committed |= moved

    async def _keep_tending(self) -> None:
        while True:
            await asyncio.sleep(OUTPUT_SECONDS)
            self._tend()

    def _tend(self) -> None:
        """Partitions send and save at the same moments, to share round trips. Raises what a save has raised."""
        now = time.monotonic()
        if now >= self._sent + OUTPUT_SECONDS:
            self._sent = now
            for partition in self._partitions.values():
                partition.send_output()
        for partition in [partition for partition, save in self._saves.items() if save.done()]:
            self._saves.pop(partition).result()
        for partition in self._to_save(now):
            self._saved[partition], self._saves[partition] = now, asyncio.create_task(partition.save())

    def _to_save(self, now: float) -> list[Partition]:
        free = [each for each in self._partitions.values() if each not in self._saves]
        if now >= self._all_saved + STEADY_SAVE_SECONDS:
            self._all_saved = now
            return free  # a save with no change writes nothing
        awaited = [each for each in free if each.needs_saving()]
        rested = [each for each in free if now >= self._saved[each] + SAVE_SECONDS and each not in awaited]
        if now >= self._last_input + LULL_SECONDS:
            return awaited + [each for each in rested if each.busy or each.position != each.checkpoint.position]
        # One at a time, because no kill goes out while a checkpoint is encoded.
        return awaited + sorted((each for each in rested if each.busy), key=self._saved.__getitem__)[:1]
