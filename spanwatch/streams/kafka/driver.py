"""Faust's Kafka driver, with our connection settings, a short fetch wait, and positions that come from our
checkpoints. Faust can commit past a record that was never processed, so its offsets only show the lag.

This is the only file that may use Faust's private names. A test checks that each of them still exists.
"""

from collections.abc import Callable, Mapping
from typing import Any

import aiokafka
import faust
from faust.transport.drivers import aiokafka as stock
from faust.types import TP

from spanwatch.streams.kafka.client import GROUP_OPTIONS


class App(faust.App):
    options: dict[str, Any]
    positions: Callable[[], Mapping[TP, int]]  # where to go on in each partition, once a recovery has ended

    def recovery_is_current(self) -> bool:
        """Whether no rebalance has come since the last recovery began."""
        tables: Any = self.tables
        return bool(tables.recovery._generation_id == self.consumer_generation_id)

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)

    def _new_producer_transport(self) -> Any:
        return _Transport(self.conf.broker_producer, self)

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
        )

    async def getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        # A rebalance empties Faust's set while a fetch waits on it, and to aiokafka an empty set means every
        # partition. That fetch would take the first records of a changelog, and Faust would drop them.
        return await super().getmany(set(active_partitions or ()), timeout)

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

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Our own watchdog looks for stalls."""


class _NothingRead(dict[TP, None]):
    """Faust drops records below the highest offset it has seen, even after a seek. Our stages skip repeats."""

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
        await self.go_to(app.positions())

    async def go_to(self, positions: Mapping[TP, int]) -> None:
        for tp, offset in positions.items():
            self._acked[tp].clear()
            self._acked_index[tp].clear()
            self._committed_offset[tp] = None
            await self.seek(tp, offset)


class _Producer(stock.Producer):
    def _settings_auth(self) -> Mapping[str, Any]:
        app: Any = self.app
        return {name: value for name, value in app.options.items() if name != "bootstrap_servers"}


class _Transport(stock.Transport):
    Consumer = _Consumer
    Producer = _Producer
