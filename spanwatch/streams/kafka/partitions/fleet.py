"""A partition of the observations topic: the fleet stage."""

from collections.abc import Mapping

from spanwatch.control.records import AnyRecord, Erasure
from spanwatch.engine.context import FleetKey
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.stage import State
from spanwatch.streams.checkpoint import Items
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.outgoing import OBSERVATIONS, PEOPLE, THRESHOLD
from spanwatch.streams.kafka.partitions.base import EnginePartition, Wiring
from spanwatch.streams.kafka.partitions.repeats import Repeats


class FleetPartition(EnginePartition):
    stage: Fleets

    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.stage = Fleets(self.host.context, 1 / self.topics.partitions)
        self._repeats = Repeats()
        self._overwritten: set[FleetKey] = set()

    @property
    def due(self) -> float:
        return self.stage.due

    def state(self) -> Mapping[str, State]:
        return {**self.stage.state(), "sources": Items(self._repeats.changes, self._repeats.restore)}

    def see_published(self, key: FleetKey, packed: bytes | None) -> None:
        """A former owner that wakes from a pause may write an old value over ours, so the last word must be ours."""
        if (instance := self.stage.instances.get(key)) and instance.value is not None:
            if packed == THRESHOLD.pack(instance.value):
                self._overwritten.discard(key)
            else:
                self._overwritten.add(key)
        elif packed and self._is_stray(key):
            self._overwritten.add(key)

    def hear(self, record: AnyRecord) -> None:
        super().hear(record)
        if isinstance(record, Erasure):
            self._overwritten.update(filter(self._is_stray, self.host.published))

    def _is_stray(self, key: FleetKey) -> bool:
        """A former owner published it under an erased value, and did not live to save the instance behind it."""
        detector, agent, subject = key
        context = self.host.context
        if key in self.stage.instances or not context.erasures or detector not in context.fleet_plugins:
            return False
        ours = self.topics.fleet_partition_of(agent, subject) == self.number
        return ours and context.erasures.cover(context.fleet_plugins[detector].cls._owner(subject), 0.0)

    def send_output(self) -> None:
        super().send_output()
        while self._overwritten:
            instance = self.stage.instances.get(key := self._overwritten.pop())
            self.bulk.put(outgoing.threshold(self.topics, key, instance and instance.value))

    def _apply(self, value: bytes) -> None:
        record = OBSERVATIONS.unpack(value)
        fresh = record.observations
        if record.source != PEOPLE:
            fresh = self._repeats.drop(record.source, fresh)
        self.stage.take(fresh)
        if record.outage:
            self.stage.excuse(*record.outage)
        if record.tick:
            self.stage.advance(record.tick)
