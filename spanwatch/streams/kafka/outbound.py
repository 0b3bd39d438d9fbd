"""Writes to the log: a producer that keeps the broker's time, and a queue that never gives up."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError, MessageSizeTooLargeError

from spanwatch.common import clock
from spanwatch.common.errors import UserError
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.setup import REFUSALS, missing_right

log = logging.getLogger(__name__)

PENDING_BYTES = 32 * 2**20
WRITE_SECONDS = 5  # for a write that someone waits for: within an exporter's 10 s, so that it hears the 503
RETRY_SECONDS = 1
COMPARE_SECONDS = 1.0  # between two looks at the broker's clock
_LOG_APPEND_TIME = 1


class Producer(AIOKafkaProducer):  # type: ignore[misc]
    _compared = -COMPARE_SECONDS

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, enable_idempotence=True, max_batch_size=2**19)

    async def send(
        self, topic: str, value: bytes | None, key: bytes | None, partition: int | None
    ) -> asyncio.Future[Any]:
        """Not stamped by the system clock: a broker refuses records from the future."""
        asked = clock.uptime()
        written: asyncio.Future[Any] = await super().send(topic, value, key, partition, int(clock.now() * 1000))
        if asked > self._compared + COMPARE_SECONDS:
            written.add_done_callback(partial(self._compare, asked))
        return written

    def _compare(self, asked: float, written: asyncio.Future[Any]) -> None:
        if not (written.cancelled() or written.exception()) and written.result().timestamp_type == _LOG_APPEND_TIME:
            self._compared = asked
            clock.steady.hear_broker(written.result().timestamp / 1000, asked)

    async def close(self) -> None:
        await asyncio.wait([asyncio.create_task(self.stop())], timeout=2)  # without a broker, it never stops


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
