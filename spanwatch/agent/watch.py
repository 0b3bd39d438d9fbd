"""`connect()`, and the `Watch` that it returns."""

import os
import ssl
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self
from urllib.parse import urlsplit

from opentelemetry import trace

from spanwatch.agent.block import Block
from spanwatch.agent.budget import Budget
from spanwatch.agent.http import HttpTransport
from spanwatch.agent.kafka import KafkaTransport, client_options
from spanwatch.agent.link import Link
from spanwatch.agent.outbox import Stats
from spanwatch.agent.provider import global_provider, join
from spanwatch.agent.signals import RunKilled
from spanwatch.agent.stamps import SCOPE, Stamps
from spanwatch.agent.tracker import Tracker
from spanwatch.agent.transport import Transport
from spanwatch.spans.extractors import Extractor
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.privacy import Redactor
from spanwatch.spans.stamps import DIMENSION_PREFIX
from spanwatch.spans.values import label

DEFAULT_SERVER = "http://127.0.0.1:4318"


class Watch:
    """An agent's connection to spanwatch. Make one with `connect()`, and share it between threads and tasks."""

    def __init__(
        self,
        service: str,
        tracer: trace.Tracer,
        tracker: Tracker,
        link: Link,
        on_kill: Callable[[RunKilled], object] | None,
    ) -> None:
        self.service = service
        self.tracer = tracer
        self.tracker = tracker
        self.link = link
        self.on_kill = on_kill
        tracker.links.append(link)

    def run(
        self,
        name: str = "",
        *,
        session: object = None,
        user: object = None,
        tenant: object = None,
        budget: Budget | None = None,
        **dimensions: object,
    ) -> Block:
        """One run: use it with `with`, with `async with` or as a decorator. Other keywords are dimensions too."""
        if not isinstance(name, str):
            raise TypeError("a run's name must be text; as a decorator, write @watch.run() with its brackets")
        if not isinstance(budget, Budget | None):
            raise TypeError("budget must be a spanwatch.agent.Budget, such as Budget(usd=0.50)")
        dimensions |= {"session": session, "user": user, "tenant": tenant}
        stamps: Stamps = {
            DIMENSION_PREFIX + key: label(str(value)) for key, value in dimensions.items() if value is not None
        }
        return Block(self, name, stamps | (budget.stamps() if budget else {}))

    @property
    def stats(self) -> Stats:
        return self.link.stats

    def ready(self, timeout: float = 0.0) -> bool:
        """Whether signals can reach us now, after waiting up to `timeout` seconds for that. Nothing needs to wait."""
        self.link.start()
        return self.link.listening.wait(timeout)

    def flush(self, timeout: float = 10.0) -> bool:
        """Wait until the server has every ended span. False if it cannot be reached in time."""
        return self.link.flush(timeout)

    def close(self) -> None:
        """Flush and disconnect, as happens by itself when the program exits."""
        self.tracker.links = [link for link in self.tracker.links if link is not self.link]
        self.link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def connect(
    url: str | None = None,
    *,
    service: str | None = None,
    token: str | None = None,
    tls: ssl.SSLContext | bool | None = None,
    sasl: tuple[str, str, str] | None = None,
    topic: str = "otlp_spans",
    topic_prefix: str = "spanwatch",
    on_kill: Callable[[RunKilled], object] | None = None,
    mapping: Mapping | None = None,
    extractors: Iterable[Extractor] = (),
    provider: trace.TracerProvider | None = None,
) -> Watch:
    """Send this process's spans to spanwatch, without their content, and listen for signals.

    It returns at once, whether or not the server is up. `url` is http://, https:// or kafka://, and defaults to
    SPANWATCH_URL; `token` defaults to SPANWATCH_TOKEN, and `service` to the provider's service.name.
    """
    url = (url or os.environ.get("SPANWATCH_URL") or DEFAULT_SERVER).strip()
    if "@" in url:
        raise ValueError("give credentials as token= or sasl=, not in the URL")
    open_transport: Callable[[], Transport]
    if url.startswith("kafka://"):
        open_transport = partial(KafkaTransport, client_options(url, tls, sasl), topic, topic_prefix)
    else:
        open_transport = _http(url, token or os.environ.get("SPANWATCH_TOKEN", ""), tls, sasl)
    redactor = Redactor(mapping, extractors)
    provider = provider or global_provider(service)
    tracker = join(provider)
    resource = getattr(provider, "resource", None)
    service = label(service or redactor.resource(resource.attributes if resource else {})["service.name"])
    return Watch(service, provider.get_tracer(SCOPE), tracker, Link(url, open_transport, redactor, service), on_kill)


def _http(url: str, token: str, tls: ssl.SSLContext | bool | None, sasl: object) -> Callable[[], Transport]:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        valid = False
    if not valid:
        raise ValueError(f"the server is http://HOST:PORT, https://HOST:PORT or kafka://HOST:PORT, not {url!r}")
    if sasl:
        raise ValueError("sasl= is for kafka://; over HTTP give token=")
    if tls and parts.scheme == "http":
        raise ValueError(f"tls= needs an https:// URL, not {url!r}")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise ValueError("the token has characters that an HTTP header cannot carry")
    return partial(HttpTransport, parts, token, tls if isinstance(tls, ssl.SSLContext) else None)
