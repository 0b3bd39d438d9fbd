"""Stores in history what is new on the other topics, and knows how far it has come."""

from collections.abc import AsyncIterator
from math import inf
from typing import Any

from aiokafka import TopicPartition

from spanwatch.streams import metrics
from spanwatch.streams.kafka.history import carrying
from spanwatch.streams.kafka.history.copy import HistoryCopy
from spanwatch.streams.kafka.history.puller import Offsets, Puller
from spanwatch.streams.kafka.history.sources import HistoryInput
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.partitions.base import Wiring


def _name(place: Any) -> str:
    return f"{place.topic}/{place.partition}"


class Feed:
    def __init__(self, wiring: Wiring, copy: HistoryCopy, positions: dict[str, int]) -> None:
        """`positions` has the next offset of each TOPIC/PARTITION."""
        self._host, self._topics, self._out, self._copy = wiring.host, wiring.topics, wiring.bulk, copy
        # The recordings topic is read from its start, to learn which stored parts still need their tombstones.
        self._first_new_part = {name: at for name, at in positions.items() if name.startswith(self._topics.recordings)}
        self._positions = positions | dict.fromkeys(self._first_new_part, 0)
        self._stored_parts: dict[tuple[int, bytes], float] = {}  # when each came, by its partition and key

    def has(self, topic: str, offset: int) -> bool:
        return self._positions.get(f"{topic}/0", 0) > offset

    async def store_new(self, sources: Puller) -> AsyncIterator[HistoryInput]:
        """Yields each batch once it is stored. `has` counts it when the caller has dealt with it too."""
        ends = await sources.ends()
        starts = {partition: self._start(partition, end) for partition, end in ends.items()}
        self._show_lag(starts, ends)
        async for records, reached in sources.batches(starts, ends):
            self._report_gaps(records, starts, reached)
            positions = self._positions | {_name(partition): at for partition, at in reached.items()}
            batch = HistoryInput()
            await batch.read(filter(self._is_new, records), self._topics, self._host)
            if batch:
                await self._store(batch, positions)  # ticks alone are not worth a write
            self._note_parts(records)
            yield batch
            self._positions = positions
            starts |= reached
            self._show_lag(starts, ends)

    def delete_stored_parts(self, before: float = inf) -> None:
        """Takes the parts of recordings that came before then out of their topic."""
        for partition, key in [place for place, came in self._stored_parts.items() if came < before]:
            self._out.put(OutgoingRecord(self._topics.recordings, None, key, partition))
            del self._stored_parts[partition, key]

    def _start(self, partition: TopicPartition, end: int) -> int:
        position = self._positions.get(_name(partition), 0)
        if position <= end and self._first_new_part.get(_name(partition), 0) <= end:
            return position
        self._first_new_part.pop(_name(partition), None)  # the topic has been made anew
        return 0

    def _is_new(self, record: Any) -> bool:
        is_part = record.topic == self._topics.recordings
        return not (is_part and record.offset < self._first_new_part.get(_name(record), 0))

    async def _store(self, batch: HistoryInput, positions: dict[str, int]) -> None:
        for piece in batch.pieces:
            carrying.receive(piece, self._copy.path)
        await self._copy.record(batch.parts)
        await self._copy.write(batch.steps, batch.summaries, batch.records, positions)

    def _note_parts(self, records: list[Any]) -> None:
        for record in (record for record in records if record.topic == self._topics.recordings):
            if record.value:
                self._stored_parts[record.partition, record.key] = record.timestamp / 1000
            else:
                self._stored_parts.pop((record.partition, record.key), None)

    def _report_gaps(self, records: list[Any], starts: Offsets, reached: Offsets) -> None:
        """The steps topic is left out, because what is missing there may be only ticks."""
        for partition, end in reached.items():
            if partition.topic in (self._topics.summaries, self._topics.findings) and (start := starts[partition]):
                read = sum((record.topic, record.partition) == partition for record in records)
                if lost := end - start - read:
                    reason = f"{lost:,} records passed the topic's retention before history could read them"
                    self._host.set_aside("kafka", f"{partition.topic}[{partition.partition}]@{start}", reason, lost)

    @staticmethod
    def _show_lag(starts: Offsets, ends: Offsets) -> None:
        metrics.LAG.labels("history").set(sum(max(0, end - starts[partition]) for partition, end in ends.items()))
