"""What the stages have in common: a position in their topic, their output, and their checkpoint."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from spanwatch.common.errors import UserError
from spanwatch.control.records import AnyRecord, Erasure, Signal
from spanwatch.detectors.run import Summary
from spanwatch.engine.stage import Output, Stage, State
from spanwatch.streams import metrics
from spanwatch.streams.checkpoint import Checkpoint
from spanwatch.streams.host import Host
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.client import client_options
from spanwatch.streams.kafka.feed import for_warehouse
from spanwatch.streams.kafka.outbound import Outbound
from spanwatch.streams.kafka.topics import Topics
from spanwatch.streams.tasks import until

P = TypeVar("P", bound="Partition")

LINGER_SAVES = 30  # long enough for an owner that was paused to learn that it has been replaced
BUSY_BYTES = 128 * 1024
BULK_STEPS = 100
PACE_SECONDS = 0.5  # the longest wait for the stages, which read nothing during a rebalance


class Wiring:
    """What the parts of one worker share."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.topics, self.options = Topics(host.settings.kafka), client_options(host.settings.kafka)
        self.owned = Owned()
        self.urgent = Outbound()  # for steps and signals, which never queue behind a checkpoint
        self.bulk = Outbound()
        self.commands_read = -1  # the offset of the last order that this worker has heard
        self.steps_taken = 0  # by the run stage, since the last tick
        self.away = False  # the cluster does not answer


class Partition(ABC):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        self.wiring = wiring
        self.host, self.topics, self.urgent, self.bulk = wiring.host, wiring.topics, wiring.urgent, wiring.bulk
        self.topic, self.number = topic, number
        self.position = -1  # the last record applied
        self._unsaved_bytes = 0  # of input
        self._has_news = False  # it has sent findings, whose runs reach history with the next save

    def restore(self, saved: Mapping[str, bytes], generation: int) -> None:
        self.checkpoint = Checkpoint(self.state(), saved, self._write, generation, LINGER_SAVES)
        self.position = self.checkpoint.position
        # The state may be older than an erasure, if nobody owned it then. To hear one is to apply them all.
        if erasure := next(iter(self.host.context.erasures.orders.values()), None):
            self.hear(erasure)

    @property
    def busy(self) -> bool:
        """Whether it should be saved soon, although input keeps coming."""
        return self._has_news or self._unsaved_bytes > BUSY_BYTES or self.checkpoint.sweeping

    def take(self, offset: int, value: bytes) -> None:
        """Apply the next record, or set it aside. Raises UserError if a newer spanwatch wrote it."""
        if (lost := offset - self.position - 1) < 0:
            return
        if lost and self.position >= 0:
            self.bulk.put(*outgoing.loss(self.topics, self.topic, self.number, lost))
        self.position = offset
        self._unsaved_bytes += len(value)
        try:
            self._apply(value)
        except UserError:
            raise
        except ValueError as error:
            self.host.set_aside("kafka", f"{self.topic}[{self.number}]@{offset}", str(error))
        except Exception as error:
            self.host.set_aside_fault("kafka", f"{self.topic}[{self.number}]@{offset}", error)

    @abstractmethod
    def state(self) -> Mapping[str, State]: ...

    @abstractmethod
    def _apply(self, value: bytes) -> None:
        """Raises ValueError if the record is not ours."""

    @abstractmethod
    def send_output(self) -> None:
        """Queue what has gathered."""

    @abstractmethod
    def adopt_settings(self) -> None: ...

    @abstractmethod
    def needs_saving(self) -> bool:
        """Whether something waits for the next checkpoint."""

    def hear(self, record: AnyRecord) -> None:
        """Take in a record of the commands topic."""
        if isinstance(record, Erasure):
            self.checkpoint.sweep()

    async def room(self) -> None:
        """Returns when it can take more input."""
        await self.bulk.room()

    async def save(self) -> None:
        with metrics.CHECKPOINTS.time():
            await self.checkpoint.save(self._take_output, self._deliver)

    def _feed(self, items: Iterable[Summary | AnyRecord]) -> None:
        if self.topics.feed:
            self.bulk.put(*for_warehouse(self.topics.feed, items, self.host.context.erasures))

    def _take_output(self) -> int:
        self.send_output()
        self._has_news, self._unsaved_bytes = False, 0
        return self.position

    async def _deliver(self) -> None:
        await self.urgent.flush()
        await self.bulk.flush()

    async def _write(self, items: dict[str, bytes | None]) -> None:
        # To the table's changelog, but not by Faust's producer, which only logs a failed write.
        self.bulk.put(*outgoing.changelog(self.topic, self.number, items))
        await self.bulk.flush()


class EnginePartition(Partition):
    stage: Stage[Any]

    @property
    @abstractmethod
    def due(self) -> float:
        """A tick with an earlier watermark would do nothing."""

    def hear(self, record: AnyRecord) -> None:
        super().hear(record)
        self.stage.hear(record)
        self._send(self.stage.drain())

    def adopt_settings(self) -> None:
        self.stage.adopt_settings()

    def needs_saving(self) -> bool:
        return self.stage.needs_saving()

    def send_output(self) -> None:
        self._send(self.stage.drain())

    def _send(self, output: Output) -> None:
        if not (output.records or output.closed or output.published):
            return
        topics = self.topics
        self._has_news |= bool(output.records)
        self.host.announce(output)
        for record in output.records:
            # Agents read that topic themselves, and know nothing of spares.
            if isinstance(record, Signal) and not self.host.signals.withdrawn(record):
                self.urgent.put(outgoing.to_agents(topics.signals, record))
        self.bulk.put(*(outgoing.to_agents(topics.flags, flag) for flag in self.host.flags.raise_for(output.records)))
        self.bulk.put(*outgoing.findings(topics, output.records))
        self.bulk.put(*(outgoing.threshold(topics, key, value) for key, value in output.published.items()))


class Owned(dict[tuple[str, int], Partition]):
    """The partitions that this worker has taken up, by topic and number."""

    def __init__(self) -> None:
        self.changed = asyncio.Event()
        self._awaited: dict[tuple[str, int], int] = {}

    async def keep_pace(self, steps: int, out: Outbound) -> None:
        """After a write of many steps, waits until the stages have taken the one before.

        Steps are written faster than they are watched, and others' kills would wait behind them in the topic.
        Traces are spread evenly, so this worker's partitions stand for all.
        """
        if steps < BULK_STEPS:
            return
        awaited, self._awaited = self._awaited, {place: out.latest.get(place, -1) for place in self}

        def taken() -> bool:
            return all(self[place].position >= offset for place, offset in awaited.items() if place in self)

        await until(taken, PACE_SECONDS, pause=0.002)

    async def until_changed(self, kind: type[P], before: list[P]) -> None:
        while self.of(kind) == before:
            await self.changed.wait()
            self.changed.clear()

    def of(self, kind: type[P]) -> list[P]:
        return [partition for partition in self.values() if isinstance(partition, kind)]
