"""What every worker must know: signals, flags, orders, thresholds and dead letters."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from spanwatch.engine.context import FleetKey
from spanwatch.records import Erasure, Signal
from spanwatch.spans.recording.flag import Flag
from spanwatch.streams.host import DEAD_LETTERS, Host
from spanwatch.streams.kafka.partitions.base import Owned
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from spanwatch.streams.kafka.tail import Tail
from spanwatch.streams.kafka.topics import DEAD_LETTER, RECORDS, THRESHOLD, Topics


class Notices:
    def __init__(self, host: Host, topics: Topics, owned: Owned) -> None:
        self.topics = topics.signals, topics.commands, topics.thresholds, topics.dead_letters, topics.flags
        self.commands_read = -1  # the offset of the last
        self._host, self._names, self._owned = host, topics, owned

    async def catch_up(self, source: Tail) -> None:
        ends = await source.consumer.end_offsets(source.partitions)
        for partition, first in (await source.consumer.beginning_offsets(source.partitions)).items():
            recent = ends[partition] - DEAD_LETTERS if partition.topic == self._names.dead_letters else 0
            source.consumer.seek(partition, max(first, recent))
        while not await source.reached(ends):
            self.take(await source.read())

    async def follow(self, source: Tail) -> None:
        while True:
            self.take(await source.read())

    def take(self, records: Iterable[Any]) -> None:
        host, names = self._host, self._names
        for record in records:
            with suppress(ValueError, TypeError, msgspec.DecodeError):  # not ours
                if record.topic == names.signals:
                    host.signals.hear(msgspec.json.decode(record.value, type=Signal))
                elif record.topic == names.flags:
                    host.flags.hear(msgspec.json.decode(record.value, type=Flag))
                elif record.topic == names.thresholds:
                    key = msgspec.msgpack.decode(record.key, type=FleetKey)
                    host.context.publish(key, record.value and THRESHOLD.unpack(record.value))
                    for fleet in self._owned.of(FleetPartition):
                        fleet.see_published(key, record.value)
                elif record.topic == names.dead_letters:
                    host.dead_letters.append(DEAD_LETTER.unpack(record.value))
                else:
                    self.commands_read = record.offset
                    for order in RECORDS.unpack(record.value):
                        host.orders.hear(order)
                        host.signals.hear(order)
                        if isinstance(order, Erasure):
                            host.recording.erase(order)
                        for partition in self._owned.values():
                            partition.hear(order)
