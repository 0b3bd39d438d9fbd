"""What every worker must know: signals, flags, orders, thresholds and dead letters."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from spanwatch.control.records import AnyRecord, Command, Erasure, Signal
from spanwatch.engine.context import FleetKey
from spanwatch.protocol.flag import Flag
from spanwatch.streams.host import DEAD_LETTERS, Host
from spanwatch.streams.kafka.outgoing import ROLL
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Owned
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from spanwatch.streams.kafka.standing import STANDING, StandingOrders
from spanwatch.streams.kafka.tail import LONG_POLL_SECONDS, Tail
from spanwatch.streams.kafka.topics import DEAD_LETTER, RECORDS, THRESHOLD, Topics


def _rank(order: AnyRecord) -> float:
    return order.rank if isinstance(order, Command) else order.time


class Notices:
    def __init__(self, host: Host, topics: Topics, owned: Owned) -> None:
        self.topics = topics.signals, topics.commands, topics.thresholds, topics.dead_letters, topics.flags
        self.commands_read = -1  # the offset of the last
        self._host, self._names, self._owned = host, topics, owned
        self._standing = StandingOrders(host.orders, topics)
        self._standing_due = False  # the orders, or the topic that keeps them, may have changed
        self._early: list[AnyRecord] | None = []  # the orders of the commands topic, until it has caught up

    async def catch_up(self, source: Tail) -> None:
        ends = await source.consumer.end_offsets(source.partitions)
        for partition, first in (await source.consumer.beginning_offsets(source.partitions)).items():
            recent = ends[partition] - DEAD_LETTERS if partition.topic == self._names.dead_letters else 0
            source.consumer.seek(partition, max(first, recent))
        while not await source.reached(ends):
            self.take(await source.read())
        self.caught_up()

    def caught_up(self) -> None:
        """The standing orders come first, since the commands topic has what has lifted them since."""
        early, self._early = self._early or [], None
        for order in (*sorted(self._standing.kept.values(), key=_rank), *early):
            self._host.orders.hear(order)
            self._host.signals.hear(order)
        self._host.erase()

    async def follow(self, source: Tail) -> None:
        while True:
            self.take(await source.read(LONG_POLL_SECONDS))

    def take(self, records: Iterable[Any]) -> None:
        host, names = self._host, self._names
        for record in records:
            with suppress(ValueError, TypeError, msgspec.DecodeError):  # not ours
                if record.topic == names.signals:
                    host.signals.hear(host.context.erasures.signal(msgspec.json.decode(record.value, type=Signal)))
                elif record.topic == names.flags:
                    host.flags.hear(msgspec.json.decode(record.value, type=Flag))
                elif record.topic == names.thresholds:
                    self._take_threshold(record)
                elif record.topic == names.dead_letters:
                    host.dead_letters.append(DEAD_LETTER.unpack(record.value))
                else:
                    self.commands_read = record.offset
                    for order in RECORDS.unpack(record.value):
                        self._hear(order)
        if self._standing_due:
            for control in self._owned.of(AlertsPartition):
                self._standing_due = False
                control.bulk.put(*self._standing.changes())

    def _take_threshold(self, record: Any) -> None:
        if record.key == ROLL:  # it comes with each new control process, and often enough for orders that expire
            self._standing_due = True
            return
        key = msgspec.msgpack.decode(record.key, type=FleetKey)
        if key[0] == STANDING:
            self._standing.see(id := key[2], record.value)
            self._standing_due = True
            order = self._standing.kept.get(id)
            if isinstance(order, Erasure) and id not in self._host.context.erasures.orders:
                self._hear(order)  # we were away for longer than the commands topic keeps it
            return
        self._host.context.publish(key, record.value and THRESHOLD.unpack(record.value))
        for fleet in self._owned.of(FleetPartition):
            fleet.see_published(key, record.value)

    def _hear(self, order: AnyRecord) -> None:
        if self._early is not None:
            self._early.append(order)
            return
        self._standing_due = True
        self._host.orders.hear(order)
        self._host.signals.hear(order)
        if isinstance(order, Erasure):
            self._host.erase()
        for partition in self._owned.values():
            partition.hear(order)
