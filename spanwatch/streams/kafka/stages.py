"""Faust shares out the partitions and recovers their tables. Then a reader feeds them, until the next rebalance."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from faust.types import TP

from spanwatch.streams import metrics
from spanwatch.streams.checkpoint import Damaged
from spanwatch.streams.kafka.client import SESSION_SECONDS
from spanwatch.streams.kafka.driver import App
from spanwatch.streams.kafka.partitions.alerts import AlertsPartition
from spanwatch.streams.kafka.partitions.base import Partition, Wiring
from spanwatch.streams.kafka.partitions.fleet import FleetPartition
from spanwatch.streams.kafka.partitions.runs import RunPartition
from spanwatch.streams.kafka.reader import StageReader
from spanwatch.streams.kafka.topics import state_of

log = logging.getLogger(__name__)

STALLED_SECONDS = 40  # a rebalance may wait 20 s for a worker
NUDGE_SECONDS = 3.0
NEVER_SECONDS = 86400.0


class Restart(Exception):
    """Faust is in a state that only a new app gets out of."""


class Stages:
    """One life of the Faust app."""

    def __init__(self, wiring: Wiring) -> None:
        self.settled = False  # no rebalance is going on
        self._progress = time.monotonic()  # of a rebalance
        self._wiring, self._owned = wiring, wiring.owned
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reader: StageReader | None = None  # while it is settled and has partitions
        self._reading: asyncio.Task[None] | None = None
        self._recovered = False
        self._nudged = 0.0
        # Faust logs each step of a rebalance, and a traceback for a crash that we report in one line.
        for name in ("faust", "mode", App.__module__):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        topics = wiring.topics
        self._kinds: dict[str, Callable[[Wiring, str, int], Partition]] = {
            topics.steps: RunPartition,
            topics.observations: FleetPartition,
            topics.findings: AlertsPartition,
        }
        app: Any = App(
            topics.stages_group,
            broker=[f"kafka://{address}" for address in wiring.options["bootstrap_servers"]],
            store="memory://",
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            table_standby_replicas=0,
            key_serializer="raw",
            value_serializer="raw",
            stream_buffer_maxsize=256,
            stream_wait_empty=False,
            broker_commit_interval=NEVER_SECONDS,  # the reader commits
            broker_session_timeout=SESSION_SECONDS,
            broker_request_timeout=30,
        )
        app.options, app.resume = wiring.options, self._resume
        app.on_partitions_revoked.connect(self._revoked, weak=False)
        app.on_partitions_assigned.connect(self._revoked, weak=False)
        app.on_rebalance_complete.connect(self._on_recovered, weak=False)
        self._app, self._tables = app, {}
        for name in self._kinds:
            changelog = app.topic(state_of(name), key_type=bytes, value_type=bytes)
            self._tables[name] = app.Table(
                name, key_type=bytes, value_type=bytes, changelog_topic=changelog, on_changelog_event=self._recovering
            )
            app.topics.add(app.topic(name))

    async def run(self) -> None:
        """Raises Restart."""
        starting = asyncio.create_task(self._app.start())
        try:
            while not self._failure.done():
                await asyncio.wait([self._failure], timeout=1)
                if starting.done() and (error := starting.exception()):
                    raise Restart(repr(error)) from error
                if self._app.crashed:
                    raise Restart(repr(self._app.crash_reason)) from self._app.crash_reason
                self._measure_lag()
                self._nudge_recovery()
                self._look_for_stall()
            self._failure.result()
        finally:
            await self._revoked()
            self._owned.clear()
            self._owned.changed.set()
            starting.cancel()
            await asyncio.wait([asyncio.create_task(self._app.stop())], timeout=10)

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_exception(error)

    def _look_for_stall(self) -> None:
        """An absent cluster is no stall: starting over would not help."""
        if self._wiring.away or (self.settled and not self._owned):
            self._progress = time.monotonic()
        if time.monotonic() > max(self._progress, self._reader.progress if self._reader else 0) + STALLED_SECONDS:
            raise Restart(f"no progress for {STALLED_SECONDS} s")

    def _nudge_recovery(self) -> None:
        """If Faust has dropped the last records of a changelog, it waits for ever. Starting over seeks back to them."""
        recovery, now = self._app.tables.recovery, time.monotonic()
        if not (recovery.in_recovery and self._app.consumer.flow_active):
            self._nudged = now
        elif now > max(self._progress, self._nudged) + NUDGE_SECONDS:
            self._nudged = now
            recovery.signal_recovery_start.set()

    async def _on_recovered(self, *_: object, **__: object) -> None:
        self._recovered = True
        if not self._app.consumer.assignment():  # more workers than partitions: Faust has nothing to resume
            self._resume()

    async def _recovering(self, _event: object) -> None:
        self._progress = time.monotonic()

    def _resume(self) -> None:
        """Take up the partitions that are ours after a recovery."""
        app = self._app
        if self.settled or not (self._recovered and app.recovery_is_current()) or self._failure.done():
            return
        ours = {TP(*tp) for tp in app.consumer.assignment() if tp.topic in self._kinds}
        try:
            for topic, number in self._owned.keys() - ours:
                del self._owned[topic, number]
                app.tables.recovery.revoke(TP(state_of(topic), number))
            for tp in sorted(ours):
                self._take_up(tp)
        except Exception as error:
            self._fail(error)
            return
        log.info("working on %d of %d partitions", len(ours) // 2, self._wiring.topics.partitions)
        self.settled = True
        self._owned.changed.set()
        if ours:
            self._reader = StageReader(self._wiring, app.commit_offsets)
            self._reading = asyncio.create_task(self._read(self._reader))

    def _take_up(self, tp: TP) -> None:
        table, prefix = self._tables[tp.topic].data, b"%d/" % tp.partition
        # Moved out of the table, or each run would be held twice.
        keys = [key for key in table.data if key.startswith(prefix)]
        saved = {key.removeprefix(prefix).decode(): value for key in keys if (value := table.data.pop(key))}
        if partition := self._owned.get(tp):
            if partition.checkpoint.overtaken(saved):
                raise Restart(f"another worker has had {tp.topic}[{tp.partition}] meanwhile")
        else:
            partition = self._kinds[tp.topic](self._wiring, tp.topic, tp.partition)
            try:
                partition.restore(saved, self._app.consumer_generation_id)
            except Damaged as error:  # most likely Faust skipped some of the changelog
                raise Restart(f"{state_of(tp.topic)}[{tp.partition}]: {error}") from None
            self._owned[tp] = partition

    async def _read(self, reader: StageReader) -> None:
        try:
            await reader.run()
        except Exception as error:
            # Nothing more is saved. If the cause is a newer format, a newer spanwatch goes on from the checkpoint.
            self.settled = False
            self._fail(error)

    async def _revoked(self, *_: object, **__: object) -> None:
        """Save, so that the next owner repeats nothing. If that fails, it repeats a moment's work."""
        was_settled, self.settled, self._recovered = self.settled, False, False
        if was_settled:
            self._progress = time.monotonic()
        reading, self._reading, self._reader = self._reading, None, None
        if reading:
            reading.cancel()
            await asyncio.wait([reading])
        if was_settled and self._owned:
            await asyncio.wait([asyncio.create_task(partition.save()) for partition in self._owned.values()], timeout=4)

    def _measure_lag(self) -> None:
        for stage, topic in zip(("runs", "fleet", "alerts"), self._kinds, strict=True):
            metrics.LAG.labels(stage).set(self._reader.lag(topic) if self._reader else 0)
