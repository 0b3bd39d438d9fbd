"""What the owner of the findings partition does beside it: deliver alerts, and keep the history for the console."""

import asyncio
import logging
from contextlib import aclosing
from typing import Any

from spanwatch.common import clock
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.history.copy import HistoryCopy
from spanwatch.streams.kafka.history.keeper import Keeper
from spanwatch.streams.kafka.history.sources import HistoryInput
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Wiring

log = logging.getLogger(__name__)

CONTROL = ("spanwatch control", "", "")  # among the thresholds: the control process's URL
HAND_OVER_SECONDS = 4


class Control:
    def __init__(self, partition: AlertsPartition, wiring: Wiring, options: dict[str, Any]) -> None:
        self.partition = partition
        self.keeper: Keeper | None = None  # while the console can be answered here
        self._wiring, self._options = wiring, options

    async def run(self) -> None:
        partition, host = self.partition, self._wiring.host
        log.info("this is the control process")
        async with aclosing(HistoryCopy(host.settings)) as copy:
            keeper = Keeper(self._wiring, self._options, copy, self._hear)
            host.alerts, host.history, self.keeper = partition.alerts, copy, keeper
            partition.bulk.put(outgoing.threshold(partition.topics, CONTROL, host.url))
            keeping = asyncio.create_task(keeper.run())
            others = [asyncio.create_task(job) for job in (partition.alerts.deliver(), self._excuse_silence(copy))]
            try:
                done, _ = await asyncio.wait([keeping, *others], return_when=asyncio.FIRST_EXCEPTION)
                done.pop().result()
            finally:
                self.keeper = None
                keeper.stop()
                for task in others:
                    task.cancel()
                await asyncio.wait([keeping], timeout=HAND_OVER_SECONDS)
                keeping.cancel()
                await asyncio.wait([keeping, *others])

    def _hear(self, batch: HistoryInput) -> None:
        alerts, now = self.partition.alerts, clock.now()
        agents = {run.agent for run in batch.summaries if run.last_arrival > now - 60}
        if any(step.arrival < now - 60 for step in batch.steps[-1:]):
            agents |= alerts.settings.expected_agents.keys()  # in a backlog, silence proves nothing
        alerts.heard(agents, now)

    async def _excuse_silence(self, copy: HistoryCopy) -> None:
        """Agents are heard on the way to history, so while that is held up their silence proves nothing."""
        alerts = self.partition.alerts
        while True:
            if copy.problem:
                alerts.heard(alerts.settings.expected_agents, clock.now())
            await asyncio.sleep(1)
