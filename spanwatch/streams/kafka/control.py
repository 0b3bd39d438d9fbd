"""What the owner of the findings partition does beside it: deliver alerts, and keep the history for the console."""

import asyncio
import logging
import shutil
import time
from contextlib import closing, suppress
from typing import Any

from aiokafka.errors import KafkaError

from spanwatch import clock
from spanwatch.detectors.run import Summary
from spanwatch.history.recordings import folder_beside
from spanwatch.records import AnyRecord
from spanwatch.spans.recording.parts import RecordingPart, decode_part
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.archive import Archive, SetAside, history_path
from spanwatch.streams.host import Host
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.tail import Tail, tail
from spanwatch.streams.kafka.topics import RECORDS, STEPS, SUMMARIES

log = logging.getLogger(__name__)

CONTROL = ("spanwatch control", "", "")  # among the thresholds: the control process's URL
BATCH_SECONDS = 0.25
BATCH_STEPS = 50_000


def drop_recordings(host: Host) -> None:
    """Only the control process erases and expires them, so no other worker may keep any. The topic has them all."""
    shutil.rmtree(folder_beside(history_path(host.settings)), ignore_errors=True)


class Control:
    def __init__(self, partition: AlertsPartition, options: dict[str, Any]) -> None:
        self.partition = partition
        self.positions: dict[str, int] = {}  # the next offset of each TOPIC/PARTITION, as far as history has it
        self.open = False
        self._options = options

    async def run(self) -> None:
        partition = self.partition
        host: Host = partition.host
        log.info("this is the control process")
        with closing(Archive(host.settings)) as archive:
            host.alerts, host.history, self.open = partition.alerts, archive, True
            partition.bulk.put(outgoing.threshold(partition.topics, CONTROL, host.url))
            try:
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(partition.alerts.deliver())
                    tasks.create_task(self._excuse_silence(archive))
                    while True:
                        with suppress(KafkaError, SetAside):
                            await self._follow(archive)
                        await asyncio.sleep(1)
            finally:
                self.open = False

    async def _follow(self, archive: Archive) -> None:
        """A new history file starts from the beginning of the topics, which rebuilds it."""
        topics = self.partition.topics
        self.positions = await archive.positions()
        if not folder_beside(archive.path).exists():
            self.positions = {name: at for name, at in self.positions.items() if not name.startswith(topics.recordings)}
        names = topics.steps, topics.summaries, topics.findings, topics.commands, topics.recordings
        async with tail(self._options, *names) as source:
            for each in source.partitions:
                if offset := self.positions.get(f"{each.topic}/{each.partition}"):
                    source.consumer.seek(each, offset)
            while True:
                await self._store_batch(source, archive)
                metrics.LAG.labels("history").set(await source.lag())

    async def _store_batch(self, source: Tail, archive: Archive) -> None:
        steps: list[Step] = []
        summaries: list[Summary] = []
        others: list[AnyRecord] = []
        parts: list[RecordingPart] = []
        topics, positions = self.partition.topics, {}
        deadline = time.monotonic() + BATCH_SECONDS
        while time.monotonic() < deadline and len(steps) < BATCH_STEPS:
            if not (records := await source.read()):
                continue
            for record in records:
                positions[f"{record.topic}/{record.partition}"] = record.offset + 1
                with suppress(ValueError):  # its own stage has set it aside
                    if record.topic == topics.steps:
                        steps += STEPS.unpack(record.value or b"").steps
                    elif record.topic == topics.summaries:
                        runs, incidents = SUMMARIES.unpack(record.value or b"")
                        summaries += runs
                        others += incidents
                    elif record.topic == topics.recordings:
                        parts += self._read_part(record)
                    else:
                        others += RECORDS.unpack(record.value or b"")
            await asyncio.sleep(0.05)  # history is in no hurry, and fewer fetches cost less
        now = clock.now()
        agents = {run.agent for run in summaries if run.last_arrival > now - 60}
        if any(step.arrival < now - 60 for step in steps[-1:]):
            agents |= self.partition.alerts.settings.expected_agents.keys()  # in a backlog, silence proves nothing
        self.partition.alerts.heard(agents, now)
        await archive.record(parts)
        await archive.write(steps, summaries, others, positions)
        self.positions |= positions

    def _read_part(self, record: Any) -> list[RecordingPart]:
        try:
            part = decode_part(record.value or b"")
        except ValueError as error:
            self.partition.host.set_aside("kafka", f"{record.topic}[{record.partition}]@{record.offset}", str(error))
            return []
        part.time = min(record.timestamp / 1000, clock.now())
        return [part]

    async def _excuse_silence(self, archive: Archive) -> None:
        """Agents are heard on the way to history, so while that is held up their silence proves nothing."""
        alerts = self.partition.alerts
        while True:
            await asyncio.sleep(BATCH_SECONDS)
            if archive.problem:
                alerts.heard(alerts.settings.expected_agents, clock.now())
