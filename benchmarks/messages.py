"""What it costs to read a model span's messages: `python -m benchmarks.messages`."""

import json
from collections.abc import Callable
from functools import partial
from time import process_time
from timeit import repeat

from msgspec import Raw
from msgspec.json import Decoder
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from spanwatch.intake.otlp import Intake

SPANS = 20
RESULT = "The order has left the warehouse. " * 24


def call(number: int) -> dict[str, object]:
    part = {"type": "tool_call", "id": f"call_{number}", "name": "get_order", "arguments": {"order": number}}
    return {"role": "assistant", "parts": [part]}


def prompt(turns: int) -> str:
    messages: list[object] = [{"role": "user", "parts": [{"type": "text", "content": "Where are my orders? " * 40}]}]
    for number in range(turns):
        result = {"type": "tool_call_response", "id": f"call_{number}", "response": RESULT}
        messages += [call(number), {"role": "tool", "parts": [result]}]
    return json.dumps(messages)


def request(messages: str, in_run: bool, reply: object = None) -> bytes:
    texts = {"gen_ai.operation.name": "chat"}
    if messages:
        texts |= {"gen_ai.input.messages": messages, "gen_ai.output.messages": json.dumps([reply or call(-1)])}
    attributes = [{"key": key, "value": {"string_value": text}} for key, text in texts.items()]
    attributes.append({"key": "gen_ai.usage.input_tokens", "value": {"int_value": len(messages) // 4}})
    span = {"trace_id": b"t" * 16, "span_id": b"s" * 8, "parent_span_id": b"p" * 8 if in_run else b""}
    spans = [span | {"start_time_unix_nano": 1, "end_time_unix_nano": 2, "attributes": attributes}] * SPANS
    return TracesData(resource_spans=[{"scope_spans": [{"spans": spans}]}]).SerializeToString()


def microseconds(work: Callable[[], object]) -> float:
    """The least CPU time of many tries."""
    return min(repeat(work, timer=process_time, number=5, repeat=30)) / 5 * 1e6


def main() -> None:
    for messages, in_run in (("", True), (prompt(1), True), (prompt(97), True), (prompt(97), False)):
        reading = microseconds(partial(Intake().protobuf, request(messages, in_run), 1.0)) / SPANS
        skim = microseconds(partial(Decoder(list[Raw]).decode, messages or "[]"))
        where = "in a run" if in_run else "alone"
        print(f"{len(messages) / 1000:3.0f} kB {where:9} {reading:5.0f} µs a span; a skim of its JSON takes {skim:.0f}")


if __name__ == "__main__":
    main()
