"""Build the spans of an agent's run, as an instrumented agent would send them."""

import json
import random
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from spanwatch.protocol.otlp import Attributes, OtlpSpan, as_json, as_protobuf


@dataclass(frozen=True)
class SpanDraft:
    span_id: str
    parent_id: str
    name: str
    start: float  # seconds since the start of the run
    end: float
    attributes: Attributes
    failed: bool


class Trace:
    """One run. Each call adds a span after the last and returns the trace, so calls can be chained.

    `attributes` go on every span. `start` is in Unix seconds, by default now. A `seed` fixes the ids.
    """

    def __init__(
        self,
        agent: str = "test-agent",
        *,
        attributes: Attributes | None = None,
        dimensions: Mapping[str, str] | None = None,
        start: float | None = None,
        seed: int | str | None = None,
    ) -> None:
        self._ids = random.Random(seed)
        self.agent = agent
        self.trace_id = self._ids.randbytes(16).hex()
        self.root_id = self._ids.randbytes(8).hex()
        self.start = time.time() if start is None else start
        self.elapsed = 0.0
        self.spans: list[SpanDraft] = []
        stamps = {f"spanwatch.dimension.{name}": value for name, value in (dimensions or {}).items()}
        self._attributes = stamps | dict(attributes or {})

    def span(self, name: str, attributes: Attributes, *, seconds: float = 0.5, failed: bool = False) -> Self:
        """Any span, under the root. Attributes that are None are left out."""
        start, self.elapsed = self.elapsed, self.elapsed + seconds
        return self._add(self._ids.randbytes(8).hex(), self.root_id, name, start, attributes, failed)

    def model(
        self,
        name: str = "gpt-4o",
        *,
        input_tokens: int | None = 1000,
        output_tokens: int | None = 50,
        finish: str | None = "tool_calls",
        max_tokens: int | None = None,
        prompt: str | None = None,
        seconds: float = 1.0,
        failed: bool = False,
        attributes: Attributes | None = None,
    ) -> Self:
        """A model call, which by default asks for a tool."""
        messages = prompt and json.dumps([{"role": "user", "parts": [{"type": "text", "content": prompt}]}])
        own = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": name,
            "gen_ai.request.max_tokens": max_tokens,
            "gen_ai.usage.input_tokens": input_tokens,
            "gen_ai.usage.output_tokens": output_tokens,
            "gen_ai.response.finish_reasons": finish and [finish],
            "gen_ai.input.messages": messages,
        }
        return self.span(f"chat {name}", own | dict(attributes or {}), seconds=seconds, failed=failed)

    def tool(
        self,
        name: str,
        arguments: object = None,
        result: object = None,
        *,
        seconds: float = 0.5,
        failed: bool = False,
        attributes: Attributes | None = None,
    ) -> Self:
        """A tool call. Text is sent as it is, None not at all, and anything else as JSON."""
        own = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.arguments": _text(arguments),
            "gen_ai.tool.call.result": _text(result),
        }
        return self.span(f"execute_tool {name}", own | dict(attributes or {}), seconds=seconds, failed=failed)

    def turn(self, name: str, arguments: object = None, result: object = None, **options: Any) -> Self:
        """A model call and the tool call that it asks for. The options are those of `tool`."""
        return self.model().tool(name, arguments, result, **options)

    def answer(self, name: str = "gpt-4o", **options: Any) -> Self:
        """A model call that asks for no tool. The options are those of `model`."""
        return self.model(name, finish="stop", **options)

    def score(self, name: str, value: float) -> Self:
        """An evaluation of the run."""
        attributes = {"gen_ai.evaluation.name": name, "gen_ai.evaluation.score.value": float(value)}
        return self.span(f"evaluate {name}", attributes, seconds=0.1)

    def wait(self, seconds: float) -> Self:
        self.elapsed += seconds
        return self

    def end(self, *, failed: bool = False, attributes: Attributes | None = None) -> Self:
        """The root span, which comes last because it ends last."""
        own = {"gen_ai.operation.name": "invoke_agent"} | dict(attributes or {})
        return self._add(self.root_id, "", f"invoke_agent {self.agent}", 0.0, own, failed)

    def request(self, spans: slice = slice(None), start: float | None = None) -> ExportTraceServiceRequest:
        """These of its spans as an OTLP request, moved to `start` if that is given."""
        return as_protobuf({"service.name": self.agent}, self._timed(spans, self.start if start is None else start))

    def protobuf(self, spans: slice = slice(None)) -> bytes:
        """A body for `POST /v1/traces` as application/x-protobuf. Bodies joined end to end are one body."""
        return self.request(spans).SerializeToString()

    def json(self, spans: slice = slice(None)) -> bytes:
        """A body for `POST /v1/traces` as application/json, and a line of a file for `spanwatch replay`."""
        body = as_json({"service.name": self.agent}, self._timed(spans, self.start))
        return json.dumps(body, separators=(",", ":")).encode()

    def _timed(self, spans: slice, start: float) -> Iterable[OtlpSpan]:
        origin = round(start * 1e6) * 1000
        for span in self.spans[spans]:
            ids = self.trace_id, span.span_id, span.parent_id
            times = origin + round(span.start * 1e9), origin + round(span.end * 1e9)
            yield OtlpSpan("spanwatch.testing", *ids, span.name, *times, span.attributes, "" if span.failed else None)

    def _add(self, span_id: str, parent_id: str, name: str, start: float, own: Attributes, failed: bool) -> Self:
        self.spans.append(SpanDraft(span_id, parent_id, name, start, self.elapsed, {**self._attributes, **own}, failed))
        return self


def _text(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
