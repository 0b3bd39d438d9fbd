"""Runs the jobs of one worker, and keeps them going."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing

from aiokafka.errors import KafkaError

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.streams import metrics
from spanwatch.streams.host import OUTAGE_SECONDS
from spanwatch.streams.kafka import outgoing, setup
from spanwatch.streams.kafka.consumers import persist
from spanwatch.streams.kafka.history.copy import HistoryCopy
from spanwatch.streams.kafka.history.keeper import Keeper
from spanwatch.streams.kafka.history.standby import Standby
from spanwatch.streams.kafka.intake import KafkaIntake
from spanwatch.streams.kafka.notices import Notices
from spanwatch.streams.kafka.outbound import WRITE_SECONDS
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Owned, Wiring
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.partitions.sequencer import BEHIND_SECONDS
from spanwatch.streams.kafka.refusals import RefusalsTopic
from spanwatch.streams.kafka.stages import STALLED_SECONDS, Restart, Stages
from spanwatch.streams.kafka.watermark import Watermark
from spanwatch.streams.tasks import at_most, race, until
from spanwatch.streams.turns import SHORTEST_PAUSE_SECONDS, next_pause

log = logging.getLogger(__name__)

CONTROL = ("spanwatch control", "", "")  # among the thresholds: the control process's URL
HAND_OVER_SECONDS = 4
RESTARTS = 5  # in a row, with no progress between them
TICK_SECONDS = 1.0
STEPS_A_TICK = 1000  # a tick closes all the runs that are due, and later steps wait for that


def needing_tick(owned: Owned, mark: float, lag: float) -> set[int]:
    """Partitions of the steps topic. A fleet partition gets its ticks through the one with its number."""
    clocked = *owned.of(RunPartition), *owned.of(FleetPartition)
    return {each.number for each in clocked if each.due <= mark or lag > BEHIND_SECONDS}


class Worker:
    def __init__(self, wiring: Wiring) -> None:
        self.keeper: Keeper | None = None  # while this is the control process, and answers for the console
        self._host, self._wiring, self._owned = wiring.host, wiring, wiring.owned
        self._stages: Stages | None = None
        self._deaf_since = 0.0  # until the stages have been told of it

    async def run(self, watermark: Watermark, notices: Notices, started: Callable[[], None]) -> None:
        wiring = self._wiring
        wiring.urgent.put(*self._outage())  # ahead of all that it will hear
        intake = KafkaIntake(wiring, watermark)
        jobs = self._keep_stages(), persist(intake.run), self._keep_role(), persist(notices.follow)
        ticking = self._keep_ticking(watermark, intake)
        # The writers stop last, so that the stages can save on their way out.
        writers = asyncio.create_task(race(wiring.urgent.run(), wiring.bulk.run()))
        try:
            await race(self._serve(intake, started), *jobs, ticking, asyncio.shield(writers))
        finally:
            writers.cancel()

    async def _serve(self, intake: KafkaIntake, started: Callable[[], None]) -> None:
        await intake.joined.wait()
        await until(lambda: self._stages and self._stages.settled and CONTROL in self._host.published)
        await until(lambda: self.keeper or not self._owned.of(AlertsPartition))
        self._host.started = True
        try:
            started()
            await asyncio.Future()
        finally:
            self._host.started = False

    async def _keep_stages(self) -> None:
        failures = 0
        while True:
            self._stages, began = Stages(self._wiring), time.monotonic()
            try:
                await self._stages.run()
            except Restart as reason:
                if isinstance(reason.__cause__, setup.REFUSALS):
                    raise setup.missing_right(reason.__cause__, "read") from None
                failures = 0 if self._wiring.away or time.monotonic() > began + 5 * STALLED_SECONDS else failures + 1
                if failures == RESTARTS:
                    raise UserError(f"the stream stages keep failing: {reason}") from None
                log.warning("restarting the stream stages from their checkpoints: %s", reason)
            await asyncio.sleep(1 if self._wiring.away else 0)

    async def _keep_role(self) -> None:
        """The owner of the findings partition is the control process, and the others stand by."""
        while True:
            ours = self._owned.of(AlertsPartition)
            role = self._control(*ours) if ours else Standby(self._wiring).run()
            await race(role, self._owned.until_changed(AlertsPartition, ours))

    async def _control(self, partition: AlertsPartition) -> None:
        """Deliver alerts, and keep history and the refusals topic."""
        log.info("this is the control process")
        async with aclosing(HistoryCopy(self._host.settings)) as copy:
            self._host.alerts, self._host.history = partition.alerts, copy
            keeper = self.keeper = Keeper(self._wiring, copy)
            partition.bulk.put(outgoing.threshold(partition.topics, CONTROL, self._host.url))
            keeping, refusals = asyncio.create_task(keeper.run()), RefusalsTopic(self._wiring)
            try:
                await race(asyncio.shield(keeping), partition.alerts.deliver(), persist(refusals.run))
            finally:
                self.keeper = None
                keeper.stop()
                await at_most(HAND_OVER_SECONDS, keeping)

    async def _keep_ticking(self, watermark: Watermark, intake: KafkaIntake) -> None:
        due, pause = 0.0, TICK_SECONDS
        while True:
            began = clock.now()
            if due and abs(began - due) > OUTAGE_SECONDS:  # it was frozen, or its clock has been set
                self._deaf_since = self._deaf_since or due
            self._excuse_silence(began)
            self._host.expire()
            lag = await self._tick(watermark)
            if self._wiring.away:
                self._deaf_since, intake.polled = self._deaf_since or began, time.monotonic()
            if time.monotonic() < intake.polled + STALLED_SECONDS:
                self._host.watchdog.beat("the Kafka intake")
            load, self._wiring.steps_taken = self._wiring.steps_taken / STEPS_A_TICK, 0
            pause = SHORTEST_PAUSE_SECONDS if lag > BEHIND_SECONDS else next_pause(pause, load, TICK_SECONDS)
            due = began + pause
            await asyncio.sleep(pause)

    def _excuse_silence(self, now: float) -> None:
        """Agents are heard on the way to history, so while that is held up their silence proves nothing either."""
        for partition in self._owned.of(AlertsPartition):
            if self._deaf_since:
                partition.alerts.excuse(now)
            if self.keeper and self._host.history.problem:
                partition.alerts.heard(partition.alerts.settings.expected_agents, now)

    async def _tick(self, watermark: Watermark) -> float:
        """Moves the clocks that need it, and learns whether the cluster is there. Returns the input's lag."""
        topics, was_away = self._wiring.topics, self._wiring.away
        try:
            async with asyncio.timeout(WRITE_SECONDS):
                mark = await watermark.measure()
                if self._deaf_since:
                    await self._wiring.urgent.write(self._outage())
                    self._deaf_since = 0.0
                lag = clock.now() - mark if mark else 0.0
                numbers = needing_tick(self._owned, mark, lag)
                await self._wiring.urgent.write([outgoing.tick(topics, number, mark) for number in numbers])
        except (KafkaError, TimeoutError) as error:
            self._wiring.away = True
            if not was_away:
                log.error(
                    "Kafka at %s does not answer (%r); refusing spans", self._host.settings.kafka.bootstrap, error
                )
            return 0.0
        self._wiring.away = False
        if was_away:
            log.info("Kafka answers again")
        metrics.LAG_SECONDS.set(lag)
        return lag

    def _outage(self) -> list[outgoing.OutgoingRecord]:
        topics = self._wiring.topics
        if self._deaf_since > clock.now():  # set back, and each worker sets its own clock in its own time
            return outgoing.outage(topics, {each.number for each in self._owned.of(RunPartition)}, self._deaf_since)
        return outgoing.outage(topics, range(topics.partitions), self._deaf_since)
