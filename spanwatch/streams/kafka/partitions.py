"""The three stateful stages, each as the owner of one partition runs it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from spanwatch.alerts.stage import Alerts
from spanwatch.control.orders import STALE_SECONDS
from spanwatch.detectors.run import Summary
from spanwatch.engine.context import FleetKey
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.observation import Observation
from spanwatch.engine.runs import Runs
from spanwatch.engine.stage import Output, Stage, State
from spanwatch.records import AnyRecord, Command, Erasure, Signal
from spanwatch.streams import metrics
from spanwatch.streams.checkpoint import Checkpoint, Items
from spanwatch.streams.host import Host
from spanwatch.streams.kafka.outbound import Outbound, OutgoingRecord
from spanwatch.streams.kafka.sequencer import Sequencer, in_order
from spanwatch.streams.kafka.topics import (
    OBSERVATIONS,
    PEOPLE,
    RECORDS,
    STEPS,
    SUMMARIES,
    THRESHOLD,
    Observations,
    Topics,
    packed,
    state_of,
)

LINGER_SAVES = 30  # long enough for an owner that was paused to learn that it has been replaced

_encode = msgspec.msgpack.Encoder().encode


class Wiring(NamedTuple):
    host: Host
    topics: Topics
    urgent: Outbound  # steps and signals, which never queue behind a checkpoint
    bulk: Outbound


class Partition(ABC):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        self.host, self.topics, self.urgent, self.bulk = wiring
        self.topic, self.number = topic, number
        self.position = -1  # the last record applied
        self.busy = False  # there is more to save than a position

    def restore(self, saved: Mapping[str, bytes], generation: int) -> None:
        self.checkpoint = Checkpoint(self.state(), saved, self._write, generation, LINGER_SAVES)
        self.position = self.checkpoint.position

    @abstractmethod
    def state(self) -> Mapping[str, State]: ...

    @abstractmethod
    def apply(self, data: bytes) -> None:
        """Raises ValueError if the record is not ours."""

    @abstractmethod
    def send_output(self) -> None:
        """Queue what has gathered."""

    @abstractmethod
    def adopt_settings(self) -> None: ...

    def hear(self, record: AnyRecord) -> None:
        """Take in a record of the commands topic."""
        if isinstance(record, Erasure):
            self.checkpoint.sweep()

    def urgent_save(self) -> bool:
        return False

    async def room(self) -> None:
        """Returns when it can take more input."""
        await self.bulk.room()

    async def save(self) -> None:
        with metrics.CHECKPOINTS.time():
            await self.checkpoint.save(lambda: self.position, self._take_output)

    def _take_output(self) -> Callable[[], Awaitable[None]]:
        self.send_output()
        self.busy = False

        async def deliver() -> None:
            await self.urgent.flush()
            await self.bulk.flush()

        return deliver

    async def _write(self, items: dict[str, bytes | None]) -> None:
        # To the table's changelog, but not by Faust's producer, which only logs a failed write.
        topic, number = state_of(self.topic), self.number
        self.bulk.put(
            *(OutgoingRecord(topic, value, f"{number}/{key}".encode(), number) for key, value in items.items())
        )
        await self.bulk.flush()


class EnginePartition(Partition):
    stage: Stage[Any]

    def hear(self, record: AnyRecord) -> None:
        super().hear(record)
        self.stage.hear(record)
        self._send(self.stage.drain())

    def adopt_settings(self) -> None:
        self.stage.adopt_settings()

    def urgent_save(self) -> bool:
        return self.stage.needs_saving()

    def send_output(self) -> None:
        self._send(self.stage.drain())

    def _send(self, output: Output) -> None:
        topics = self.topics
        signals = [record for record in output.records if isinstance(record, Signal)]
        self.urgent.put(*(OutgoingRecord(topics.signals, msgspec.json.encode(s), s.trace_id.encode()) for s in signals))
        self.host.announce(output)
        self.bulk.put(*(OutgoingRecord(topics.findings, data) for data in packed(output.records, RECORDS.pack)))
        self.bulk.put(*(threshold(topics, key, value) for key, value in output.published.items()))
        if output.records or output.closed or output.published:
            self.busy = True


class RunPartition(EnginePartition):
    stage: Runs

    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.stage = Runs(self.host.context, 1 / self.topics.partitions)
        self._observations: defaultdict[int, list[Observation]] = defaultdict(list)
        self._summaries: list[Summary] = []
        self._sequencer = Sequencer(self.host.settings.limits.pending_spans / self.topics.partitions)
        self._tick = 0.0

    def state(self) -> Mapping[str, State]:
        return {**self.stage.state(), "held": self._sequencer}

    def restore(self, saved: Mapping[str, bytes], generation: int) -> None:
        super().restore(saved, generation)
        for command in self.host.orders.kills.values():
            if command.time > time.time() - STALE_SECONDS:  # given while the partition had no owner, perhaps
                self.hear(command)

    def hear(self, record: AnyRecord) -> None:
        trace_id = record.trace_id if isinstance(record, Command) else ""
        if not trace_id or self.topics.partition_of(trace_id) == self.number:
            super().hear(record)

    async def room(self) -> None:
        await super().room()
        for _ in range(200):  # bounded, because no checkpoint comes during a rebalance
            if not self.stage.needs_saving():
                break
            await asyncio.sleep(0.01)

    def apply(self, data: bytes) -> None:
        record = STEPS.unpack(data)
        if record.steps:
            record.steps.sort(key=in_order)
            steps = self._sequencer.add(self.position, record.steps, record.sent)
        else:
            steps = self._sequencer.tick(record.tick, record.sent)
        self.stage.take(steps)
        if not record.steps:
            # Only ticks fire timers, so the state is a function of the log, and a replay repeats it exactly.
            self._tick = record.tick
            self.stage.advance(record.tick)
        self.busy = self.busy or bool(record.steps or steps)
        self._send(self.stage.drain())

    def _send(self, output: Output) -> None:
        super()._send(output)
        self._summaries += output.summaries
        for number, observation in enumerate(output.observations, 1):
            observation.offset, observation.number = self.position, number
            self._observations[self.topics.fleet_partition_of(observation)].append(observation)

    def send_output(self) -> None:
        super().send_output()
        topic = self.topics.observations
        for partition, observations in self._observations.items():
            records = packed(observations, lambda some: OBSERVATIONS.pack(Observations(self.number, some)))
            self.bulk.put(*(OutgoingRecord(topic, data, None, partition) for data in records))
        self._observations.clear()
        if self._tick:
            self.bulk.put(
                OutgoingRecord(topic, OBSERVATIONS.pack(Observations(self.number, [], self._tick)), None, self.number)
            )
            self._tick = 0.0

    def _take_output(self) -> Callable[[], Awaitable[None]]:
        self._send(self.stage.drain(progress=True))
        records = packed(self._summaries, lambda some: SUMMARIES.pack((some, [])))
        self.bulk.put(*(OutgoingRecord(self.topics.summaries, data) for data in records))
        self._summaries = []
        return super()._take_output()


class FleetPartition(EnginePartition):
    stage: Fleets

    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.stage = Fleets(self.host.context, 1 / self.topics.partitions)
        self._seen: dict[int, tuple[int, int]] = {}  # the last observation of each source

    def state(self) -> Mapping[str, State]:
        def restore(_key: str, value: bytes) -> None:
            self._seen = msgspec.msgpack.decode(value, type=dict[int, tuple[int, int]])

        return {**self.stage.state(), "sources": Items(lambda: {"seen": _encode(self._seen)}, restore)}

    def apply(self, data: bytes) -> None:
        record = OBSERVATIONS.unpack(data)
        fresh = record.observations
        if record.source != PEOPLE:
            seen = self._seen.get(record.source, (-1, 0))
            fresh = [each for each in fresh if (each.offset, each.number) > seen]
            self._seen[record.source] = (fresh[-1].offset, fresh[-1].number) if fresh else seen
        self.stage.take(fresh)
        if record.tick:
            self.stage.advance(record.tick)
        self.busy = self.busy or bool(fresh)


def threshold(topics: Topics, key: FleetKey, value: Any) -> OutgoingRecord:
    return OutgoingRecord(topics.thresholds, None if value is None else THRESHOLD.pack(value), _encode(key))


class AlertsPartition(Partition):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.alerts = Alerts(self.host.settings.alerts, self.host.console_url, self._produce)
        self._saving = asyncio.Lock()

    async def _produce(self, topic: str, key: bytes, value: bytes) -> None:
        await asyncio.wait_for(self.bulk.producer.send_and_wait(topic, value, key), 30)

    def state(self) -> Mapping[str, State]:
        return {"alerts": Items(self.alerts.changes, self.alerts.restore)}

    def apply(self, data: bytes) -> None:
        self.alerts.apply(RECORDS.unpack(data), time.time())

    def send_output(self) -> None:
        self.alerts.advance(time.time())
        records = packed(self.alerts.drain(), lambda some: SUMMARIES.pack(([], some)))
        self.bulk.put(*(OutgoingRecord(self.topics.summaries, data) for data in records))
        self.busy = True  # time alone changes it, and a save with no change writes nothing

    def hear(self, record: AnyRecord) -> None:
        super().hear(record)
        if isinstance(record, Erasure):
            self.alerts.apply([record], time.time())

    def adopt_settings(self) -> None:
        self.alerts.configure(self.host.settings.alerts)

    def urgent_save(self) -> bool:
        return self.alerts.urgent

    async def save(self) -> None:
        async with self._saving:
            await super().save()
            self.alerts.saved()
