"""Checks where `connect()` was told to go, before anything is started."""

import math
import ssl
from collections.abc import Callable
from functools import partial
from typing import Any

from spanwatch.agent.transport.base import Sasl
from spanwatch.agent.transport.http import server_url
from spanwatch.agent.transport.link import ServerRoute
from spanwatch.agent.transport.stream_client import StreamClient

DEFAULT_WAIT = 1.0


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
    urls = server_url(url), server_url(signals or url)
    if sasl and not any(one.startswith("kafka://") for one in urls):
        raise ValueError("sasl= is for kafka://; over HTTP give token=")
    if tls and all(one.startswith("http://") for one in urls):
        raise ValueError(f"tls= needs an https:// URL, not {urls[0]!r}")
    if not (isinstance(wait, int | float) and 0 <= wait < math.inf):
        raise ValueError(f"wait is a number of seconds, not {wait!r}")

    def opener(url: str) -> Callable[[], Any]:
        if url.startswith("kafka://"):
            from spanwatch.agent.transport.kafka import KafkaClient, client_options  # it needs an extra

            return partial(KafkaClient, client_options(url, tls, sasl), topic, topic_prefix)
        return partial(StreamClient, url, token, tls if isinstance(tls, ssl.SSLContext) else None)

    return ServerRoute(" or ".join(dict.fromkeys(urls)), opener(urls[0]), opener(urls[1]), wait, urls[0] == urls[1])
