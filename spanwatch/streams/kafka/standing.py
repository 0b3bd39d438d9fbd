"""Keeps the orders in force, and every erasure, in the compacted thresholds topic.

So the commands topic needs only the ordinary retention, and an order that an erasure has changed replaces its original.
"""

from spanwatch.control.orders import Orders
from spanwatch.control.records import AnyRecord
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.topics import RECORDS, Topics

STANDING = "spanwatch order"  # the first part of their keys, where a threshold has its detector


class StandingOrders:
    def __init__(self, orders: Orders, topics: Topics) -> None:
        self.kept: dict[str, AnyRecord] = {}  # by id: what the topic holds, or soon will
        self._orders, self._topics = orders, topics

    def see(self, id: str, value: bytes | None) -> None:
        if value is None:
            self.kept.pop(id, None)
        else:
            (self.kept[id],) = RECORDS.unpack(value)

    def changes(self) -> list[OutgoingRecord]:
        """What the control process must write to bring the topic up to date."""
        before = self.kept
        self.kept = {**{order.id: order for order in self._orders.commands()}, **self._orders.erasures.orders}
        values: dict[str, list[AnyRecord] | None] = dict.fromkeys(before.keys() - self.kept.keys())
        values |= {id: [order] for id, order in self.kept.items() if order != before.get(id)}
        return [outgoing.threshold(self._topics, (STANDING, "", id), value) for id, value in values.items()]
