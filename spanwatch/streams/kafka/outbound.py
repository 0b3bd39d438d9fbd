"""Writes to Kafka in order, and never gives up."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from spanwatch.errors import UserError
from spanwatch.spans.step import Step
from spanwatch.streams.kafka.setup import REFUSALS, missing_right
from spanwatch.streams.kafka.topics import RECORD_BYTES, STEPS, Steps, Topics, packed

log = logging.getLogger(__name__)

PENDING_BYTES = 32 * 2**20


class OutgoingRecord(NamedTuple):
    topic: str
    value: bytes | None
    key: bytes | None = None
    partition: int | None = None


def step_messages(topics: Topics, steps: Iterable[Step], sent: float) -> list[OutgoingRecord]:
    """Packed, because Faust costs about 100 µs a record."""
    by_partition: defaultdict[int, list[Step]] = defaultdict(list)
    trace_id = ""
    for step in steps:
        if step.trace_id != trace_id:
            trace_id = step.trace_id
            same_trace = by_partition[topics.partition_of(trace_id)]
        same_trace.append(step)
    records = [
        OutgoingRecord(topics.steps, data, None, partition)
        for partition, own in by_partition.items()
        for data in packed(own, lambda some: STEPS.pack(Steps(some, sent)))
    ]
    if any(len(record.value or b"") > RECORD_BYTES for record in records):
        raise OverflowError("a step is larger than a Kafka record")
    return records


async def produce(producer: Any, messages: Iterable[OutgoingRecord]) -> list[Any]:
    """Returns where each landed. Raises KafkaError if it may work later, and UserError if it will not."""
    sent = []
    try:
        for message in messages:
            sent.append((message, await producer.send(*message)))
        landed = []
        for message, future in sent:  # noqa: B007 (the error below names it)
            landed.append(await asyncio.shield(future))
        return landed
    except REFUSALS as error:
        raise missing_right(error, "write to the topic", message.topic) from None
    except MessageSizeTooLargeError:
        raise UserError(f"the topic {message.topic} must take records of 1 MB: raise its max.message.bytes") from None


class Outbound:
    """A queue in front of an idempotent producer. Those who fill it wait for `room`."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self._queue: list[OutgoingRecord] = []
        self._bytes = 0
        self._wake = asyncio.Event()
        self._sending: asyncio.Future[None] | None = None
        self._next: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def put(self, *messages: OutgoingRecord) -> None:
        if messages:
            self._queue += messages
            self._bytes += sum(len(message.value or b"") for message in messages)
            self._wake.set()

    async def flush(self) -> None:
        """Returns once the broker has all that was put before the call."""
        if batch := self._next if self._queue else self._sending:
            await asyncio.shield(batch)

    async def room(self) -> None:
        if self._bytes > PENDING_BYTES:
            await self.flush()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            messages, self._queue, self._bytes = self._queue, [], 0
            self._sending, self._next = self._next, asyncio.get_running_loop().create_future()
            while True:
                try:
                    await produce(self.producer, messages)
                    break
                except KafkaError as error:
                    log.warning("cannot write to Kafka, and will try again: %r", error)
                    await asyncio.sleep(1)
            self._sending.set_result(None)
