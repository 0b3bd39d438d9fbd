"""The webhook that the demo's server sends its alerts to."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import msgspec
from aiohttp import web

from spanwatch.alerts.message import Message

PATIENCE = 30


class Inbox:
    def __init__(self) -> None:
        self.url = ""
        self.alerts: dict[tuple[str, str], Message] = {}  # the first of each agent and detector
        self._arrived = asyncio.Condition()

    async def receive(self, request: web.Request) -> web.Response:
        message = msgspec.json.decode(await request.read(), type=Message)
        async with self._arrived:
            self.alerts.setdefault((message.agent, message.detector), message)
            self._arrived.notify_all()
        return web.Response()

    async def wait(self, agent: str, detector: str) -> Message | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE), self._arrived:
                await self._arrived.wait_for(lambda: (agent, detector) in self.alerts)
        return self.alerts.get((agent, detector))


@asynccontextmanager
async def listening() -> AsyncIterator[Inbox]:
    inbox, app = Inbox(), web.Application()
    app.router.add_post("/alerts", inbox.receive)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        inbox.url = f"http://127.0.0.1:{runner.addresses[0][1]}/alerts"
        yield inbox
    finally:
        await runner.cleanup()
