"""OTLP/HTTP out and server-sent events back, on the standard library alone."""

import http.client
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from urllib.parse import SplitResult, urlencode

from spanwatch.agent.transport import TIMEOUT, Rejected, Unavailable

SILENCE = 30.0  # the server writes at least every 10 s
LONGEST_LINE = 1 << 20


class HttpTransport:
    pace = 0.004

    def __init__(self, url: SplitResult, token: str | None, tls: ssl.SSLContext | None) -> None:
        self._url = url
        self._tls = tls
        self._path = url.path.rstrip("/").removesuffix("/v1/traces")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._posts: http.client.HTTPConnection | None = None
        self._stream: socket.socket | None = None
        self._refreshed = False
        self._closed = False

    def _connection(self) -> http.client.HTTPConnection:
        if self._url.scheme == "https":
            return http.client.HTTPSConnection(self._url.netloc, timeout=TIMEOUT, context=self._tls)
        return http.client.HTTPConnection(self._url.netloc, timeout=TIMEOUT)

    def send_spans(self, request: bytes) -> None:
        self._post("/v1/traces", request, "application/x-protobuf")

    def send_receipt(self, trace_id: str, receipt: bytes) -> None:
        self._post("/v1/receipts", receipt, "application/json")

    def _post(self, path: str, body: bytes, content_type: str) -> None:
        connection = self._posts = self._posts or self._connection()
        reused = connection.sock is not None
        try:
            connection.request("POST", self._path + path, body, self._headers | {"Content-Type": content_type})
            response = connection.getresponse()
            response.read()
        except Exception as error:
            connection.close()
            if reused and not isinstance(error, TimeoutError):  # the other end had closed an idle connection
                return self._post(path, body, content_type)
            raise
        if response.status in (400, 413, 415, 422):
            raise Rejected(f"it answered {response.status} {response.reason}")
        return _check(response)

    def listen(
        self, services: Callable[[], Sequence[str]], ready: Callable[[], None], hear: Callable[[bytes], None]
    ) -> None:
        with closing(self._connection()) as connection:
            connection.connect()
            self._stream, self._refreshed = connection.sock, False
            if self._closed:
                return
            try:
                query = urlencode({"service": services()}, doseq=True)
                headers = self._headers | {"Accept": "text/event-stream"}
                connection.request("GET", f"{self._path}/v1/signals?{query}", headers=headers)
                self._stream.settimeout(SILENCE)
                with connection.getresponse() as response:
                    _check(response)
                    if response.headers.get_content_type() != "text/event-stream":
                        raise Unavailable("it does not answer as a spanwatch server does")
                    ready()
                    while line := response.readline(LONGEST_LINE):
                        if line.startswith(b"data:"):
                            hear(line[5:])
                raise Unavailable("it closed the connection")
            except Exception:
                if not self._refreshed:
                    raise

    def refresh(self) -> None:
        self._refreshed = True
        if stream := self._stream:
            with suppress(OSError):
                socket.socket.shutdown(stream, socket.SHUT_RDWR)  # beneath TLS, which another thread is reading

    def close(self) -> None:
        self._closed = True
        self.refresh()
        if self._posts and (posts := self._posts.sock):
            posts.close()


def _check(response: http.client.HTTPResponse) -> None:
    if response.status >= 300:
        wait = response.getheader("Retry-After", "")
        advice = "; check the token" if response.status in (401, 403) else ""
        raise Unavailable(
            f"it answered {response.status} {response.reason}{advice}", float(wait) if wait.isdecimal() else 0.0
        )
