"""Checks where `connect()` was told to go, before anything is started."""

import math
import os
import ssl
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from spanwatch.agent.transport.base import Sasl, ServerTransport
from spanwatch.agent.transport.http import HttpTransport

DEFAULT_URL = "http://127.0.0.1:4318"
DEFAULT_WAIT = 1.0


class ServerRoute(NamedTuple):
    address: str  # for the log
    spans: Callable[[], ServerTransport]
    signals: Callable[[], ServerTransport]
    wait: float  # how long after connecting a run may wait for the refusal list
    direct: bool  # spans go to the address that signals come from


def plan_route(
    url: str | None = None,
    signals: str | None = None,
    *,
    token: str | None = None,
    tls: ssl.SSLContext | bool | None = None,
    sasl: Sasl | None = None,
    topic: str = "otlp_spans",
    topic_prefix: str = "spanwatch",
    wait: float = DEFAULT_WAIT,
) -> ServerRoute:
    url = (url or os.environ.get("SPANWATCH_URL") or DEFAULT_URL).strip()
    urls = (url, (signals or url).strip())
    token = (token or os.environ.get("SPANWATCH_TOKEN", "")).strip()
    if any("@" in one for one in urls):
        raise ValueError("give credentials as token= or sasl=, not in the URL")
    if sasl and not any(one.startswith("kafka://") for one in urls):
        raise ValueError("sasl= is for kafka://; over HTTP give token=")
    if tls and all(one.startswith("http://") for one in urls):
        raise ValueError(f"tls= needs an https:// URL, not {url!r}")
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token has characters that an HTTP header cannot carry")
    if not (isinstance(wait, int | float) and 0 <= wait < math.inf):
        raise ValueError(f"wait is a number of seconds, not {wait!r}")

    def opener(url: str) -> Callable[[], ServerTransport]:
        if url.startswith("kafka://"):
            from spanwatch.agent.transport.kafka import KafkaTransport, client_options  # slow to load, for a hook

            return partial(KafkaTransport, client_options(url, tls, sasl), topic, topic_prefix)
        return partial(HttpTransport, _split(url), token, tls if isinstance(tls, ssl.SSLContext) else None)

    return ServerRoute(" or ".join(dict.fromkeys(urls)), opener(urls[0]), opener(urls[1]), wait, urls[0] == urls[1])


def _split(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url:
            return parts
    raise ValueError(f"the server is http://HOST:PORT, https://HOST:PORT or kafka://HOST:PORT, not {url!r}")
