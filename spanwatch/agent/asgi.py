"""An ASGI middleware that makes a run of a request, until its last byte, and tells the client of a kill."""

import inspect
import json
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from functools import cached_property
from typing import Any
from urllib.parse import parse_qsl

from spanwatch.agent.run.block import Block
from spanwatch.agent.run.generators import MOST_WITHHELD, WindDown
from spanwatch.agent.run.notices import KILLED_STATUS, closing_notice, error_body
from spanwatch.agent.run.run import UNWINDING_PATIENCE, Run
from spanwatch.agent.transport.signals import RunKilled

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]


class Request:
    """What a run is described from. `scope` holds whatever outer middleware has put there, such as the user."""

    def __init__(self, scope: Message, receive: Receive) -> None:
        self.scope = scope
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self._receive = receive
        self._read: deque[Message] = deque()

    @cached_property
    def headers(self) -> dict[str, str]:
        """By their names in lower case."""
        return {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in self.scope["headers"]}

    @cached_property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1")))

    async def json(self) -> dict[str, Any]:
        """The body, which the application still gets. Empty unless it is a JSON object: the application judges that."""
        while not self._read or self._read[-1].get("more_body"):
            self._read.append(await self._receive())
        try:
            body = json.loads(b"".join(message.get("body", b"") for message in self._read))
        except (ValueError, RecursionError):
            return {}
        return body if isinstance(body, dict) else {}

    async def receive(self) -> Message:
        return self._read.popleft() if self._read else await self._receive()


class WatchMiddleware:
    """`run` takes a `Request`, and returns `watch.run(...)`, or None for one that is no run. It may be asynchronous."""

    def __init__(self, app: App, run: Callable[[Request], Block | Awaitable[Block | None] | None]) -> None:
        self._app = app
        self._describe = run

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        described = self._describe(request)
        block = await described if inspect.isawaitable(described) else described
        if block is None:
            return await self._app(scope, request.receive, send)
        if not isinstance(block, Block):
            raise TypeError(f"the middleware's run must return watch.run(...) or None, not a {type(block).__name__}")

        response = _Response(send)
        answered = False  # the application has caught a RunKilled, and made its own answer to it
        try:
            async with block as run:
                response.run = run
                await self._app(scope, request.receive, response.send)
                answered = run.surfaced
        except RunKilled as stop:
            await (response.release() if answered else response.tell(stop))


class _Response:
    """Passes on what the application sends, and withholds it once the run is killed."""

    run: Run

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._last_chunk = b""
        self._ended = False
        self._withheld: list[Message] = []
        self._wind_down: WindDown | None = None

    async def send(self, message: Message) -> None:
        if self.run.killed and not self._ended:
            self._withhold(message)
            return
        if message["type"] == "http.response.start":
            self._start = message
        elif message["type"] == "http.response.body":
            self._last_chunk = message.get("body") or self._last_chunk
            self._ended = not message.get("more_body")
        await self._send(message)

    def _withhold(self, message: Message) -> None:
        self._wind_down = self._wind_down or WindDown(self.run, UNWINDING_PATIENCE)
        if len(self._withheld) > MOST_WITHHELD or (not self.run.surfaced and self._wind_down.over()):
            self.run.check()
        self._withheld.append(message)

    async def release(self) -> None:
        for message in self._withheld:
            await self._send(message)

    async def tell(self, stop: RunKilled) -> None:
        if self._ended:
            return
        if self._start is None:
            body = error_body(stop)
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            await self._send({"type": "http.response.start", "status": KILLED_STATUS, "headers": headers})
        elif notice := closing_notice(stop, self._start.get("headers", ()), self._last_chunk):
            body = notice
        else:
            raise stop  # the server breaks the connection, so the client cannot take a part for the whole
        await self._send({"type": "http.response.body", "body": body})
