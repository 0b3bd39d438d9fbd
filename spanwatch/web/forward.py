"""On Kafka any server answers for the console, by asking the control process."""

import asyncio
import ssl
from collections.abc import AsyncIterator
from contextlib import suppress

import aiohttp
from aiohttp import web
from yarl import URL

from spanwatch.streams.host import Host, Unavailable
from spanwatch.streams.tasks import race, until
from spanwatch.web.routes import HOST

CLIENT = web.AppKey("client", aiohttp.ClientSession)
FORWARDED = "Spanwatch-Forwarded"
LAST_ANSWER_SECONDS = 2.0  # for a control process that has been replaced
HOP_HEADERS = {"connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding", "upgrade"}


async def client(app: web.Application) -> AsyncIterator[None]:
    ca = app[HOST].settings.server.tls_ca
    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca) if ca else True)
    timeout = aiohttp.ClientTimeout(sock_connect=5, sock_read=60)
    app[CLIENT] = aiohttp.ClientSession(connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar())
    async with app[CLIENT]:
        yield


async def _until_replaced(host: Host, control: str) -> None:
    """Raises Unavailable soon after. A control process that has frozen keeps its connections open."""
    with suppress(Unavailable):
        await until(lambda: host.control_url() != control, pause=1)
    await asyncio.sleep(LAST_ANSWER_SECONDS)
    raise Unavailable(f"the control process at {control} does not answer, and has been replaced")


async def forward(request: web.Request, control: str) -> web.StreamResponse:
    if FORWARDED in request.headers:
        raise Unavailable("the control process is moving")
    headers = {name: value for name, value in request.headers.items() if name.lower() not in HOP_HEADERS}
    headers[FORWARDED] = "1"
    url = URL(control + request.rel_url.raw_path_qs, encoded=True)
    response = web.StreamResponse()
    try:
        body, send = await request.read(), request.app[CLIENT].request
        asking = asyncio.create_task(send(request.method, url, headers=headers, data=body, allow_redirects=False))
        await race(asking, _until_replaced(request.app[HOST], control))
        async with asking.result() as answer:
            response.set_status(answer.status)
            response.headers.extend((k, v) for k, v in answer.headers.items() if k.lower() not in HOP_HEADERS)
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
    except (aiohttp.ClientError, TimeoutError) as error:
        if response.prepared:
            raise ConnectionResetError from error
        raise Unavailable(f"the control process at {control} does not answer ({type(error).__name__})") from None
    return response
