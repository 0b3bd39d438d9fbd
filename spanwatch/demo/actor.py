"""Scripted agents. Their model and tools only sleep, but they make real OpenTelemetry spans."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from opentelemetry.trace import Span, StatusCode, Tracer, use_span

from spanwatch.agent import Watch

MODELS = {
    "support-agent": ("openai", "gpt-4o"),
    "research-agent": ("anthropic", "claude-sonnet-4-5"),
    "billing-agent": ("openai", "gpt-4o-mini"),
    "sales-assistant": ("openai", "gpt-4.1"),
}
TENANTS = ["acme", "acme", "acme", "globex", "globex", "initech"]
MAX_TOKENS = 1024
CACHE_BLOCK = 128


@contextmanager
def _lasting(span: Span, seconds: float) -> Iterator[Span]:
    """It ends when the script says, or a busy machine would pass for a slow model."""
    due = time.time_ns() + int(seconds * 1e9)
    try:
        with use_span(span):
            yield span
    finally:
        span.end(min(time.time_ns(), due))


@dataclass(frozen=True)
class Billed:
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int


@dataclass
class Conversation:
    """One run's calls. As with a real model, each prompt holds all that came before, and most of that is cached."""

    agent: str
    tracer: Tracer
    chance: random.Random
    pace: float  # about how many seconds a model call takes
    context: int = 1400  # tokens
    question: str = ""  # the user's, which the first prompt shows
    calls: list[Billed] = field(default_factory=list)  # a cancelled one counts too, since it may be billed
    helped: bool = True  # the user got what they asked for

    async def think(self, finish: str = "tool_calls", output_tokens: int = 0) -> None:
        provider, model = MODELS[self.agent]
        seconds = self.pace * self.chance.uniform(0.7, 1.3)
        request: dict[str, Any] = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": MAX_TOKENS,
        }
        if self.question and not self.calls:
            asked = {"role": "user", "parts": [{"type": "text", "content": self.question}]}
            request["gen_ai.input.messages"] = json.dumps([asked])
        with _lasting(self.tracer.start_span(f"chat {model}", attributes=request), seconds) as span:
            cached = self.calls[-1].input_tokens // CACHE_BLOCK * CACHE_BLOCK if self.calls else 0
            usage = Billed(self.context, cached, output_tokens or self.chance.randint(40, 90))
            self.calls.append(usage)
            await asyncio.sleep(seconds)
            self.context += usage.output_tokens
            span.set_attributes(
                {
                    "gen_ai.usage.input_tokens": usage.input_tokens,
                    "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
                    "gen_ai.usage.output_tokens": usage.output_tokens,
                    "gen_ai.response.finish_reasons": [finish],
                    "gen_ai.response.time_to_first_chunk": seconds * self.chance.uniform(0.2, 0.5),
                }
            )

    async def use(self, tool: str, arguments: object, result: object, error: str = "", seconds: float = 0) -> None:
        """A turn: the model asks for a tool, and the tool answers."""
        await self.think()
        call = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.arguments": json.dumps(arguments),
        }
        with self.tracer.start_as_current_span(f"execute_tool {tool}", attributes=call) as span:
            await asyncio.sleep(seconds or self.pace * self.chance.uniform(0.1, 0.5))
            if error:
                span.set_attribute("error.type", error)
                span.set_status(StatusCode.ERROR, str(result))
            else:
                span.set_attribute("gen_ai.tool.call.result", text := json.dumps(result))
                self.context += len(text) // 4

    async def answer(self, groundedness: float | None = None) -> None:
        await self.think("stop", self.chance.randint(120, 320))
        score = {
            "gen_ai.evaluation.name": "groundedness",
            "gen_ai.evaluation.score.value": groundedness or round(self.chance.uniform(0.8, 0.98), 2),
        }
        self.tracer.start_span("evaluation groundedness", attributes=score).end()  # type: ignore[arg-type]


@dataclass
class Cast:
    watches: dict[str, Watch]
    tracer: Tracer
    chance: random.Random
    pace: float

    @asynccontextmanager
    async def run(self, agent: str, task: str, **options: Any) -> AsyncIterator[Conversation]:
        tenant = self.chance.choice(TENANTS)
        user = f"{tenant}-{self.chance.randint(1, 6)}"
        options |= {"tenant": tenant, "user": user, "session": f"{user}-{self.chance.randint(1, 9)}"}
        options = {"task_type": task, "prompt_version": self.chance.choice(["v6", "v7"])} | options
        context = self.chance.randint(1100, 1500) + 300 * (options["prompt_version"] == "v7")
        async with self.watches[agent].run(task, **options) as run:
            run.outcome = "failure"
            yield (chat := Conversation(agent, self.tracer, self.chance, self.pace, context))
            if chat.helped and not run.killed:
                run.outcome = "failure" if self.chance.random() < 0.08 else "success"
