"""A partition of the observations topic: the fleet stage."""

from collections.abc import Mapping

from spanwatch.engine.fleet import Fleets
from spanwatch.engine.stage import State
from spanwatch.streams.checkpoint import Items
from spanwatch.streams.kafka.partitions.base import EnginePartition, Wiring
from spanwatch.streams.kafka.partitions.repeats import Repeats
from spanwatch.streams.kafka.topics import OBSERVATIONS, PEOPLE


class FleetPartition(EnginePartition):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.stage = Fleets(self.host.context, 1 / self.topics.partitions)
        self._repeats = Repeats()

    def state(self) -> Mapping[str, State]:
        return {**self.stage.state(), "sources": Items(self._repeats.changes, self._repeats.restore)}

    def _apply(self, value: bytes) -> None:
        record = OBSERVATIONS.unpack(value)
        fresh = record.observations
        if record.source != PEOPLE:
            fresh = self._repeats.drop(record.source, fresh)
        self.stage.take(fresh)
        if record.tick:
            self.stage.advance(record.tick)
        self.busy = self.busy or bool(fresh)
