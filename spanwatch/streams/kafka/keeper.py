"""Decides when a worker's partitions send their output and save their state.

They do each at the same moment, so that they share their round trips to the broker.
"""

import asyncio
import time
from math import inf

from spanwatch.streams.kafka.partitions.base import Partition

OUTPUT_SECONDS = 0.25  # for observations. Signals and findings never wait.
SAVE_SECONDS = 0.5  # the least between two saves that nothing waits for
LULL_SECONDS = 0.2
STEADY_SAVE_SECONDS = 4.0  # a run is saved whole, so under light and steady input it pays to let it change often


class PartitionKeeper:
    def __init__(self, partitions: list[Partition]) -> None:
        self._partitions = partitions
        self._saves: dict[Partition, asyncio.Task[None]] = {}
        self._sent = self._last_input = -inf
        self._all_saved = time.monotonic()
        self._saved = dict.fromkeys(partitions, self._all_saved)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(OUTPUT_SECONDS)
            self._tend(time.monotonic())

    def took_input(self) -> None:
        self._last_input = now = time.monotonic()
        self._tend(now)

    def _tend(self, now: float) -> None:
        """Raises what a save has raised."""
        if now >= self._sent + OUTPUT_SECONDS:
            self._sent = now
            for partition in self._partitions:
                partition.send_output()
        for partition in [partition for partition, save in self._saves.items() if save.done()]:
            self._saves.pop(partition).result()
        for partition in self._to_save(now):
            self._saved[partition], self._saves[partition] = now, asyncio.create_task(partition.save())

    def _to_save(self, now: float) -> list[Partition]:
        free = [each for each in self._partitions if each not in self._saves]
        if now >= self._all_saved + STEADY_SAVE_SECONDS:
            self._all_saved = now
            return free  # a save with no change writes nothing
        awaited = [each for each in free if each.needs_saving()]
        rested = [each for each in free if now >= self._saved[each] + SAVE_SECONDS and each not in awaited]
        if now >= self._last_input + LULL_SECONDS:
            return awaited + [each for each in rested if each.busy or each.position != each.checkpoint.position]
        # One at a time, because no kill goes out while a checkpoint is encoded.
        return awaited + sorted((each for each in rested if each.busy), key=self._saved.__getitem__)[:1]
