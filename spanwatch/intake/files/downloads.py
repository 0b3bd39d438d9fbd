"""The JSON documents that tracing back ends hand out, as OTLP."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from spanwatch.intake.otlp import otlp_json as otlp


class _Tag(Struct, gc=False):
    key: str
    value: Any = None


class _Log(Struct):
    fields: list[_Tag] | None = None


class _Reference(Struct, rename={"type": "refType", "trace_id": "traceID", "span_id": "spanID"}):
    type: str = "CHILD_OF"
    trace_id: str = ""
    span_id: str = ""


class _Process(Struct, rename="camel"):
    service_name: str = ""
    tags: list[_Tag] | None = None


_JAEGER_NAMES = {"trace_id": "traceID", "span_id": "spanID", "parent_id": "parentSpanID", "process_id": "processID"}


class _JaegerSpan(Struct, rename={**_JAEGER_NAMES, "name": "operationName", "start": "startTime"}):
    trace_id: str
    span_id: str
    name: str
    start: int  # microseconds
    duration: int = 0
    parent_id: str = ""
    references: list[_Reference] | None = None
    tags: list[_Tag] | None = None
    logs: list[_Log] | None = None
    process_id: str = ""
    process: _Process | None = None


class Document(Struct, rename="camel"):
    """Any of the documents that replay reads. The one field that is set tells which."""

    resource_spans: list[otlp.Block] | None = None
    batches: list[otlp.Block] | None = None  # Tempo
    trace: "Document | None" = None  # Tempo's second API
    result: "Document | None" = None  # Jaeger's third API
    data: "list[Document] | None" = None  # Jaeger: traces, each with the next two fields
    spans: list[_JaegerSpan] | None = None
    processes: dict[str, _Process] = {}
    resource_logs: Raw = Raw()  # the Collector's file exporter may mix signals
    resource_metrics: Raw = Raw()

    def blocks(self) -> list[otlp.Block] | None:
        """Its spans, or None if it is not a document of spans."""
        if inner := self.trace or self.result:
            return inner.blocks()
        if self.data is not None:
            traces = [trace.blocks() for trace in self.data]
            return None if None in traces else [block for trace in traces for block in trace or ()]
        if self.spans is not None:
            return [_from_jaeger(span, span.process or self.processes.get(span.process_id)) for span in self.spans]
        if self.resource_logs or self.resource_metrics:
            return self.resource_spans or []
        return self.batches if self.resource_spans is None else self.resource_spans


decode_documents = Decoder(Document | list[Document]).decode


def _pairs(tags: dict[str, Any]) -> list[otlp.KeyValue]:
    return [otlp.KeyValue(key, otlp.AnyValue(value)) for key, value in tags.items()]


def _tags(tags: list[_Tag] | None) -> dict[str, Any]:
    return {tag.key: tag.value for tag in tags or ()}


def _from_jaeger(span: _JaegerSpan, process: _Process | None) -> otlp.Block:
    tags = _tags(span.tags)
    parents = (one.span_id for one in span.references or () if one.type == "CHILD_OF" and one.trace_id == span.trace_id)
    failed = tags.get("error") in (True, "true") or tags.get("otel.status_code") == "ERROR"
    logs = [_tags(log.fields) for log in span.logs or ()]
    converted = otlp.Span(
        trace_id=span.trace_id.zfill(32),  # Jaeger drops leading zeros
        span_id=span.span_id.zfill(16),
        parent_span_id=next(parents, span.parent_id).zfill(16),
        name=span.name,
        start_time_unix_nano=span.start * 1000,
        end_time_unix_nano=(span.start + span.duration) * 1000,
        attributes=_pairs(tags),
        dropped_attributes_count=tags.get("otel.dropped_attributes_count"),
        events=[otlp.JsonEvent(str(log.get("event", "")), _pairs(log)) for log in logs],
        status=otlp.Status(2 if failed else 0, tags.get("otel.status_description")),
    )
    resource = _tags(process.tags) | {"service.name": process.service_name} if process else {}
    scope = otlp.Scope(str(tags.get("otel.scope.name") or tags.get("otel.library.name") or ""))
    return otlp.Block(otlp.Resource(_pairs(resource)), [otlp.Group(scope, spans=[converted])])
