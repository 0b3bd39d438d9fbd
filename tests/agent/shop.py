"""A hand-instrumented agent's spans, on a tracer provider of its own."""

import itertools
import json
import time

from opentelemetry.sdk.trace import SpanProcessor, TracerProvider


class Shop(SpanProcessor):
    """It also sees its spans, as the user's other exporters would."""

    def __init__(self, **provider_options) -> None:
        self.provider = TracerProvider(shutdown_on_exit=False, **provider_options)
        self.provider.add_span_processor(self)
        self.tracer = self.provider.get_tracer("shop")
        self.open = {}
        self.ended = []

    def on_start(self, span, parent_context=None) -> None:
        self.open[span.context.span_id] = span.name

    def on_end(self, span) -> None:
        del self.open[span.context.span_id]
        self.ended.append(span)

    def marked(self) -> list[str]:
        return [span.name for span in self.ended if span.attributes.get("spanwatch.killed")]

    def span(self, name: str, attributes: dict | None = None, **options):
        return self.tracer.start_as_current_span(name, attributes=attributes, **options)

    def model(self, attributes: dict | None = None, **options):
        own = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "gpt-4o-mini",
            "gen_ai.usage.input_tokens": 900,
            "gen_ai.usage.output_tokens": 20,
        }
        return self.span("chat", own | (attributes or {}), **options)

    def tool(self, name: str = "search", arguments: object = "kettle", result: str = '["Order 1042"]'):
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.call.arguments": json.dumps({"query": arguments}),
            "gen_ai.tool.call.result": result,
        }
        return self.span(name, attributes)

    def turn(self, *call) -> None:
        with self.model():
            time.sleep(0.02)
        with self.tool(*call):
            pass

    def keep_going(self, looping: bool = True, seconds: float = 60) -> None:
        """Turns until something stops them."""
        deadline = time.monotonic() + seconds
        for number in itertools.count():
            assert time.monotonic() < deadline, "nothing stopped the agent"
            self.turn() if looping else self.turn("search", f"item {number}", f"Shelf {number} has item {number}.")
