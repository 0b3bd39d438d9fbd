"""Turns ended spans into OTLP requests that hold no prompt and no result."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan

from spanwatch.agent.transport.kinds import Kinds, scope_of
from spanwatch.content.values import label
from spanwatch.protocol.otlp import OtlpSpan, as_protobuf
from spanwatch.protocol.stamps import KIND, Stamps
from spanwatch.protocol.step import Step
from spanwatch.spans.privacy import Redactor
from spanwatch.spans.reader import SpanContent

log = logging.getLogger("spanwatch")

LARGEST_REQUEST = 512 << 10  # well inside Kafka's usual limit on a record

Ended = tuple[ReadableSpan | OtlpSpan, Stamps]  # a gateway reduces its calls itself
Tap = Callable[[ReadableSpan, Stamps, Step, SpanContent], None]
T = TypeVar("T")


class Batch(NamedTuple):
    request: bytes  # empty if the spans could not be encoded
    spans: int


def in_batches(spans: Sequence[T], encode: Callable[[Sequence[T]], Any]) -> Iterator[Batch]:
    """A span that cannot be encoded costs no other."""
    try:
        request = encode(spans).SerializeToString()
    except Exception:
        log.debug("cannot encode a span", exc_info=True)
        request = b""
    if len(spans) > 1 and not 0 < len(request) <= LARGEST_REQUEST:
        yield from in_batches(spans[: len(spans) // 2], encode)
        yield from in_batches(spans[len(spans) // 2 :], encode)
    elif spans:
        yield Batch(request, len(spans))


class Encoder:
    def __init__(self, redactor: Redactor, kinds: Kinds | None = None, tap: Tap | None = None) -> None:
        """`tap` sees each span's content."""
        self._redactor, self._kinds, self._tap = redactor, kinds, tap
        self._resource: tuple[Resource | None, dict[str, str]] = None, {}  # the latest, and its reduced form
        as_protobuf({}, ())  # loads protobuf now: on a thread of ours, that could meet a fork or the program's exit

    def encode(self, ended: Sequence[Ended]) -> Iterator[Batch]:
        for resource, same in groupby(ended, lambda one: getattr(one[0], "resource", None)):
            if resource is not self._resource[0]:
                self._resource = resource, self._redactor.resource(resource.attributes if resource else {})
            spans = []
            for span, stamps in same:
                try:
                    if reduced := span if isinstance(span, OtlpSpan) else self._reduce(span, stamps):
                        spans.append(reduced)
                except Exception:
                    log.debug("cannot reduce a span", exc_info=True)
                    yield Batch(b"", 1)
            yield from in_batches(spans, partial(as_protobuf, self._resource[1]))

    def _reduce(self, span: ReadableSpan, stamps: Stamps) -> OtlpSpan | None:
        """Without its events, links and status message, any of which may hold content."""
        if not (reduced := self._redactor.reduce(span, self._tap and partial(self._tap, span, stamps))):
            return None
        name, attributes = reduced
        if self._kinds:
            self._kinds.learn(span, str(attributes[KIND]))
        return OtlpSpan(
            label(scope_of(span)),
            *ids_of(span),
            name,
            span.start_time or 0,
            span.end_time or 0,
            attributes | stamps,
            None if span.status.is_ok else "",
            span.dropped_attributes,
            span.kind.value + 1,  # in OTLP, 0 is for an unknown kind
        )


def ids_of(span: ReadableSpan) -> tuple[str, str, str]:
    """Of its trace, itself and its parent."""
    parent_id = f"{span.parent.span_id:016x}" if span.parent else ""
    return f"{span.context.trace_id:032x}", f"{span.context.span_id:016x}", parent_id
