"""OTLP/HTTP out and server-sent events back, on the standard library alone."""

import http.client
import socket
import ssl
from contextlib import closing, suppress
from urllib.parse import SplitResult, urlencode

from spanwatch.agent.refusals import RefusalList
from spanwatch.agent.transport import TIMEOUT, Listener, Rejected, Unavailable
from spanwatch.spans.recording import flag
from spanwatch.spans.refusals import EVENT, HEADER, VERSION
from spanwatch.spans.values import number

SILENCE = 30.0  # the server writes at least every 10 s
LONGEST_LINE = 1 << 20


class HttpTransport:
    pace = 0.004

    def __init__(self, url: SplitResult, token: str | None, tls: ssl.SSLContext | None) -> None:
        self._url = url
        self._tls = tls
        self._path = url.path.rstrip("/").removesuffix("/v1/traces")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._requests: http.client.HTTPConnection | None = None
        self._stream: socket.socket | None = None
        self._refreshed = False
        self._closed = False

    def _connection(self) -> http.client.HTTPConnection:
        if self._url.scheme == "https":
            return http.client.HTTPSConnection(self._url.netloc, timeout=TIMEOUT, context=self._tls)
        return http.client.HTTPConnection(self._url.netloc, timeout=TIMEOUT)

    def send_spans(self, request: bytes) -> None:
        self.request("POST", "/v1/traces", request, "application/x-protobuf")

    def send_receipt(self, trace_id: str, receipt: bytes) -> None:
        self.request("POST", "/v1/receipts", receipt, "application/json")

    def send_recording(self, trace_id: str, part: bytes) -> None:
        self.request("POST", "/v1/recordings", part, "application/json")

    def request(self, method: str, path: str, body: bytes | None = None, content_type: str = "") -> bytes:
        """Returns the answer's body."""
        return self.exchange(method, path, body, content_type)[0]

    def exchange(
        self, method: str, path: str, body: bytes | None = None, content_type: str = ""
    ) -> tuple[bytes, http.client.HTTPMessage]:
        """Returns the answer's body and headers."""
        headers = self._headers | ({"Content-Type": content_type} if content_type else {})
        connection = self._requests = self._requests or self._connection()
        reused = connection.sock is not None
        try:
            connection.request(method, self._path + path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except Exception as error:
            connection.close()
            if reused and not isinstance(error, TimeoutError):  # the other end had closed an idle connection
                return self.exchange(method, path, body, content_type)
            raise
        if response.status in (400, 413, 415, 422):
            raise Rejected(f"it answered {response.status} {response.reason}")
        _check(response)
        return answer, response.headers

    def listen(self, listener: Listener) -> None:
        with closing(self._connection()) as connection:
            connection.connect()
            self._stream, self._refreshed = connection.sock, False
            if self._closed:
                return
            try:
                flags = {"flags": flag.VERSION} if listener.flags else {}
                query = urlencode({"service": listener.services(), "refusals": VERSION, **flags}, doseq=True)
                headers = self._headers | {"Accept": "text/event-stream"}
                connection.request("GET", f"{self._path}/v1/signals?{query}", headers=headers)
                self._stream.settimeout(SILENCE)
                with connection.getresponse() as response:
                    _check(response)
                    if response.headers.get_content_type() != "text/event-stream":
                        raise Unavailable("it does not answer as a spanwatch server does")
                    listener.ready()
                    _read_events(response, listener)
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
        if self._requests and (requests := self._requests.sock):
            requests.close()


def _read_events(response: http.client.HTTPResponse, listener: Listener) -> None:
    refusals, event = RefusalList(), b""
    if not response.getheader(HEADER):  # an older server
        listener.adopt(refusals)
    if listener.flags:
        listener.flags.connected(number(response.getheader(flag.SETTLE_HEADER)))
    while line := response.readline(LONGEST_LINE):
        field, _, value = line.strip().partition(b":")
        if field == b"event":
            event = value.strip()
        elif field == b"data" and event == EVENT:
            refusals.update(value)
            if refusals.leased_until:  # the lease comes last
                listener.adopt(refusals)
        elif field == b"data" and event == flag.EVENT and listener.flags:
            listener.flags.hear(value)
        elif field == b"data":
            listener.hear(value)
        elif line.isspace():
            event = b""


def _check(response: http.client.HTTPResponse) -> None:
    if response.status >= 300:
        wait = response.getheader("Retry-After", "")
        advice = "; check the token" if response.status in (401, 403) else ""
        raise Unavailable(
            f"it answered {response.status} {response.reason}{advice}", float(wait) if wait.isdecimal() else 0.0
        )
