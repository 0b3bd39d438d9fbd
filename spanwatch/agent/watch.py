"""`connect()`, the `Watch` that it returns, and what `watch.run()` takes."""

import math
import ssl
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from opentelemetry import trace

from spanwatch.agent.langgraph import keep_threads_whole
from spanwatch.agent.route import DEFAULT_WAIT, plan_route
from spanwatch.agent.run.block import Watcher
from spanwatch.agent.run.decorator import BlockOrDecorator
from spanwatch.agent.run.provider import global_provider, join
from spanwatch.agent.transport.base import Sasl
from spanwatch.agent.transport.link import Link
from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.agent.transport.sender import Stats
from spanwatch.agent.transport.signals import RunKilled
from spanwatch.content.values import label
from spanwatch.protocol.stamps import BLOCK_SCOPE, BUDGET, DIMENSION_PREFIX, Stamps
from spanwatch.spans.extractors import Extractor
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.own_phrases import GivenPhrases
from spanwatch.spans.privacy import Redactor


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The server kills the run once it passes any of these. A step is a model call or a tool call."""

    usd: float | None = None
    tokens: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            number = isinstance(limit, int | float) and not isinstance(limit, bool)
            if limit is not None and not (number and 0 < limit < math.inf):
                raise ValueError(f"a budget's {name} must be a positive number, not {limit!r}")

    def stamps(self) -> Stamps:
        return {BUDGET[name]: limit for name, limit in vars(self).items() if limit is not None}


class Watch(Watcher):
    """An agent's connection to spanwatch. Make one with `connect()`, and share it between threads and tasks."""

    def run(
        self,
        name: str = "",
        *,
        session: object = None,
        user: object = None,
        tenant: object = None,
        budget: Budget | None = None,
        **dimensions: object,
    ) -> BlockOrDecorator:
        """One run: use it with `with`, with `async with` or as a decorator. Other keywords are dimensions too."""
        if not isinstance(name, str):
            raise TypeError("a run's name must be text; as a decorator, write @watch.run() with its brackets")
        if not isinstance(budget, Budget | None):
            raise TypeError("budget must be a spanwatch.agent.Budget, such as Budget(usd=0.50)")
        dimensions |= {"session": session, "user": user, "tenant": tenant}
        stamps: Stamps = {
            DIMENSION_PREFIX + label(key): label(str(value)) for key, value in dimensions.items() if value is not None
        }
        return BlockOrDecorator(self, name, stamps | (budget.stamps() if budget else {}))

    @property
    def stats(self) -> Stats:
        return self.link.stats

    def ready(self, timeout: float = 0.0) -> bool:
        """Whether signals can reach us now, after waiting up to `timeout` seconds for that. Nothing needs to wait."""
        return self.link.ready(timeout)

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
    signals: str | None = None,
    token: str | None = None,
    tls: ssl.SSLContext | bool | None = None,
    sasl: Sasl | None = None,
    topic: str = "otlp_spans",
    topic_prefix: str = "spanwatch",
    on_kill: Callable[[RunKilled], object] | None = None,
    mapping: Mapping | None = None,
    extractors: Iterable[Extractor] = (),
    phrases: GivenPhrases = None,
    provider: trace.TracerProvider | None = None,
    wait: float = DEFAULT_WAIT,
    record: bool | RecordOptions = False,
) -> Watch:
    """Send this process's spans to spanwatch, without their content, and listen for signals.

    It returns at once, whether or not the server is up. `url` is http://, https:// or kafka://, and defaults to
    SPANWATCH_URL; `token` defaults to SPANWATCH_TOKEN, and `service` to the provider's service.name.
    If `url` is a Collector, `signals` is spanwatch's own address. A run that begins within `wait` seconds waits,
    until then at most, to learn which budgets are spent. `phrases` is the settings' `[phrases]`, as a dict.
    With `record`, the content of each run that draws a finding is sent too, masked.
    """
    route = plan_route(url, signals, token=token, tls=tls, sasl=sasl, topic=topic, topic_prefix=topic_prefix, wait=wait)
    if not isinstance(record, bool | RecordOptions):
        raise TypeError("record must be True, False or a spanwatch.agent.RecordOptions")
    redactor = Redactor(mapping, extractors, phrases)
    provider = provider or global_provider(service)
    tracker = join(provider)
    resource = getattr(provider, "resource", None)
    stamps: Stamps = {**redactor.resource(resource.attributes if resource else {})}
    service = label(service or str(stamps["service.name"]))
    link = Link(route, redactor, service, RecordOptions() if record is True else record or None)
    tracker.links.append(link)
    return Watch(link, tracker, provider.get_tracer(BLOCK_SCOPE), stamps, keep_threads_whole, on_kill)
