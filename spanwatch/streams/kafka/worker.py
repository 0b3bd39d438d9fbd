"""Runs the jobs of one worker, and keeps them going."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

from aiokafka.errors import KafkaError

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.streams import metrics
from spanwatch.streams.host import OUTAGE_SECONDS
from spanwatch.streams.kafka import outgoing, setup
from spanwatch.streams.kafka.cadence import Cadence
from spanwatch.streams.kafka.control import CONTROL, Control
from spanwatch.streams.kafka.history.standby import Standby
from spanwatch.streams.kafka.intake import KafkaIntake
from spanwatch.streams.kafka.outbound import WRITE_SECONDS
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Owned, Wiring
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.partitions.sequencer import BEHIND_SECONDS
from spanwatch.streams.kafka.refusals import RefusalsTopic
from spanwatch.streams.kafka.stages import Restart, Stages
from spanwatch.streams.kafka.watermark import Watermark

log = logging.getLogger(__name__)

STALLED_SECONDS = 40  # a rebalance may wait 20 s for a worker
QUIET_SECONDS = 10  # with no record, after which we ask whether there is any
RESTARTS = 5  # in a row, with no progress between them
TICK_SECONDS, BUSY_TICK_SECONDS = 1.0, 0.25
STEPS_A_TICK = 1000  # a tick closes all the runs that are due, and later steps wait for that


def needing_tick(owned: Owned, mark: float, lag: float) -> set[int]:
    """Partitions of the steps topic. A fleet partition gets its ticks through the one with its number."""
    clocked = *owned.of(RunPartition), *owned.of(FleetPartition)
    return {each.number for each in clocked if each.due <= mark or lag > BEHIND_SECONDS}


class Worker:
    def __init__(self, wiring: Wiring, options: dict[str, Any], owned: Owned) -> None:
        self.control: Control | None = None  # while this is the control process
        self.away = False  # the cluster does not answer
        self._host, self._wiring, self._options, self._owned = wiring.host, wiring, options, owned
        self._stages: Stages | None = None
        self._deaf_since = 0.0  # until the stages have been told of it

    async def run(self, watermark: Watermark, notices: Coroutine[Any, Any, None], started: Callable[[], None]) -> None:
        wiring = self._wiring
        wiring.urgent.put(*self._outage())  # ahead of all that it will hear
        intake = KafkaIntake(wiring, self._options, self._owned, watermark)
        jobs = [
            asyncio.create_task(job)
            for job in (
                self._keep_stages(),
                intake.run(),
                self._keep_control(),
                notices,
                self._keep_ticking(watermark, intake),
                self._announce(intake, started),
            )
        ]
        # The writers stop last, so that the stages can save on their way out.
        writers = [asyncio.create_task(out.run()) for out in (wiring.urgent, wiring.bulk)]
        try:
            done, _ = await asyncio.wait(jobs + writers, return_when=asyncio.FIRST_EXCEPTION)
            for task in done:
                task.result()
        finally:
            self._host.started = False
            for tasks in (jobs, writers):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=20)

    async def _announce(self, intake: KafkaIntake, started: Callable[[], None]) -> None:
        await intake.joined.wait()
        while not (self._stages and self._stages.settled.is_set() and CONTROL in self._host.published):
            await asyncio.sleep(0.05)
        while self._owned.of(AlertsPartition) and not (self.control and self.control.keeper):
            await asyncio.sleep(0.05)
        self._host.started = True
        started()

    async def _keep_stages(self) -> None:
        failures = 0
        while True:
            self._stages, began = Stages(self._wiring, self._options, self._owned), time.monotonic()
            try:
                await self._stages.run()
            except Restart as reason:
                if isinstance(reason.__cause__, setup.REFUSALS):
                    raise setup.missing_right(reason.__cause__, "read") from None
                failures = 0 if self.away or time.monotonic() > began + 5 * STALLED_SECONDS else failures + 1
                if failures == RESTARTS:
                    raise UserError(f"the stream stages keep failing: {reason}") from None
                log.warning("restarting the stream stages from their checkpoints: %s", reason)
            await asyncio.sleep(1 if self.away else 0)

    async def _keep_control(self) -> None:
        while True:
            await self._stand_by()
            for partition in self._owned.of(AlertsPartition):
                self.control = Control(partition, self._wiring, self._options)
                refusals = RefusalsTopic(self._host.refusals, self._wiring.topics.refusals, self._wiring.bulk)
                jobs = [asyncio.create_task(job) for job in (self.control.run(), refusals.run(self._options))]
                jobs.append(asyncio.create_task(self._owned.until_gone(partition)))
                try:
                    await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    self.control = None
                    for job in jobs:
                        job.cancel()
                    await asyncio.wait(jobs)
                for job in jobs:
                    if not job.cancelled():
                        job.result()

    async def _stand_by(self) -> None:
        """Returns when this worker owns the findings partition."""
        following = asyncio.create_task(Standby(self._wiring, self._options).run())
        promoted = asyncio.create_task(self._owned.until_any(AlertsPartition))
        try:
            await asyncio.wait([following, promoted], return_when=asyncio.FIRST_COMPLETED)
        finally:
            promoted.cancel()
            following.cancel()
            await asyncio.wait([following])
        if not following.cancelled():
            following.result()

    async def _keep_ticking(self, watermark: Watermark, intake: KafkaIntake) -> None:
        cadence = Cadence(BUSY_TICK_SECONDS, TICK_SECONDS, STEPS_A_TICK)
        due = 0.0
        while True:
            began = clock.now()
            if due and abs(began - due) > OUTAGE_SECONDS:  # it was frozen, or its clock has been set
                self._deaf_since = self._deaf_since or due
            for partition in self._owned.of(AlertsPartition) if self._deaf_since else ():
                partition.alerts.excuse(began)
            self._host.expire()
            lag = await self._tick(watermark)
            self._look_for_stalls(intake)
            if self.away:
                self._deaf_since = self._deaf_since or began
            pause = cadence.pause(self._count_new_steps())
            due = began + pause
            await asyncio.sleep(BUSY_TICK_SECONDS if lag > BEHIND_SECONDS else pause)

    def _count_new_steps(self) -> int:
        count = 0
        for partition in self._owned.of(RunPartition):
            count += partition.steps_taken
            partition.steps_taken = 0
        return count

    async def _tick(self, watermark: Watermark) -> float:
        """Moves the clocks that need it, and learns whether the cluster is there. Returns the input's lag."""
        topics, was_away = self._wiring.topics, self.away
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                mark = await watermark.measure()
                if self._deaf_since:
                    await self._wiring.urgent.write(self._outage())
                    self._deaf_since = 0.0
                lag = clock.now() - mark if mark else 0.0
                numbers = needing_tick(self._owned, mark, lag)
                await self._wiring.urgent.write([outgoing.tick(topics, number, mark) for number in numbers])
                await self._excuse_quiet(watermark)
        except (KafkaError, TimeoutError) as error:
            self.away = True
            if not was_away:
                log.error(
                    "Kafka at %s does not answer (%r); refusing spans", self._host.settings.kafka.bootstrap, error
                )
            return 0.0
        self.away = False
        if was_away:
            log.info("Kafka answers again")
        metrics.LAG_SECONDS.set(lag)
        return lag

    def _outage(self) -> list[outgoing.OutgoingRecord]:
        topics = self._wiring.topics
        if self._deaf_since > clock.now():  # set back, and each worker sets its own clock in its own time
            return outgoing.outage(topics, {each.number for each in self._owned.of(RunPartition)}, self._deaf_since)
        return outgoing.outage(topics, range(topics.partitions), self._deaf_since)

    async def _excuse_quiet(self, watermark: Watermark) -> None:
        """A reader that takes no record has not stalled if there is none."""
        reader = self._stages and self._stages.reader
        if reader and time.monotonic() > reader.progress + QUIET_SECONDS:
            ends = await watermark.ends_of(reader.partitions)
            if await reader.has_read(ends):
                reader.progress = time.monotonic()

    def _look_for_stalls(self, intake: KafkaIntake) -> None:
        """An absent cluster is no stall: starting over would not help."""
        stages, now = self._stages, time.monotonic()
        if self.away:
            intake.polled = now
        if now < intake.polled + STALLED_SECONDS:
            self._host.watchdog.beat("the Kafka intake")
        if not stages:
            return
        moving = stages.reader or stages
        if self.away or (stages.settled.is_set() and not self._owned):
            moving.progress = now
        elif now > moving.progress + STALLED_SECONDS:
            stages.fail(Restart(f"no progress for {STALLED_SECONDS} s"))
