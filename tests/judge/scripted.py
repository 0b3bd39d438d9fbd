"""A judge's model on loopback, which does what a test tells it to."""

import json
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from tests.support.model import Model

HANG = (0, b"")
Reply = tuple[int, bytes]


def says(content: Any, finish: str = "stop", tokens: int = 1000) -> Reply:
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish}
    return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": tokens, "completion_tokens": 0}}).encode()


def scores(support: Any = 0.1, completion: Any = 0.4, reason: str = "QUOTED <b>RF-20417</b>", **options: Any) -> Reply:
    return says(json.dumps({"reason": reason, "support": support, "completion": completion}), **options)


class ScriptedJudge(Model):
    """It gives `replies` in turn, and the last one for ever. A reply may be a function that makes one."""

    def __init__(self, *replies: Reply | Callable[[], Reply]) -> None:
        super().__init__()
        self.RequestHandlerClass = _Handler
        self.url += "/v1"
        self.replies = list(replies)
        self.requests: list[dict[str, Any]] = []

    def config(self, more: str = "") -> str:
        return f'[judge]\nurl = "{self.url}"\nmodel = "gpt-4o-mini"\napi_key = "judge-key"\n{more}\n'


class _Handler(BaseHTTPRequestHandler):
    server: ScriptedJudge

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        body, replies = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.replies
        self.server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        status, data = reply() if callable(reply) else reply
        if not status:
            self.server.closing.wait()
            return
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Location", f"{self.server.url}/elsewhere")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
