"""Each connection is an open file. Agents may use most of them, and the rest are kept for probes and operators."""

import asyncio
import sys
from functools import cache

from aiohttp import web

if sys.platform != "win32":
    import resource

RESERVE = 256  # files, or a quarter of the limit if that is less


@cache
def _first_reserved() -> int:
    if sys.platform == "win32":
        return sys.maxsize
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return limit - min(RESERVE, limit // 4)


def crowded(transport: asyncio.BaseTransport | None) -> bool:
    """Whether this connection has one of the reserved files, so that it may not be kept open.

    A new file gets the lowest free number, so a high one means that all below it were in use.
    """
    socket = transport.get_extra_info("socket") if transport else None
    return socket is not None and socket.fileno() >= _first_reserved()


async def close_if_crowded(request: web.Request, response: web.StreamResponse) -> None:
    """Spans are still taken on a reserved file, but the connection is not kept for more."""
    if crowded(request.transport):
        response.force_close()
        response.headers["Connection"] = "close"
