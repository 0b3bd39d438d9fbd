"""Faust's Kafka driver, with our connection settings. It fetches only changelogs, and only during a recovery.

This is the only file that may use Faust's private names. A test checks that each of them still exists.
"""

from collections.abc import Callable, Mapping
from typing import Any

import aiokafka
import faust
from faust.transport.drivers import aiokafka as stock
from faust.types import TP

from spanwatch.streams.kafka.client import GROUP_OPTIONS
from spanwatch.streams.kafka.consumers import WAKE_MS

FETCH_WAIT_MS = 100  # the quiet changelogs hold up the busy ones for this long at worst


class App(faust.App):
    options: dict[str, Any]
    resume: Callable[[], None]  # called where Faust would go on streaming, as after a recovery

    async def commit_offsets(self, offsets: Mapping[Any, int]) -> bool:
        consumer: Any = self.consumer
        return bool(await consumer._commit(offsets))

    def recovery_is_current(self) -> bool:
        """Whether no rebalance has come since the last recovery began."""
        tables: Any = self.tables
        return bool(tables.recovery._generation_id == self.consumer_generation_id)

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """Nothing is kept on disk."""


class _ConsumerThread(stock.AIOKafkaConsumerThread):
    def _create_worker_consumer(self, transport: Any) -> Any:
        app: Any = self.app
        return aiokafka.AIOKafkaConsumer(
            **app.options,
            group_id=app.conf.id,
            partition_assignment_strategy=[app.assignor],
            **GROUP_OPTIONS,
            max_poll_records=200,
            fetch_max_wait_ms=FETCH_WAIT_MS,
            consumer_timeout_ms=WAKE_MS,
        )

    async def _fetch_records(
        self, consumer: Any, active_partitions: set[TP], timeout: float | None = None, max_records: int | None = None
    ) -> Any:
        # A set of our own, because a rebalance empties Faust's while a fetch waits on it.
        app: Any = self.app
        assigned = {aiokafka.TopicPartition(*tp) for tp in consumer.assignment()}
        wanted = {tp for tp in assigned if tp in active_partitions and tp.topic in app.tables.changelog_topics}
        consumer.pause(*assigned - wanted)
        consumer.resume(*wanted)
        return await super()._fetch_records(consumer, wanted, timeout, max_records)

    def seek(self, partition: TP, offset: int) -> None:
        # Faust would call the consumer from the wrong thread.
        self.thread_loop.call_soon_threadsafe(self._seek_if_ours, aiokafka.TopicPartition(*partition), offset)

    def _seek_if_ours(self, partition: Any, offset: int) -> None:
        if partition in (consumer := self._ensure_consumer()).assignment():
            consumer.seek(partition, offset)

    async def _commit(self, offsets: Mapping[TP, int]) -> bool:
        try:
            await self._ensure_consumer().commit({aiokafka.TopicPartition(*tp): at for tp, at in offsets.items()})
        except aiokafka.errors.KafkaError:
            return False
        return True


class _NothingRead(dict[TP, None]):
    """Faust drops records below the highest offset it has seen, even after a seek. A recovery skips repeats."""

    def __getitem__(self, tp: TP) -> None:
        return None


class _Consumer(stock.Consumer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._read_offset = _NothingRead()  # type: ignore[assignment]

    def _new_consumer_thread(self) -> Any:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)

    async def perform_seek(self) -> None:
        app: Any = self.app
        app.resume()


class _Producer(stock.Producer):
    def _settings_auth(self) -> Mapping[str, Any]:
        app: Any = self.app
        return {name: value for name, value in app.options.items() if name != "bootstrap_servers"}


class _Transport(stock.Transport):
    Consumer = _Consumer
    Producer = _Producer
