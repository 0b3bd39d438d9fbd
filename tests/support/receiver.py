"""A webhook's other end."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

from tests.support.waiting import until


class Delivery(NamedTuple):
    path: str
    headers: dict[str, str]  # names in lower case
    body: bytes
    status: int

    def json(self) -> Any:
        return json.loads(self.body)


class Receiver:
    """Answers with `statuses` in turn, and then with `status`."""

    def __init__(self) -> None:
        self.requests: list[Delivery] = []
        self.statuses: list[int] = []
        self.status = 200
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status = receiver.statuses.pop(0) if receiver.statuses else receiver.status
                headers = {name.lower(): value for name, value in self.headers.items()}
                receiver.requests.append(Delivery(self.path, headers, body, status))
                self.send_response(status)
                self.send_header("Content-Length", "2")
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_: object) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def bodies(self, **fields: object) -> list[Any]:
        """The JSON of the requests that were accepted and have those fields."""
        accepted = [request.json() for request in self.requests if request.status < 300]
        return [body for body in accepted if all(body.get(name) == value for name, value in fields.items())]

    def wait(self, count: int = 1, seconds: float = 60, **fields: object) -> list[Any]:
        until(lambda: len(self.bodies(**fields)) >= count, seconds, f"{count} deliveries with {fields}")
        return self.bodies(**fields)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
