"""The three stateful stages, each as the owner of one partition runs it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw
from xxhash import xxh32_intdigest

from spanwatch.alerts.stage import Alerts
from spanwatch.control.orders import STALE_SECONDS
from spanwatch.detectors.run import Summary
from spanwatch.engine.context import FleetKey
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.run import RunState
from spanwatch.engine.runs import Runs
from spanwatch.records import AnyRecord, Command, Signal
from spanwatch.spans.step import Step
from spanwatch.streams import metrics
from spanwatch.streams.checkpoint import Checkpoint, Items, Stage
from spanwatch.streams.host import Host
from spanwatch.streams.kafka.outbound import Outbound, OutgoingRecord
from spanwatch.streams.kafka.sequencer import Sequencer, in_order
from spanwatch.streams.kafka.topics import (
    OBSERVATIONS,
    RECORDS,
    STEPS,
    SUMMARIES,
    THRESHOLD,
    Observation,
    Observations,
    Topics,
    packed,
    state_of,
)

LINGER_SAVES = 30  # long enough for an owner that was paused to learn that it has been replaced
REPORT_BYTES = 64 * 1024

Covers = Callable[[dict[str, str], float], bool]

_encode = msgspec.msgpack.Encoder().encode
_VALUES: dict[str, Callable[[Raw], Any]] = {
    "on_step": msgspec.msgpack.Decoder(Step).decode,
    "on_close": msgspec.msgpack.Decoder(Summary).decode,
    "on_report": msgspec.msgpack.decode,
}


class Wiring(NamedTuple):
    host: Host
    topics: Topics
    urgent: Outbound  # steps and signals, which never queue behind a checkpoint
    bulk: Outbound


class Partition(ABC):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        self.host, self.topics, self.urgent, self.bulk = wiring
        self.topic, self.number = topic, number
        self.records: list[AnyRecord] = []
        self.position = -1  # the last record applied
        self.busy = False  # there is more to save than a position

    def restore(self, saved: Mapping[str, bytes], generation: int) -> None:
        self.checkpoint = Checkpoint(self.stages(), saved, self._write, generation, LINGER_SAVES)
        self.position = self.checkpoint.position

    @abstractmethod
    def stages(self) -> Mapping[str, Stage]: ...

    @abstractmethod
    def apply(self, data: bytes) -> None:
        """Raises ValueError if the record is not ours."""

    def send_output(self) -> None:
        """Queue what has gathered."""
        if self.records:
            signals = [record for record in self.records if isinstance(record, Signal)]
            self.urgent.put(
                *(OutgoingRecord(self.topics.signals, msgspec.json.encode(s), s.trace_id.encode()) for s in signals)
            )
            for signal in signals:
                self.host.note(signal)
            self.bulk.put(*(OutgoingRecord(self.topics.findings, data) for data in packed(self.records, RECORDS.pack)))
            metrics.count_records(self.records)
            self.records.clear()
            self.busy = True

    def erase(self, covers: Covers) -> None:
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


class RunPartition(Partition):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.runs = Runs(self.host.context, self._observe, self.records, 1 / self.topics.partitions)
        self._observations: defaultdict[int, list[Observation]] = defaultdict(list)
        self._sequencer = Sequencer(self.host.settings.limits.pending_spans / self.topics.partitions)
        self._observed = 0
        self._tick = 0.0

    def stages(self) -> Mapping[str, Stage]:
        return {"runs": self.runs, "held": self._sequencer}

    def restore(self, saved: Mapping[str, bytes], generation: int) -> None:
        super().restore(saved, generation)
        for command in self.host.gate.kills.values():
            if command.time > time.time() - STALE_SECONDS:  # given while the partition had no owner, perhaps
                self.order(command)

    def erase(self, covers: Covers) -> None:
        self.runs.closed.erase(covers)
        super().erase(covers)

    def urgent_save(self) -> bool:
        return self.runs.needs_saving()

    async def room(self) -> None:
        await super().room()
        for _ in range(200):  # bounded, because no checkpoint comes during a rebalance
            if not self.runs.needs_saving():
                break
            await asyncio.sleep(0.01)

    def order(self, command: Command) -> None:
        if not command.trace_id or self.topics.partition_of(command.trace_id) == self.number:
            self.runs.order(command)
            self.send_output()

    def apply(self, data: bytes) -> None:
        record = STEPS.unpack(data)
        self._observed = 0
        if record.steps:
            record.steps.sort(key=in_order)
            self.runs.add(self._sequencer.add(self.position, record.steps, record.sent))
            self.busy = True
        else:
            self.runs.add(self._sequencer.tick(record.tick, record.sent))
            # Only ticks fire timers, so the state is a function of the log, and a replay repeats it exactly.
            self._tick = record.tick
            self.runs.advance(record.tick)
            self.runs.closed.expire(record.tick)
        self.busy = self.busy or bool(self.runs.touched)
        super().send_output()

    def _observe(self, detector: str, agent: str, subject: str, hook: str, value: Any, run: RunState) -> None:
        data = _encode(value)
        if len(data) + len(subject) > REPORT_BYTES:
            raise ValueError(f"a report may take {REPORT_BYTES // 1024} KiB at most")
        self._observed += 1
        partition = xxh32_intdigest(f"{agent}\0{subject}".encode()) % self.topics.partitions
        self._observations[partition].append(
            Observation(
                self.position,
                self._observed,
                detector,
                agent,
                subject,
                hook,
                run.trace_id,
                run.span_id,
                run.now,
                Raw(data),
            )
        )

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
        records = packed(metrics.summarize(self.runs), lambda some: SUMMARIES.pack((some, [])))
        self.bulk.put(*(OutgoingRecord(self.topics.summaries, data) for data in records))
        return super()._take_output()


class FleetPartition(Partition):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.fleets = Fleets(self.host.context, self._publish, self.records, 1 / self.topics.partitions)
        self._seen: dict[int, tuple[int, int]] = {}  # the last observation of each source
        self._published: dict[FleetKey, Any] = {}

    def stages(self) -> Mapping[str, Stage]:
        def restore(_key: str, value: bytes) -> None:
            self._seen = msgspec.msgpack.decode(value, type=dict[int, tuple[int, int]])

        return {"fleets": self.fleets, "sources": Items(lambda: {"seen": _encode(self._seen)}, restore)}

    def apply(self, data: bytes) -> None:
        record = OBSERVATIONS.unpack(data)
        seen, observe = self._seen.get(record.source, (-1, 0)), self.fleets.observe
        for it in record.observations:
            if (it.offset, it.number) > seen:
                seen = it.offset, it.number
                observe(it.detector, it.agent, it.subject, it.hook, _VALUES[it.hook](it.value), it)
        self._seen[record.source] = seen
        if record.tick:
            self.fleets.advance(record.tick)
        self.busy = self.busy or bool(self.fleets.touched)

    def _publish(self, key: FleetKey, value: Any) -> None:
        self._published[key] = value

    def send_output(self) -> None:
        super().send_output()
        self.bulk.put(*(threshold(self.topics, key, value) for key, value in self._published.items()))
        self._published.clear()


def threshold(topics: Topics, key: FleetKey, value: Any) -> OutgoingRecord:
    return OutgoingRecord(topics.thresholds, None if value is None else THRESHOLD.pack(value), _encode(key))


class AlertsPartition(Partition):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.alerts = Alerts(self.host.settings.alerts, self.host.console_url, self._produce)
        self._saving = asyncio.Lock()

    async def _produce(self, topic: str, key: bytes, value: bytes) -> None:
        await asyncio.wait_for(self.bulk.producer.send_and_wait(topic, value, key), 30)

    def stages(self) -> Mapping[str, Stage]:
        return {"alerts": Items(self.alerts.changes, self.alerts.restore)}

    def apply(self, data: bytes) -> None:
        self.alerts.apply(RECORDS.unpack(data), time.time())

    def send_output(self) -> None:
        self.alerts.advance(time.time())
        records = packed(self.alerts.drain(), lambda some: SUMMARIES.pack(([], some)))
        self.bulk.put(*(OutgoingRecord(self.topics.summaries, data) for data in records))
        self.busy = True  # time alone changes it, and a save with no change writes nothing

    def erase(self, covers: Covers) -> None:
        self.alerts.erase(covers)
        super().erase(covers)

    def urgent_save(self) -> bool:
        return self.alerts.urgent

    async def save(self) -> None:
        async with self._saving:
            await super().save()
            self.alerts.saved()
