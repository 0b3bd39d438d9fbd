"""Keeps the refusals topic equal to the control process's refusal list, for agents that connect over Kafka."""

import asyncio
from contextlib import suppress
from typing import Any

from aiokafka.errors import KafkaError

from spanwatch.protocol.refusals import LEASE_ID, POLICY_ID
from spanwatch.streams.kafka.outbound import Outbound
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.tail import LONG_POLL_SECONDS, Tail, tail
from spanwatch.streams.refusals import Follower, Refusals

PAUSE_SECONDS = 1.0


class RefusalsTopic:
    def __init__(self, refusals: Refusals, topic: str, out: Outbound) -> None:
        self._refusals, self._topic, self._out = refusals, topic, out
        self._written: dict[str, bytes] = {}  # what the topic holds, or soon will

    async def run(self, options: dict[str, Any]) -> None:
        await self._refusals.whole.wait()
        while True:
            with suppress(KafkaError):
                async with tail(options, self._topic) as source:
                    await self._keep(source)
            await asyncio.sleep(PAUSE_SECONDS)

    async def _keep(self, source: Tail) -> None:
        self._written = {}
        ends = await source.consumer.end_offsets(source.partitions)
        while not await source.reached(ends):
            for id, entry in await self._read(source):
                self._note(id, entry)
        with self._refusals.follow(also=self._written) as follower:
            async with asyncio.TaskGroup() as tasks:
                checking = tasks.create_task(self._check(source, follower))
                await self._write(follower)
                checking.cancel()

    async def _write(self, follower: Follower) -> None:
        async for ids in follower.batches():
            changed = [id for id in ids if id != LEASE_ID]
            # The lease is renewed for ever, but a list that can refuse no run has no use for it.
            if any(id not in (LEASE_ID, POLICY_ID) for id in self._refusals.entries):
                changed.append(LEASE_ID)
            for id in changed:
                if (entry := self._refusals.entries.get(id)) != self._written.get(id):
                    self._note(id, entry)
                    self._out.put(OutgoingRecord(self._topic, entry, id.encode(), 0))
            await self._out.room()

    async def _check(self, source: Tail, follower: Follower) -> None:
        """A control process that was paused may write on after it has been replaced. Put right what it writes."""
        while True:
            for id, entry in dict(await self._read(source)).items():
                if entry != self._refusals.entries.get(id):
                    self._note(id, entry)
                    follower.add(id)
            await asyncio.sleep(PAUSE_SECONDS)

    async def _read(self, source: Tail) -> list[tuple[str, bytes | None]]:
        return [(record.key.decode(errors="replace"), record.value) for record in await source.read(LONG_POLL_SECONDS)]

    def _note(self, id: str, entry: bytes | None) -> None:
        if entry is None:
            self._written.pop(id, None)
        else:
            self._written[id] = entry
