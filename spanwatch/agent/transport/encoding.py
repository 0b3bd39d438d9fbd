"""Turns ended spans into OTLP requests that hold no prompt and no result."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Status

from spanwatch.agent.run.stamps import Stamps
from spanwatch.agent.transport.kinds import Kinds
from spanwatch.content.messages.formats import Prompt
from spanwatch.protocol.stamps import KIND
from spanwatch.protocol.step import Step
from spanwatch.spans.privacy import Redactor
from spanwatch.spans.reader import SpanContent

log = logging.getLogger("spanwatch")

LARGEST_REQUEST = 512 << 10  # well inside Kafka's usual limit on a record

Ended = tuple[ReadableSpan, Stamps]


class Batch(NamedTuple):
    request: bytes
    spans: int


class CallSpan(ReadableSpan):
    """A gateway's span, which is reduced already. These are for the recorder, and are never encoded."""

    prompts: Iterable[Prompt]
    response: Any


class _Reduced(ReadableSpan):
    """A span without its events, links and status message, any of which may hold content."""

    def __init__(self, span: ReadableSpan, name: str, attributes: dict[str, Any], resource: Resource) -> None:
        scope = span.instrumentation_scope
        super().__init__(
            name,
            span.context,
            span.parent,
            resource,
            attributes,
            kind=span.kind,
            status=Status(span.status.status_code),
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=scope and InstrumentationScope(scope.name, scope.version),
        )
        self._dropped = span.dropped_attributes

    @property
    def dropped_attributes(self) -> int:
        return self._dropped


class Encoder:
    """With no redactor, spans go as they are."""

    def __init__(self, redactor: Redactor | None, kinds: Kinds | None = None) -> None:
        # Protobuf takes longer to load than all the rest, and code that only catches RunKilled has no use for it.
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        self._encode_spans = encode_spans
        self.unreadable = 0
        self.tap: Callable[[ReadableSpan, Stamps, Step, SpanContent], None] | None = None  # sees each span's content
        self._kinds = kinds
        self._redactor = redactor
        self._resources: tuple[Resource, Resource] | None = None  # the latest, and its reduced form

    def encode(self, spans: Sequence[Ended]) -> Iterator[Batch]:
        """A span that cannot be encoded is counted, and costs no other."""
        return self._pack([reduced for span, stamps in spans if (reduced := self._reduce(span, stamps))])

    def _reduce(self, span: ReadableSpan, stamps: Stamps) -> ReadableSpan | None:
        if self._redactor is None:
            return span
        try:
            reduced = self._redactor.reduce(span, self.tap and partial(self.tap, span, stamps))
            resources = self._resources
            if resources is None or resources[0] is not span.resource:
                resources = self._resources = span.resource, Resource(self._redactor.resource(span.resource.attributes))
        except Exception:
            self._count_unreadable()
            return None
        if reduced is None:
            return None
        name, attributes = reduced
        if self._kinds:
            self._kinds.learn(span, str(attributes[KIND]))
        return _Reduced(span, name, attributes | stamps, resources[1])

    def _pack(self, spans: list[ReadableSpan]) -> Iterator[Batch]:
        if not spans:
            return
        try:
            request = self._encode_spans(spans).SerializeToString()
        except Exception:
            if len(spans) == 1:
                self._count_unreadable()
                return
        else:
            if len(request) <= LARGEST_REQUEST or len(spans) == 1:
                yield Batch(request, len(spans))
                return
        yield from self._pack(spans[: len(spans) // 2])
        yield from self._pack(spans[len(spans) // 2 :])

    def _count_unreadable(self) -> None:
        self.unreadable += 1
        log.debug("cannot encode a span", exc_info=True)
