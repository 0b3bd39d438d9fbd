"""The one partition of the findings topic: the alerts stage."""

import time
from collections.abc import Mapping

from spanwatch.alerts.stage import Alerts
from spanwatch.common import clock
from spanwatch.control.records import AnyRecord, Erasure
from spanwatch.engine.stage import State
from spanwatch.streams.checkpoint import Items
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.outgoing import RECORDS
from spanwatch.streams.kafka.partitions.base import Partition, Wiring

ROLL_SECONDS = 600.0
ROLLS_IN_A_RETENTION = 10  # at least


class AlertsPartition(Partition):
    def __init__(self, wiring: Wiring, topic: str, number: int) -> None:
        super().__init__(wiring, topic, number)
        host = self.host
        self.alerts = Alerts(host.settings.alerts, host.console_url, self._produce, host.context.erasures, host.orders)
        self._next_roll = 0.0

    async def _produce(self, topic: str, key: bytes, value: bytes) -> None:
        """For a destination's own topic. It bypasses the queue, which a topic that is missing would block for ever."""
        await (await self.bulk.producer.send(topic, value, key, None))

    def state(self) -> Mapping[str, State]:
        return {"alerts": Items(self.alerts.changes, self.alerts.restore)}

    def _apply(self, value: bytes) -> None:
        self.alerts.apply(records := RECORDS.unpack(value), clock.now())
        self._feed(records)

    def send_output(self) -> None:
        self.alerts.advance(clock.now())
        self.bulk.put(*outgoing.incidents(self.topics, self.alerts.drain()))
        if time.monotonic() >= self._next_roll:
            retention = self.host.settings.kafka.retention_hours * 3600
            self._next_roll = time.monotonic() + min(ROLL_SECONDS, retention / ROLLS_IN_A_RETENTION)
            self.bulk.put(*outgoing.rolls(self.topics))

    def hear(self, record: AnyRecord) -> None:
        super().hear(record)
        if isinstance(record, Erasure):
            self.alerts.apply([record], clock.now())

    def adopt_settings(self) -> None:
        self.alerts.configure(self.host.settings.alerts)

    def needs_saving(self) -> bool:
        return self.alerts.urgent

    async def save(self) -> None:
        await super().save()
        self.alerts.saved()
