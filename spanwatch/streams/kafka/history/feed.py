"""Stores in history what is new on the other topics, and knows how far it has come."""

from collections.abc import AsyncIterator
from contextlib import suppress
from math import inf
from typing import Any

from aiokafka import TopicPartition

from spanwatch.common import clock
from spanwatch.recording.parts import RecordingPart, decode_part
from spanwatch.streams import metrics
from spanwatch.streams.archive import Batch
from spanwatch.streams.kafka.consumers import Offsets, Puller
from spanwatch.streams.kafka.history import carrying
from spanwatch.streams.kafka.history.copy import HistoryCopy
from spanwatch.streams.kafka.outgoing import RECORDS, STEPS, SUMMARIES, OutgoingRecord
from spanwatch.streams.kafka.partitions.base import Wiring
from spanwatch.streams.kafka.topics import Topics

RECENT_SECONDS = 60  # spans that are older belong to a backlog


def source_topics(topics: Topics) -> tuple[str, ...]:
    return topics.steps, topics.summaries, topics.findings, topics.commands, topics.recordings, topics.carried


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

    async def store_new(self, sources: Puller) -> AsyncIterator[Batch]:
        """Yields each batch once it is stored."""
        ends = await sources.ends()
        starts = {partition: self._start(partition, end) for partition, end in ends.items()}
        self._show_lag(starts, ends)
        async for records, reached in sources.batches(starts, ends):
            self._report_gaps(records, starts, reached)
            self._positions |= {_name(partition): at for partition, at in reached.items()}
            batch, parts = Batch(), []
            async for record in self._host.turns.share(records):
                if record.topic == self._topics.recordings:
                    parts += self._read_part(record)
                elif record.value:
                    with suppress(ValueError):  # its own stage has set it aside
                        self._read(record.topic, record.value, batch)
            await self._copy.record(parts)
            if parts or batch or any(record.topic == self._topics.carried for record in records):
                await self._copy.write(batch, self._positions)  # ticks alone are not worth a write
            self._note_agents(batch)
            yield batch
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

    def _read(self, topic: str, value: bytes, batch: Batch) -> None:
        if topic == self._topics.steps:
            batch.steps += STEPS.unpack(value).steps
        elif topic == self._topics.summaries:
            runs, incidents = SUMMARIES.unpack(value)
            batch.summaries += runs
            batch.records += incidents
        elif topic == self._topics.carried:
            carrying.receive(value, self._copy.path)
        else:
            batch.records += RECORDS.unpack(value)

    def _read_part(self, record: Any) -> list[RecordingPart]:
        """The part, unless history has it already."""
        if not record.value:
            self._stored_parts.pop((record.partition, record.key), None)
            return []
        came = self._stored_parts[record.partition, record.key] = record.timestamp / 1000
        if record.offset < self._first_new_part.get(_name(record), 0):
            return []
        try:
            part = decode_part(record.value)
        except ValueError as error:
            self._host.set_aside("kafka", f"{record.topic}[{record.partition}]@{record.offset}", str(error))
            return []
        part.time = min(came, clock.now())
        return [part]

    def _note_agents(self, batch: Batch) -> None:
        """Alerts learn here which agents are sending. In a backlog, silence proves nothing."""
        alerts, now = self._host.alerts, clock.now()
        agents = {run.agent for run in batch.summaries if run.last_arrival > now - RECENT_SECONDS}
        if batch.steps and batch.steps[-1].arrival < now - RECENT_SECONDS:
            agents |= alerts.settings.expected_agents.keys()
        alerts.heard(agents, now)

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
