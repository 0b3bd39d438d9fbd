"""A partition of the steps topic: the run stage."""

from collections.abc import Mapping

from spanwatch.control.records import AnyRecord, Command, Erasure
from spanwatch.detectors.run import Summary
from spanwatch.engine.observation import Observation
from spanwatch.engine.runs import Runs
from spanwatch.engine.stage import Output, State
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.outgoing import STEPS
from spanwatch.streams.kafka.partitions.base import EnginePartition, Wiring
from spanwatch.streams.kafka.partitions.repeats import label
from spanwatch.streams.kafka.partitions.sequencer import Sequencer, in_order
from spanwatch.streams.tasks import until

SAVE_WAIT_SECONDS = 2  # bounded, because no checkpoint comes during a rebalance


class RunPartition(EnginePartition):
    stage: Runs

    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        self.stage = Runs(self.host.context, 1 / self.topics.partitions)
        self._sequencer = Sequencer(self.host.settings.limits.pending_spans / self.topics.partitions)
        self._observations: list[Observation] = []  # these three wait to be sent
        self._summaries: list[Summary] = []
        self._tick = 0.0
        self._took_steps = False  # since the last tick, at which runs are packed
        self._commands_missed = wiring.commands_read  # they came before the partition was ours

    @property
    def due(self) -> float:
        return 0.0 if self._took_steps or self._sequencer.waiting else self.stage.due

    def state(self) -> Mapping[str, State]:
        return {**self.stage.state(), "held": self._sequencer}

    def hear(self, record: AnyRecord) -> None:
        if self.number in self.topics.partitions_for(record):
            super().hear(record)

    def _hear_copy(self, record: AnyRecord, offset: int) -> None:
        """An order is heard as soon as it comes, ahead of any backlog, and again here, where a replay meets it too."""
        self.host.orders.just_lifted = []
        if isinstance(record, Erasure) and self.number == 0:  # here, so that a crash repeats it and does not lose it
            self._feed([record])
        if offset > self.wiring.commands_read:  # the copy has overtaken it, and the next checkpoint may pass the copy
            self.host.orders.hear(record)
        elif offset > self._commands_missed and isinstance(record, Command) and record.verb == "kill":
            return  # its signal has gone out
        self.hear(record)

    async def room(self) -> None:
        await super().room()
        await until(lambda: not self.stage.needs_saving(), SAVE_WAIT_SECONDS)

    def _apply(self, value: bytes) -> None:
        record = STEPS.unpack(value)
        if record.said:
            self._hear_copy(record.said, record.commands_offset)
        elif record.outage:
            self.stage.excuse(*record.outage)
        elif record.steps:
            record.steps.sort(key=in_order)
            self.stage.take(self._sequencer.add(self.position, record.steps, record.sent))
            self._took_steps = True
            self.wiring.steps_taken += len(record.steps)
        else:
            self.stage.take(self._sequencer.tick(record.tick, record.sent))
            # Timers fire here and never by the wall clock, so that a replay fires each at the same record.
            self.stage.advance(record.tick)
            self._tick, self._took_steps = record.tick, False
        self._send(self.stage.drain())

    def _send(self, output: Output) -> None:
        super()._send(output)
        label(output.observations, self.position)
        self._observations += output.observations
        self._summaries += output.summaries
        self._feed(run.summary for run in output.closed)

    def send_output(self) -> None:
        super().send_output()
        self.bulk.put(*outgoing.observations(self.topics, self.number, self._observations, self._tick))
        self._observations, self._tick = [], 0.0

    def _take_output(self) -> int:
        self._send(self.stage.drain())
        self._summaries += [run.summary(with_calls=False) for run in self.stage.changed_runs() if run.status == "open"]
        self.bulk.put(*outgoing.summaries(self.topics, self._summaries))
        self._summaries = []
        return super()._take_output()
