"""OTLP/HTTP out and server-sent events back, on the standard library alone."""

import http.client
import socket
import ssl
import time
from base64 import b64encode
from contextlib import closing, suppress
from urllib.parse import SplitResult, unquote, urlencode, urlsplit

from spanwatch.agent.transport.base import PROBE_SECONDS, TIMEOUT, Listener, Rejected, Unavailable
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.content.values import number
from spanwatch.protocol import flag
from spanwatch.protocol.refusals import EVENT, HEADER

SILENCE = 30.0  # the server writes at least every 10 s
LONGEST_LINE = 1 << 20
LONGEST_EXPLANATION = 200


class HttpTransport:
    pace = 0.004

    def __init__(self, url: SplitResult, token: str | None, tls: ssl.SSLContext | None) -> None:
        self._url = url
        self._tls = tls
        self._path = url.path.rstrip("/").removesuffix("/v1/traces")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._requests: http.client.HTTPConnection | None = None
        self._used = 0.0  # when `_requests` last gave an answer
        self._stream: socket.socket | None = None
        self._refreshed = False
        self._closed = False

    def _connection(self) -> http.client.HTTPConnection:
        if self._url.scheme != "https":
            return http.client.HTTPConnection(self._url.netloc, timeout=TIMEOUT)
        if not (proxy := _proxy_for(self._url)):
            return http.client.HTTPSConnection(self._url.netloc, timeout=TIMEOUT, context=self._tls)
        tunnel = http.client.HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=TIMEOUT, context=self._tls)
        login = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        tunnel.set_tunnel(self._url.netloc, headers={"Proxy-Authorization": f"Basic {login}"} if proxy.username else {})
        return tunnel

    def connect(self) -> socket.socket:
        """A new connection to the server, through any proxy, and with TLS if the URL asks for it."""
        connection = self._connection()
        try:
            connection.connect()
        except Exception:
            connection.close()
            raise
        connected: socket.socket = connection.sock
        return connected

    def websocket_url(self, path: str) -> str:
        return f"{'wss' if self._url.scheme == 'https' else 'ws'}://{self._url.netloc}{self._path}{path}"

    def rest(self) -> None:
        """Give up the connection for requests until the next one, since it takes one of the server's files."""
        if self._requests:
            self._requests.close()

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
        headers = self.headers | ({"Content-Type": content_type} if content_type else {})
        connection = self._requests = self._requests or self._connection()
        reused = connection.sock is not None
        in_doubt = reused and time.time() - self._used > PROBE_SECONDS
        if reused:
            connection.sock.settimeout(PROBE_SECONDS if in_doubt else TIMEOUT)
        try:
            connection.request(method, self._path + path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except Exception as error:
            connection.close()
            if in_doubt or (reused and not isinstance(error, TimeoutError)):  # it was closed or lost while idle
                return self.exchange(method, path, body, content_type)
            raise
        self._used = time.time()
        if response.status in (400, 413, 415, 422):
            raise Rejected(f"it answered {response.status} {response.reason}")
        _check(response, answer)
        return answer, response.headers

    def listen(self, listener: Listener) -> None:
        with closing(self._connection()) as connection:
            connection.connect()
            self._stream, self._refreshed = connection.sock, False
            if self._closed:
                return
            try:
                query = urlencode({"service": listener.services(), **listener.extras()}, doseq=True)
                headers = self.headers | {"Accept": "text/event-stream"}
                connection.request("GET", f"{self._path}/v1/signals?{query}", headers=headers)
                self._stream.settimeout(SILENCE)
                with connection.getresponse() as response:
                    _check(response, response.read(LONGEST_EXPLANATION) if response.status == 503 else b"")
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
            listener.update(refusals, value)
        elif field == b"data" and event == flag.EVENT and listener.flags:
            listener.flags.hear(value)
        elif field == b"data":
            listener.hear(value)
        elif line.isspace():
            event = b""


def _proxy_for(url: SplitResult) -> SplitResult | None:
    """By HTTPS_PROXY and NO_PROXY. The system's own settings are not read, since on macOS that can crash a fork."""
    from urllib import request  # slow to load, for a hook

    proxies = request.getproxies_environment()
    if "https" not in proxies or request.proxy_bypass_environment(url.netloc, proxies):  # type: ignore[attr-defined]
        return None
    proxy = urlsplit(proxies["https"] if "://" in proxies["https"] else f"http://{proxies['https']}")
    if proxy.scheme != "http":
        raise Unavailable(f"HTTPS_PROXY must begin with http://, not {proxy.scheme}://; or name the server in NO_PROXY")
    return proxy


def _check(response: http.client.HTTPResponse, body: bytes) -> None:
    if response.status >= 300:
        raise unavailable(response.status, response.reason, response.getheader("Retry-After", ""), body)


def unavailable(status: int, reason: str, retry_after: str, body: bytes) -> Unavailable:
    """A spanwatch server that is busy says why, in a line of text."""
    advice = "; check the token" if status in (401, 403) else ""
    explanation = body[:LONGEST_EXPLANATION].decode(errors="replace")
    if status == 503 and retry_after and explanation and explanation.isprintable():
        advice = f": {explanation}"
    return Unavailable(f"it answered {status} {reason}{advice}", float(retry_after) if retry_after.isdecimal() else 0.0)
