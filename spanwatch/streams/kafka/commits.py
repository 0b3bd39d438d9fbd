"""When a consumer group's offsets are committed."""

import asyncio
from collections.abc import Awaitable, Callable

from spanwatch.streams.tasks import at_most

# An autoscaler takes all that is uncommitted for lag. So this is half of the Helm chart's threshold for one worker.
UNCOMMITTED_RECORDS = 100


class Commits:
    def __init__(self, commit: Callable[[], Awaitable[None]], seconds: float) -> None:
        """It calls `commit` at least that often, which should write nothing if no offset has moved."""
        self._commit, self._seconds = commit, seconds
        self._uncommitted = 0
        self._many = asyncio.Event()

    def count(self, records: int) -> None:
        self._uncommitted += records
        if self._uncommitted >= UNCOMMITTED_RECORDS:
            self._many.set()

    async def run(self) -> None:
        while True:
            self._uncommitted = 0
            self._many.clear()
            await self._commit()
            await at_most(self._seconds, self._many.wait())
