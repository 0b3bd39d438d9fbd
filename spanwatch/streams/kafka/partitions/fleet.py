"""A partition of the observations topic: the fleet stage."""

from collections.abc import Mapping

from spanwatch.engine.context import FleetKey
from spanwatch.engine.fleet import Fleets
from spanwatch.engine.stage import State
from spanwatch.streams.checkpoint import Items
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.partitions.base import EnginePartition, Wiring
from spanwatch.streams.kafka.partitions.repeats import Repeats
from spanwatch.streams.kafka.topics import OBSERVATIONS, PEOPLE, THRESHOLD


class FleetPartition(EnginePartition):
    stage: Fleets

    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.stage = Fleets(self.host.context, 1 / self.topics.partitions)
        self._repeats = Repeats()
        self._overwritten: set[FleetKey] = set()

    def state(self) -> Mapping[str, State]:
        return {**self.stage.state(), "sources": Items(self._repeats.changes, self._repeats.restore)}

    def see_published(self, key: FleetKey, packed: bytes | None) -> None:
        """A former owner that wakes from a pause may write an old value over ours, so the last word must be ours."""
        if (instance := self.stage.instances.get(key)) and instance.value is not None:
            if packed == THRESHOLD.pack(instance.value):
                self._overwritten.discard(key)
            else:
                self._overwritten.add(key)

    def send_output(self) -> None:
        super().send_output()
        while self._overwritten:
            if instance := self.stage.instances.get(key := self._overwritten.pop()):
                self.bulk.put(outgoing.threshold(self.topics, key, instance.value))

    def _apply(self, value: bytes) -> None:
        record = OBSERVATIONS.unpack(value)
        fresh = record.observations
        if record.source != PEOPLE:
            fresh = self._repeats.drop(record.source, fresh)
        self.stage.take(fresh)
        if record.tick:
            self.stage.advance(record.tick)
        self.busy = self.busy or bool(fresh)
