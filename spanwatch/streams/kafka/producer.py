"""The workers' producer, which keeps their clock and the broker's together."""

import asyncio
from functools import partial
from typing import Any

from aiokafka import AIOKafkaProducer

from spanwatch.common import clock

_LOG_APPEND_TIME = 1
_COMPARE_SECONDS = 1.0


class TimedProducer(AIOKafkaProducer):  # type: ignore[misc]
    _compared = -_COMPARE_SECONDS

    async def send(
        self, topic: str, value: bytes | None, key: bytes | None, partition: int | None
    ) -> asyncio.Future[Any]:
        """Not stamped by the system clock: a broker refuses records from the future."""
        asked = clock.uptime()
        written: asyncio.Future[Any] = await super().send(topic, value, key, partition, int(clock.now() * 1000))
        if asked > self._compared + _COMPARE_SECONDS:
            written.add_done_callback(partial(self._compare, asked))
        return written

    def _compare(self, asked: float, written: asyncio.Future[Any]) -> None:
        if not (written.cancelled() or written.exception()) and written.result().timestamp_type == _LOG_APPEND_TIME:
            self._compared = asked
            clock.steady.hear_broker(written.result().timestamp / 1000, asked)
