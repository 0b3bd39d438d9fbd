"""Builds OTLP requests, and takes them to Steps by each route: protobuf, JSON, and reduced inside the agent."""

import gzip
import json
from base64 import b64decode
from pathlib import Path

from google.protobuf.json_format import MessageToDict
from opentelemetry.attributes import BoundedAttributes
from opentelemetry.exporter.otlp.proto.common._internal import _encode_key_value
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status, TracesData
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, StatusCode
from opentelemetry.trace import Status as ApiStatus

from spanwatch.intake.otlp import Intake
from spanwatch.protocol.step import Step
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.privacy import Redactor

CAPTURES = Path(__file__).parents[1] / "data" / "captures"
EXPECTED = json.loads((CAPTURES / "expected.json").read_text())
START = 1_790_000_000 * 10**9
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
TOOL = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}


def capture(stack: str) -> TracesData:
    return TracesData.FromString(gzip.decompress((CAPTURES / f"{stack}.pb.gz").read_bytes()))


def pairs(attributes: dict) -> list:
    return [_encode_key_value(key, value) for key, value in attributes.items()]


def span(name="span", attributes=None, *, events=(), error=None, number=1, **fields) -> Span:
    defaults = {
        "trace_id": b"t" * 16,
        "span_id": number.to_bytes(8),
        "start_time_unix_nano": START + number * 10**9,
        "end_time_unix_nano": START + (number + 1) * 10**9,
        "status": None if error is None else Status(code=Status.STATUS_CODE_ERROR, message=error),
    }
    own_events = [Span.Event(name=event, attributes=pairs(values)) for event, values in events]
    return Span(name=name, attributes=pairs(attributes or {}), events=own_events, **defaults | fields)


def request(*spans: Span, scope="tests", resource=None) -> TracesData:
    attributes = pairs({"service.name": "shop"} | (resource or {}))
    block = {"resource": {"attributes": attributes}, "scope_spans": [{"scope": {"name": scope}, "spans": spans}]}
    return TracesData(resource_spans=[block])


def as_json(message: TracesData) -> dict:
    document = MessageToDict(message, use_integers_for_enums=True)
    for block in document["resourceSpans"]:
        for one in (one for group in block["scopeSpans"] for one in group["spans"]):
            one.update({key: b64decode(value).hex() for key, value in one.items() if key.endswith("Id")})
    return document


def _value(value):
    field = value.WhichOneof("value")
    if field == "array_value":
        return tuple(map(_value, value.array_value.values))
    return _values(value.kvlist_value.values) if field == "kvlist_value" else field and getattr(value, field)


def _values(attributes) -> dict:
    return {pair.key: _value(pair.value) for pair in attributes}


def _replace(attributes, values: dict) -> None:
    del attributes[:]
    attributes.extend(pairs(values))


def _bounded(one: Span) -> BoundedAttributes:
    attributes = BoundedAttributes(attributes=_values(one.attributes), immutable=False, extended_attributes=True)
    attributes.dropped = one.dropped_attributes_count
    return attributes


def reduced(message: TracesData, redactor: Redactor) -> TracesData:
    """The request as the agent library would have sent it."""
    message = TracesData.FromString(message.SerializeToString())
    for block in message.resource_spans:
        _replace(block.resource.attributes, redactor.resource(_values(block.resource.attributes)))
        for scope, one in ((group.scope.name, one) for group in block.scope_spans for one in group.spans):
            failed = one.status.code == Status.STATUS_CODE_ERROR
            readable = ReadableSpan(
                one.name,
                parent=SpanContext(1, 1, is_remote=False) if any(one.parent_span_id) else None,
                attributes=_bounded(one),
                events=[Event(event.name, _values(event.attributes)) for event in one.events],
                status=ApiStatus(StatusCode.ERROR, one.status.message) if failed else ApiStatus(),
                instrumentation_scope=InstrumentationScope(scope),
            )
            one.name, attributes = redactor.reduce(readable)
            _replace(one.attributes, attributes)
            one.ClearField("events")
            one.status.message = ""
    return message


def steps_of(message: TracesData, mapping: Mapping | None = None, extractors=()) -> list[Step]:
    """The steps, which must be the same by every route."""
    intake = Intake(mapping, extractors)
    steps = intake.protobuf(message.SerializeToString(), None).steps
    assert intake.json(json.dumps(as_json(message)).encode(), None).steps == steps
    private = reduced(message, Redactor(mapping, extractors)).SerializeToString()
    assert Intake().protobuf(private, None).steps == steps
    return steps


def step_of(attributes=None, name="span", *, scope="tests", resource=None, mapping=None, extractors=(), **more) -> Step:
    (step,) = steps_of(request(span(name, attributes, **more), scope=scope, resource=resource), mapping, extractors)
    return step
