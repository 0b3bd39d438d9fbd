"""Builds OTLP requests for logs, as the instrumentors that send GenAI events do."""

import json

from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common._internal import _encode_key_value, _encode_value
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, LogsData

from spanwatch.testing import Trace

QUESTION = {"role": "user", "content": "Where is my CANARY order 48213?"}


def record(trace: Trace, span: int, name: str, body: object = None, attributes: dict | None = None) -> LogRecord:
    return LogRecord(
        trace_id=bytes.fromhex(trace.trace_id),
        span_id=bytes.fromhex(trace.spans[span].span_id),
        event_name=name,
        body=None if body is None else _encode_value(body),
        attributes=[_encode_key_value(*pair) for pair in (attributes or {}).items()],
    )


def score(trace: Trace, span: int, value: float, name: str = "relevance") -> LogRecord:
    attributes = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.value": value}
    attributes["gen_ai.evaluation.explanation"] = "The CANARY was never found."
    return record(trace, span, "gen_ai.evaluation.result", attributes=attributes)


def one_each(trace: Trace, span: int, prompt: list[dict], reply: dict) -> list[LogRecord]:
    """A record for each message."""
    records = []
    for message in prompt:
        body = {"id" if key == "tool_call_id" else key: value for key, value in message.items() if key != "role"}
        records.append(record(trace, span, f"gen_ai.{message['role']}.message", body))
    finish = "tool_calls" if "tool_calls" in reply else "stop"
    return [*records, record(trace, span, "gen_ai.choice", {"index": 0, "finish_reason": finish, "message": reply})]


def all_in_one(trace: Trace, span: int, prompt: list[dict], reply: dict) -> list[LogRecord]:
    attributes = {"gen_ai.input.messages": prompt, "gen_ai.output.messages": [reply]}
    return [record(trace, span, "gen_ai.client.inference.operation.details", attributes=attributes)]


def protobuf(*records: LogRecord) -> bytes:
    return LogsData(resource_logs=[{"scope_logs": [{"log_records": records}]}]).SerializeToString()


def as_json(*records: LogRecord) -> bytes:
    listed = [MessageToDict(one) | {"traceId": one.trace_id.hex(), "spanId": one.span_id.hex()} for one in records]
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": listed}]}]}).encode()
