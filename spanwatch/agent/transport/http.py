"""Requests to the server, on the standard library alone."""

import encodings.idna  # noqa: F401 (else our thread imports it as it connects, and a fork just then hangs the child)
import http.client
import os
import ssl
import time
from base64 import b64encode
from contextlib import suppress
from urllib.parse import SplitResult, unquote, urlsplit

from spanwatch.agent.transport.base import PROBE_SECONDS, TIMEOUT, Cargo, Rejected, Unavailable

DEFAULT_URL = "http://127.0.0.1:4318"
LONGEST_EXPLANATION = 200


def server_url(given: str | None = None) -> str:
    url = (given or os.environ.get("SPANWATCH_URL") or DEFAULT_URL).strip()
    if "@" in url:
        raise ValueError("give credentials as token= or sasl=, not in the URL")
    return url


class HttpClient:
    pace = 0.004

    def __init__(self, url: str, token: str | None = None, tls: ssl.SSLContext | None = None) -> None:
        token = (token or os.environ.get("SPANWATCH_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("the token has characters that an HTTP header cannot carry")
        self.url, self._tls = _split(url), tls
        self.path = self.url.path.rstrip("/").removesuffix("/v1/traces")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._requests: http.client.HTTPConnection | None = None
        self._used = 0.0  # when `_requests` last gave an answer

    def connection(self) -> http.client.HTTPConnection:
        """A new one, through any proxy, and with TLS if the URL asks for it."""
        if self.url.scheme != "https":
            return http.client.HTTPConnection(self.url.netloc, timeout=TIMEOUT)
        if not (proxy := _proxy_for(self.url)):
            return http.client.HTTPSConnection(self.url.netloc, timeout=TIMEOUT, context=self._tls)
        tunnel = http.client.HTTPSConnection(proxy.hostname or "", proxy.port or 80, timeout=TIMEOUT, context=self._tls)
        login = b64encode(unquote(f"{proxy.username}:{proxy.password or ''}").encode()).decode()
        tunnel.set_tunnel(self.url.netloc, headers={"Proxy-Authorization": f"Basic {login}"} if proxy.username else {})
        return tunnel

    def send(self, cargo: Cargo, body: bytes, trace_id: str = "") -> None:
        self.request(f"/v1/{cargo}", body, "application/x-protobuf" if cargo == "traces" else "application/json")

    def request(
        self, path: str, body: bytes | None = None, content_type: str = "application/json"
    ) -> tuple[bytes, http.client.HTTPMessage]:
        """Posts the body, or without one gets the path. Returns the answer's body and headers."""
        headers = self.headers | ({"Content-Type": content_type} if body else {})
        connection = self._requests = self._requests or self.connection()
        reused = connection.sock is not None
        in_doubt = reused and time.time() - self._used > PROBE_SECONDS
        if reused:
            connection.sock.settimeout(PROBE_SECONDS if in_doubt else TIMEOUT)
        try:
            connection.request("POST" if body else "GET", self.path + path, body, headers)
            response = connection.getresponse()
            answer = response.read()
        except Exception as error:
            connection.close()
            if in_doubt or (reused and not isinstance(error, TimeoutError)):  # it was closed or lost while idle
                return self.request(path, body, content_type)
            raise error if isinstance(error, OSError) else Unavailable(repr(error)) from None
        self._used = time.time()
        if response.status >= 300:
            raise failure(response, answer)
        return answer, response.headers

    def rest(self) -> None:
        """Give up the connection until the next request, since it takes one of the server's files."""
        if self._requests:
            self._requests.close()

    def close(self) -> None:
        if self._requests and (connected := self._requests.sock):  # another thread may be in a request
            connected.close()


def failure(response: http.client.HTTPResponse, body: bytes) -> Unavailable:
    """A spanwatch server that is busy says why, in a line of text."""
    status, retry_after = response.status, response.getheader("Retry-After", "")
    advice = "; check the token" if status in (401, 403) else ""
    explanation = body[:LONGEST_EXPLANATION].decode(errors="replace")
    if status == 503 and retry_after and explanation and explanation.isprintable():
        advice = f": {explanation}"
    kind = Rejected if status in (400, 413, 415, 422) else Unavailable
    error = kind(f"it answered {status} {response.reason}{advice}")
    error.retry_after = float(retry_after) if retry_after.isdecimal() else 0.0
    return error


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url:
            return parts
    raise ValueError(f"the server is http://HOST:PORT, https://HOST:PORT or kafka://HOST:PORT, not {url!r}")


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
