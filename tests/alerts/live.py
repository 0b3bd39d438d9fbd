"""The alerts stage on the real clock, delivering over loopback to a receiver whose answers a test scripts."""

import asyncio
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.stage import Alerts
from spanwatch.control.records import AnyRecord
from tests.alerts.bench import CONSOLE

Answer = int | tuple[int, dict[str, str], bytes] | threading.Event  # an event: hang until it is set


@dataclass
class Post:
    path: str
    headers: dict[str, str]
    body: bytes
    time: float
    status: int

    @property
    def json(self) -> Any:
        return json.loads(self.body)


class Sink(ThreadingHTTPServer):
    """Answers each path from its script, and after that with its standing answer, at first 200."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts: list[Post] = []
        self.script: defaultdict[str, deque[Answer]] = defaultdict(deque)
        self.standing: dict[str, Answer] = {}
        self.judge: Callable[[str, bytes], Answer] = lambda path, body: self.standing.get(path, 200)

    def at(self, path: str, status: int | None = None) -> list[Post]:
        return [post for post in self.posts if post.path == path and status in (None, post.status)]

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that has gone away is part of some tests."""


class _Handler(BaseHTTPRequestHandler):
    server: Sink

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        script = self.server.script[self.path]
        answer = script.popleft() if script else self.server.judge(self.path, body)
        status, headers, text = answer if isinstance(answer, tuple) else (answer, {}, b"")
        sent = {name.lower(): value for name, value in self.headers.items()}
        self.server.posts.append(Post(self.path, sent, body, time.time(), status if isinstance(status, int) else 0))
        if isinstance(status, threading.Event):
            status.wait(60)
            return
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(text))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text)

    def log_message(self, *arguments: object) -> None:
        pass


class Live:
    """A host on a thread of its own."""

    def __init__(self, settings: dict[str, Any], produce: Any, disk: dict[str, bytes]) -> None:
        self.alerts = Alerts(AlertSettings.model_validate(settings), CONSOLE, produce)
        self.disk = disk
        self.saving = self.advancing = True
        for key, value in disk.items():
            self.alerts.restore(key, value)
        self.loop = asyncio.new_event_loop()
        self.task = self.loop.create_task(self._run())

    def apply(self, *records: AnyRecord) -> None:
        self.loop.call_soon_threadsafe(self.alerts.apply, records, time.time())

    def configure(self, **settings: Any) -> None:
        self.loop.call_soon_threadsafe(self.alerts.configure, AlertSettings.model_validate(settings))

    @property
    def failed(self) -> list[Any]:
        return list(self.alerts.outbox.failed.values())

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.alerts.deliver())
            while True:
                if self.advancing:
                    self.alerts.advance(time.time())
                if self.saving:
                    for key, value in self.alerts.changes().items():
                        self.disk.update({key: value}) if value else self.disk.pop(key, None)
                    self.alerts.saved()
                await asyncio.sleep(0.02)


@contextmanager
def live(produce: Any = None, disk: dict[str, bytes] | None = None, **settings: Any) -> Iterator[Live]:
    host = Live(settings, produce, {} if disk is None else disk)
    thread = threading.Thread(target=host.loop.run_until_complete, args=[asyncio.wait([host.task])])
    thread.start()
    try:
        yield host
    finally:
        host.loop.call_soon_threadsafe(host.task.cancel)
        thread.join()
        host.loop.close()
    if not host.task.cancelled():
        host.task.result()
