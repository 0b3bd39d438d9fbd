"""What every worker must know: signals, flags, orders, thresholds and dead letters.

The orders in force, and every erasure, are also kept in the compacted thresholds topic. So the commands topic needs
only the ordinary retention, and an order that an erasure has changed replaces its original.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from spanwatch.control.records import AnyRecord, Command, Erasure, Signal
from spanwatch.engine.context import FleetKey
from spanwatch.protocol.flag import Flag
from spanwatch.streams.host import DEAD_LETTERS
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.consumers import Offsets, Puller, consuming, seek, take
from spanwatch.streams.kafka.outgoing import DEAD_LETTER, RECORDS, THRESHOLD
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Wiring
from spanwatch.streams.kafka.partitions.fleet import FleetPartition

STANDING = "spanwatch order"  # the first part of their keys, where a threshold has its detector


def _rank(order: AnyRecord) -> float:
    return order.rank if isinstance(order, Command) else order.time


class Notices:
    def __init__(self, wiring: Wiring) -> None:
        topics = wiring.topics
        self.topics = topics.signals, topics.commands, topics.thresholds, topics.dead_letters, topics.flags
        self._wiring, self._host, self._names, self._owned = wiring, wiring.host, topics, wiring.owned
        self._offsets: Offsets = {}
        self._standing: dict[str, AnyRecord] = {}  # by id: what the thresholds topic holds, or soon will
        self._standing_due = False  # the orders, or the topic that keeps them, may have changed
        self._early: list[AnyRecord] | None = []  # the orders of the commands topic, until it has caught up

    async def catch_up(self, source: Puller) -> None:
        ends = await source.ends()
        for place, end in ends.items():
            self._offsets[place] = max(0, end - DEAD_LETTERS) if place.topic == self._names.dead_letters else 0
        async for records, reached in source.batches(self._offsets, ends):
            self.take(records)
            self._offsets |= reached
        self.caught_up()

    def caught_up(self) -> None:
        """The standing orders come first, since the commands topic has what has lifted them since."""
        early, self._early = self._early or [], None
        for order in (*sorted(self._standing.values(), key=_rank), *early):
            self._host.orders.hear(order)
            self._host.signals.hear(order)
        self._host.erase()

    async def follow(self) -> None:
        async with consuming(self._wiring.options, *self.topics) as consumer:
            seek(consumer, self._offsets)
            while True:
                self.take(await take(consumer))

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
                    self._wiring.commands_read = record.offset
                    for order in RECORDS.unpack(record.value):
                        self._hear(order)
        if self._standing_due and self._owned.of(AlertsPartition):
            self._write_standing()

    def _write_standing(self) -> None:
        """The control process brings the topic up to date."""
        before, orders, self._standing_due = self._standing, self._host.orders, False
        self._standing = {**{order.id: order for order in orders.commands()}, **orders.erasures.orders}
        values: dict[str, list[AnyRecord] | None] = dict.fromkeys(before.keys() - self._standing.keys())
        values |= {id: [order] for id, order in self._standing.items() if order != before.get(id)}
        self._wiring.bulk.put(*(outgoing.threshold(self._names, (STANDING, "", id), values[id]) for id in values))

    def _take_threshold(self, record: Any) -> None:
        # A roll comes with each new control process, and often enough for orders that expire.
        if record.key == outgoing.ROLL:
            self._standing_due = True
            return
        key = msgspec.msgpack.decode(record.key, type=FleetKey)
        if key[0] == STANDING:
            self._standing_due = True
            self._standing.pop(id := key[2], None)
            for order in RECORDS.unpack(record.value) if record.value else ():
                self._standing[id] = order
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
