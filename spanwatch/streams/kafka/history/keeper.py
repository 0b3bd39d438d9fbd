"""The control process's work on history: load it, feed it from the other topics, and publish what changes."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from math import inf

from aiokafka.errors import KafkaError, ProducerFenced

from spanwatch.common import clock
from spanwatch.control.records import Erasure
from spanwatch.history.replica.replica import Replica
from spanwatch.history.store.faults import remove
from spanwatch.streams.archive import Batch, SetAside, WriteSkipped
from spanwatch.streams.checkpoint import CannotSave
from spanwatch.streams.kafka.consumers import Puller, puller
from spanwatch.streams.kafka.history import carrying
from spanwatch.streams.kafka.history.copy import HistoryCopy, earlier_files
from spanwatch.streams.kafka.history.feed import Feed, source_topics
from spanwatch.streams.kafka.history.publisher import Publisher
from spanwatch.streams.kafka.partitions.base import Wiring
from spanwatch.streams.tasks import at_most
from spanwatch.streams.turns import next_pause

log = logging.getLogger(__name__)

ROUND_SECONDS = 2.0  # unless someone waits
STEPS_A_ROUND = 2000  # while history's thread stores them, the event loop must take turns with it
FRESH_SECONDS = 0.2  # a reader does not ask for another round so soon after one
READER_SECONDS, TAKEOVER_SECONDS = 1, 5  # how long a reader waits for a round, and for the first
PUBLISH_SECONDS = 10
CONNECT_SECONDS = 10  # then history goes on unpublished, and says so
FAILURES = 3  # of publications in a row, after which it says so too
RETRY_SECONDS = 1
FENCED_SECONDS = 10  # time to learn of a successor, whom connecting again would shut out in turn


class Keeper:
    def __init__(self, wiring: Wiring, copy: HistoryCopy) -> None:
        self._wiring, self._copy = wiring, copy
        self._feed = Feed(wiring, copy, {})
        self._publisher: Publisher | None = None  # while it is connected
        self._interrupted = self._stopping = False
        self._failures = 0
        self._began, self._fresh, self._published = time.monotonic(), -inf, -inf
        self._wanted, self._next_round = asyncio.Event(), asyncio.Event()
        copy.fall_behind()

    async def next_round(self, seconds: float) -> None:
        """Waits at most that long for history to have all that the topics have now."""
        self._wanted.set()
        await at_most(seconds, self._next_round.wait())

    async def freshen(self) -> None:
        """For a reader, who waits only a moment."""
        now = time.monotonic()
        patience = self._began + TAKEOVER_SECONDS - now if self._copy.problem else READER_SECONDS
        if now > self._fresh + FRESH_SECONDS and patience > 0:
            await self.next_round(patience)

    def stop(self) -> None:
        """`run` returns once all is published, which spares this worker loading its copy again."""
        self._stopping = True
        self._wanted.set()

    async def run(self) -> None:
        try:
            while not self._stopping:
                try:
                    await self._lead()
                except (KafkaError, SetAside, WriteSkipped, CannotSave, OSError) as error:
                    if not self._interrupted:
                        log.info("history will go on from what the topics hold, after %r", error)
                    self._interrupted = True
                    pause = FENCED_SECONDS if isinstance(error, ProducerFenced) else RETRY_SECONDS
                    await asyncio.sleep(0 if self._stopping else pause)
                    with suppress(SetAside):
                        await self._copy.call(Replica.abandon_publication)
        finally:
            carrying.drop_arrivals(self._copy.path)

    async def _lead(self) -> None:
        publisher = Publisher(self._wiring)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(publisher.close)
            stack.callback((connecting := asyncio.create_task(publisher.connect())).cancel)
            sources = await stack.enter_async_context(puller(self._wiring.options, *source_topics(self._wiring.topics)))
            await asyncio.wait([connecting], timeout=CONNECT_SECONDS)
            if not connecting.done():
                self._publisher = None
                await self._load()
                self._say_unsaved(publisher.obstacle)
                await self._follow(sources, connecting.done)
            if not self._stopping or connecting.done():
                await connecting
                self._publisher = publisher
                await self._load()
                await self._follow(sources, lambda: False)
                await self._publish()

    def _say_unsaved(self, why: str) -> None:
        if why != self._copy.unsaved:
            log.error("history is kept only in this worker's folder: %s", why)
        self._copy.unsaved = why

    async def _load(self) -> None:
        async with puller(self._wiring.options, self._wiring.topics.history) as source:
            await self._copy.load(source, check_files=True)
        if earlier_files(self._copy.path):
            self._copy.fall_behind()
        self._feed = Feed(self._wiring, self._copy, await self._copy.call(Replica.positions))

    async def _follow(self, sources: Puller, until: Callable[[], bool]) -> None:
        began = time.monotonic()
        while not (until() or self._stopping):
            this_round, self._next_round = self._next_round, asyncio.Event()
            self._wanted.clear()
            previous, began = began, time.monotonic()
            try:
                steps = await self._round(sources)
                await self._carry_over()
                if self._copy.behind:
                    log.info("history has caught up")
                self._copy.behind, self._fresh, self._interrupted = None, time.monotonic(), False
            finally:
                this_round.set()
            await self._publish_if_due()
            await at_most(next_pause(began - previous, steps / STEPS_A_ROUND, ROUND_SECONDS), self._wanted.wait())

    async def _round(self, sources: Puller) -> int:
        """Returns the number of steps stored."""
        steps = 0
        async for batch in self._feed.store_new(sources):
            steps += len(batch.steps)
            if any(isinstance(record, Erasure) for record in batch.records):
                await self._publish(erased=True)
            if self._stopping:
                return steps
            await self._publish_if_due()
        await self._copy.write(Batch())  # which prunes
        # The commands topic may have lost an erasure while history was held up. Every worker knows them all.
        if await self._copy.erase_missed(self._wiring.host.context.erasures):
            await self._publish(erased=True)
        return steps

    async def _carry_over(self) -> None:
        for file in earlier_files(self._copy.path) if not self._stopping else ():
            if not await carrying.is_carried(file, self._copy):
                self._copy.fall_behind(progress=" (an earlier file is being carried over)")
                await carrying.merge_in(file, self._copy)
            if not self._copy.unsaved:
                await self._publish(erased=True)  # it may have brought erasures
                remove(file)

    async def _publish_if_due(self) -> None:
        retention = self._wiring.host.settings.kafka.retention_hours * 3600
        if self._copy.unsaved:  # the recordings topic has no retention, and erasure's deadline holds there too
            self._feed.delete_stored_parts(before=clock.now() - retention / 2)
        # What is not published must still be in the other topics, should this worker die.
        if time.monotonic() > self._published + min(PUBLISH_SECONDS, retention / 10):
            await self._publish()

    async def _publish(self, erased: bool = False) -> None:
        if not self._publisher:
            return
        if await self._copy.call(Replica.has_unpublished):
            try:
                await self._publisher.publish(self._copy, erased)
            except KafkaError as error:
                # The next rounds go on without it, or readers would wait for ever.
                self._published, self._failures = time.monotonic(), self._failures + 1
                if self._failures >= FAILURES:
                    self._say_unsaved(f"Kafka refuses it for {self._wiring.topics.history} ({type(error).__name__})")
                raise
        self._published, self._failures, self._copy.unsaved = time.monotonic(), 0, None
        self._feed.delete_stored_parts()
