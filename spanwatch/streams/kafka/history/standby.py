"""What the other workers do: keep their copy of history fresh, for a quick takeover and so that erasures reach it."""

import asyncio
import logging
import time
from contextlib import aclosing
from math import inf
from pathlib import Path

from aiokafka.errors import KafkaError

from spanwatch.common.formats import NewerFormat
from spanwatch.history.replica.replica import Replica
from spanwatch.history.store.faults import remove
from spanwatch.history.store.purging import Purge
from spanwatch.streams.archive import SetAside, WriteSkipped, history_path
from spanwatch.streams.kafka.consumers import Offsets, puller
from spanwatch.streams.kafka.history import carrying
from spanwatch.streams.kafka.history.copy import HistoryCopy, earlier_files
from spanwatch.streams.kafka.partitions.base import Wiring

log = logging.getLogger(__name__)

LOOK_SECONDS = 5
RESEND_SECONDS = 300  # the control process may have changed while a file was on its way


class Standby:
    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        self._path = history_path(wiring.host.settings)
        self._resend: dict[Path, float] = {}

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
            except (KafkaError, SetAside, WriteSkipped, OSError) as error:
                log.debug("cannot follow history just now: %r", error)
            except NewerFormat as error:  # in a rolling upgrade, this worker's turn will come
                log.warning("this worker's copy of history is no longer kept fresh: %s", error)
                await asyncio.Future()
            await asyncio.sleep(LOOK_SECONDS)

    async def _follow(self) -> None:
        erasures = self._wiring.host.context.erasures
        seen: tuple[Offsets, int] | None = None
        async with puller(self._wiring.options, self._wiring.topics.history) as source:
            while True:
                ends = await source.ends()
                news = ends, len(erasures.orders)
                if any(ends.values()) and (news != seen or earlier_files(self._path) or Purge(self._path).is_pending()):
                    async with aclosing(HistoryCopy(self._wiring.host.settings)) as copy:
                        await copy.load(source, check_files=not seen)
                        if await copy.call(Replica.lineage):
                            await self._hand_over(copy)
                        elif await copy.call(Replica.positions):  # a former control process's, and unpublished
                            await copy.erase_missed(erasures)
                    seen = news
                await asyncio.sleep(LOOK_SECONDS)

    async def _hand_over(self, copy: HistoryCopy) -> None:
        for file in earlier_files(self._path):
            if await carrying.is_carried(file, copy):
                remove(file)
            elif time.monotonic() > self._resend.get(file, -inf) and await carrying.prepare(file, copy):
                await carrying.send(file, self._wiring.topics.carried, self._wiring.bulk)
                self._resend[file] = time.monotonic() + RESEND_SECONDS
