"""Keeps the refusals topic equal to the control process's refusal list, for agents that connect over Kafka."""

import asyncio

from spanwatch.protocol.refusals import LEASE_ID, POLICY_ID
from spanwatch.streams.kafka.consumers import Offsets, consuming, puller, seek, take
from spanwatch.streams.kafka.outgoing import OutgoingRecord
from spanwatch.streams.kafka.partitions.base import Wiring
from spanwatch.streams.refusals import Follower
from spanwatch.streams.tasks import race

PAUSE_SECONDS = 1.0


class RefusalsTopic:
    def __init__(self, wiring: Wiring) -> None:
        self._refusals, self._topic = wiring.host.refusals, wiring.topics.refusals
        self._out, self._options = wiring.bulk, wiring.options
        self._written: dict[str, bytes] = {}  # what the topic holds, or soon will

    async def run(self) -> None:
        await self._refusals.whole.wait()
        offsets = await self._load()
        with self._refusals.follow(also=self._written) as follower:
            await race(self._write(follower), self._check(offsets, follower))

    async def _load(self) -> Offsets:
        self._written = {}
        async with puller(self._options, self._topic) as source:
            ends = await source.ends()
            async for records, _ in source.batches(dict.fromkeys(ends, 0), ends):
                for record in records:
                    self._note(record.key.decode(errors="replace"), record.value)
        return ends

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

    async def _check(self, offsets: Offsets, follower: Follower) -> None:
        """A control process that was paused may write on after it has been replaced. Put right what it writes."""
        async with consuming(self._options, self._topic) as consumer:
            seek(consumer, offsets)
            while True:
                latest = {record.key.decode(errors="replace"): record.value for record in await take(consumer)}
                for id, entry in latest.items():
                    if entry != self._refusals.entries.get(id):
                        self._note(id, entry)
                        follower.add(id)
                await asyncio.sleep(PAUSE_SECONDS)

    def _note(self, id: str, entry: bytes | None) -> None:
        if entry is None:
            self._written.pop(id, None)
        else:
            self._written[id] = entry
