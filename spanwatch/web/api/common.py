"""What the routes that change something have in common."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from hashlib import sha256
from typing import Annotated

from aiohttp import web
from pydantic import Field, StringConstraints

from spanwatch.history.store import records
from spanwatch.web.routes import HOST, read

STORE_SECONDS = 45

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]
Remark = Annotated[str, Field(max_length=500)]


def new_id(request: web.Request, digits: int) -> str:
    """A request that is sent again with the same Idempotency-Key gets the same id."""
    key = request.headers.get("Idempotency-Key") or secrets.token_hex()
    return sha256(key.encode(errors="replace")).hexdigest()[:digits]


async def attempts(seconds: float) -> AsyncIterator[None]:
    """For a request that waits for its effect: one turn at once, and more until the time is up."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        yield
        await asyncio.sleep(0.1)


async def stored(request: web.Request, id: str, sent: float) -> bool:
    """Waits for history to have a record, so that whoever reads next sees its effect."""
    async for _ in attempts(STORE_SECONDS):
        if await read(request, lambda db: records.load(db, "id = ? AND time >= ?", (id, sent))):
            return True
        if request.app[HOST].history.problem:
            break
    return False
