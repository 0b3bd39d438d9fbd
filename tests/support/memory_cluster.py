"""Real Kafka workers on a log in memory. It stands in for Faust too: the test says who does what, and when."""

import asyncio
import random
from collections import Counter
from collections.abc import Coroutine, Iterable
from itertools import count

from spanwatch.settings import Settings
from spanwatch.streams.kafka.host import KafkaHost
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Partition
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.topics import Topic, Topics, state_of
from tests.support.memory_log import MemoryLog, MemoryProducer

ALERTS_TOPIC = "alerts"  # for a destination of the type "kafka"
TURNS = 12  # of the event loop: enough for a record to get from a stage to its producer, or an answer back

Place = tuple[str, int]


async def let_tasks_run() -> None:
    for _ in range(TURNS):
        await asyncio.sleep(0)


class MemoryWorker:
    def __init__(self, cluster: "MemoryCluster", places: Iterable[Place], notices: Iterable[str] = ()) -> None:
        """It catches up on what every worker reads, first the topics in `notices`, and takes up its partitions."""
        self._log = cluster.log
        self.host = KafkaHost(cluster.settings, watchdog=None)
        self.producers = [MemoryProducer(cluster.log, cluster.rng) for _ in range(2)]
        self._tasks: list[asyncio.Task] = []
        self._saves: dict[Partition, asyncio.Task] = {}
        self._notices_read: Counter[str] = Counter()
        for out, producer in zip((self.host.wiring.urgent, self.host.wiring.bulk), self.producers, strict=True):
            out.producer = producer
            self.spawn(out.run())
        for topic in (*notices, *self.host.notices.topics):
            self.read_notices(topic)
        self.host.notices.caught_up()
        generation = next(cluster.generations)
        for topic, number in places:
            partition = self.host.owned[topic, number] = cluster.kinds[topic](self.host.wiring, topic, number)
            table = self._log.table(state_of(topic), number)
            partition.restore({key.decode().partition("/")[2]: value for key, value in table.items()}, generation)
            if isinstance(partition, AlertsPartition):
                self.spawn(partition.alerts.deliver())
        self.host.started = True

    @property
    def partitions(self) -> list[Partition]:
        return list(self.host.owned.values())

    def spawn(self, work: Coroutine) -> asyncio.Task:
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def read_notices(self, topic: str) -> int:
        records = self._log.read(topic, 0, self._notices_read[topic])
        if records:
            self._notices_read[topic] = records[-1].offset + 1
        self.host.notices.take(records)
        return len(records)

    def consume(self, partition: Partition, most: int | None = None) -> int:
        records = self._log.read(partition.topic, partition.number, partition.position + 1)[:most]
        for record in records:
            partition.take(record.offset, record.value or b"")
        return len(records)

    def begin_saving(self, partition: Partition) -> None:
        """The checkpoint gets as far as the producers deliver."""
        if partition not in self._saves or self._saves[partition].done():
            self._saves[partition] = self.spawn(partition.save())

    async def work(self) -> int:
        """Does all that there is to do, except to save. Returns how many records it has read and written."""
        moved = sum(map(self.read_notices, self.host.notices.topics))
        for partition in self.partitions:
            moved += self.consume(partition)
            partition.send_output()
        await let_tasks_run()
        return moved + sum(producer.deliver() for producer in self.producers)

    async def crash(self) -> None:
        """What its producers have not delivered is lost. Raises what any of its tasks has raised."""
        for task in self._tasks:
            task.cancel()
        for result in await asyncio.gather(*self._tasks, return_exceptions=True):
            if isinstance(result, Exception):
                raise result


class MemoryCluster:
    """Use it with `async with`."""

    def __init__(self, settings: Settings, seed: int = 0, workers: int = 1) -> None:
        self.settings, self.rng, self.generations = settings, random.Random(seed), count(1)
        topics = self.topics = Topics(settings.kafka)
        self.log = MemoryLog([*topics.all, Topic(ALERTS_TOPIC, 1, {})])
        self.kinds = {topics.steps: RunPartition, topics.observations: FleetPartition, topics.findings: AlertsPartition}
        places = [(each.name, n) for each in topics.all if each.name in self.kinds for n in range(each.partitions)]
        self.workers = [MemoryWorker(self, places[number::workers]) for number in range(workers)]

    async def __aenter__(self) -> "MemoryCluster":
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self.workers:
            await worker.crash()

    def replace(self, worker: MemoryWorker, notices: Iterable[str] = ()) -> MemoryWorker:
        """A new worker takes its partitions. The old one goes on, as after a pause, until the test crashes it."""
        successor = self.workers[self.workers.index(worker)] = MemoryWorker(self, list(worker.host.owned), notices)
        return successor

    async def restart(self, notices: Iterable[str] = ()) -> None:
        for worker in list(self.workers):
            await worker.crash()
            self.replace(worker, notices)

    async def settle(self, save: bool = True) -> None:
        """Until every record has been read and, with `save`, every checkpoint written."""
        await self._work_off()
        if save:
            for worker in self.workers:
                for partition in worker.partitions:
                    worker.begin_saving(partition)
            await self._work_off()

    async def _work_off(self) -> None:
        while sum([await worker.work() for worker in self.workers]):
            pass
