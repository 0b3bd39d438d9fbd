"""The first baseline: parse the protobuf, and read every attribute into a dict."""

from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue


def plain_decode(data: bytes) -> list[tuple[bytes, dict[str, Any]]]:
    """Each span's trace id and attributes."""
    return [
        (span.trace_id, {pair.key: _plain(pair.value) for pair in span.attributes})
        for resource in ExportTraceServiceRequest.FromString(data).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _plain(value: AnyValue) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(item) for item in value.array_value.values]
    return kind and getattr(value, kind)
