"""Writes to the log in order, and never gives up."""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any, Protocol

from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from spanwatch.common.errors import UserError
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.setup import REFUSALS, missing_right

log = logging.getLogger(__name__)

PENDING_BYTES = 32 * 2**20
WRITE_SECONDS = 5  # for a write that someone waits for: within an exporter's 10 s, so that it hears the 503
RETRY_SECONDS = 1


class Producer(Protocol):
    """All that the stages need of a log. aiokafka's idempotent producer is one, and the tests have one in memory."""

    async def send(
        self, topic: str, value: bytes | None, key: bytes | None, partition: int | None
    ) -> asyncio.Future[Any]:
        """Queues a record behind those for its partition. The future's result has its `offset`, once the log has it."""


class Outbound:
    """A queue in front of a producer. Those who fill it wait for `room`."""

    producer: Producer

    def __init__(self) -> None:
        self.running = False
        self.latest: dict[tuple[str, int | None], int] = {}  # by topic and partition, the offset last written
        self._queue: list[OutgoingRecord] = []
        self._bytes = 0
        self._wake = asyncio.Event()
        # Each is set once its records are in the log: those being written, and those in the queue.
        self._sending: asyncio.Event | None = None
        self._next = asyncio.Event()

    async def write(self, records: Iterable[OutgoingRecord]) -> list[int]:
        """Tries once, past the queue, and returns the offsets. KafkaError may pass, and UserError will not."""
        sent = []
        try:
            for record in records:
                sent.append((record, await self.producer.send(*record)))
            offsets = []
            for record, future in sent:
                offsets.append((await asyncio.shield(future)).offset)
                self.latest[record.topic, record.partition] = offsets[-1]
            return offsets
        except REFUSALS as error:
            raise missing_right(error, "write to the topic", record.topic) from None
        except MessageSizeTooLargeError:
            raise UserError(
                f"the topic {record.topic} must take records of 1 MB: raise its max.message.bytes"
            ) from None

    def put(self, *records: OutgoingRecord) -> None:
        if records:
            self._queue += records
            self._bytes += sum(len(record.value or b"") for record in records)
            self._wake.set()

    async def flush(self) -> None:
        """Returns once the log has all that was put before the call."""
        if written := self._next if self._queue else self._sending:
            await written.wait()

    async def room(self) -> None:
        if self._bytes > PENDING_BYTES:
            await self.flush()

    async def run(self) -> None:
        self.running = True
        while True:
            await self._wake.wait()
            self._wake.clear()
            records, self._queue, self._bytes = self._queue, [], 0
            self._sending, self._next = self._next, asyncio.Event()
            while True:
                try:
                    await self.write(records)
                    break
                except KafkaError as error:
                    log.warning("cannot write to Kafka, and will try again: %r", error)
                    await asyncio.sleep(RETRY_SECONDS)
            self._sending.set()
