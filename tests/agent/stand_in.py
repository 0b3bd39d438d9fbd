"""A stand-in for the server's side of the protocol, which keeps what it is sent and misbehaves on demand.

It has no stream, so the library speaks plain OTLP to it and hears server-sent events.
"""

import json
import queue
import ssl
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.waiting import until


def spans_in(request: bytes) -> list[dict]:
    """Each span's attributes, with its name and trace id."""
    return [
        {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}
        | {"name": span.name, "trace_id": span.trace_id.hex(), "span_id": span.span_id.hex()}
        for resource in ExportTraceServiceRequest.FromString(request).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


class StandIn(ThreadingHTTPServer):
    def __init__(self, port: int = 0, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.bodies: list[bytes] = []  # of the requests with spans that it accepted
        self.attempts: list[float] = []
        self.receipts: list[dict] = []
        self.tokens: set[str | None] = set()
        self.answers: list[tuple[int, dict[str, str]]] = []  # to give in place of 200, in order
        self.awake = threading.Event()
        self.awake.set()
        self.signals: list[dict] = []
        self.streams: list[queue.SimpleQueue] = []

    def __enter__(self) -> "StandIn":
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.awake.set()
        self.write(None)
        self.shutdown()
        self.server_close()

    def write(self, message: dict | bytes | None) -> None:
        """To every listener. None hangs up."""
        for stream in self.streams:
            stream.put(message)

    def signal(self, run, action: str = "kill", **fields) -> dict:
        signal = {
            "id": uuid.uuid4().hex,
            "action": action,
            "trace_id": run.trace_id,
            "run_id": run.run_id,
            "agent": "shop-agent",
            "detector": "loop",
            "reason": "it repeats itself",
            "expires": time.time() + 3600,
        } | fields
        self.signals.append(signal)
        self.write(signal)
        return signal

    def kill(self, run, **fields) -> dict:
        """Returns once the run knows."""
        signal = self.signal(run, **fields)
        until(lambda: run.killed)
        return signal

    def spans(self) -> list[dict]:
        return spans_in(b"".join(self.bodies))


class _Handler(BaseHTTPRequestHandler):
    server: StandIn
    protocol_version = "HTTP/1.1"

    def log_message(self, *_: object) -> None:
        pass

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.tokens.add(self.headers["Authorization"])
        self.server.attempts.append(time.monotonic())
        self.server.awake.wait()
        status, headers = self.server.answers.pop(0) if self.server.answers else (200, {})
        if status == 200 and self.path == "/v1/traces":
            self.server.bodies.append(body)
        elif status == 200 and self.path == "/v1/receipts":
            self.server.receipts.append(json.loads(body))
        self._head(status, headers | {"Content-Length": "0"})

    def do_GET(self) -> None:
        self.server.tokens.add(self.headers["Authorization"])
        if self.path.startswith("/v1/stream"):
            self._head(404, {"Content-Length": "0"})
            return
        services = parse_qs(urlsplit(self.path).query).get("service")
        stream: queue.SimpleQueue = queue.SimpleQueue()
        self.server.streams.append(stream)
        for signal in self.server.signals:
            stream.put(signal)
        self._head(200, {"Content-Type": "text/event-stream", "Connection": "close"})
        self.wfile.write(b'event: refusals\ndata: {"lease": {"type": "lease", "expires": 60, "ttl": 60}}\n\n')
        while (message := stream.get()) is not None:
            if isinstance(message, bytes):
                self.wfile.write(message)
            elif not services or message["agent"] in services:
                self.wfile.write(f"data: {json.dumps(message)}\n\n".encode())

    def _head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
