"""Runs for the loop detector's tests."""

import json
import random
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.testing import Trace, detect

WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heath", "inlet", "jade", "kelp", "lotus"]
PAGE = "A long page of text. " * 20
AGENT = {"gen_ai.operation.name": "invoke_agent"}
UUIDS = [str(uuid.UUID(int=random.Random(n).getrandbits(128))) for n in range(300)]

Turn = tuple[str, object, object] | tuple[str, object, object, bool]

SEARCH: Turn = ("search", {"q": "kettle"}, ["order 1"])
MOVE: Turn = ("move", {"direction": "forward"}, "ok")


def run(*turns: Turn, trace: Trace | None = None) -> Trace:
    trace = trace or Trace()
    for name, arguments, result, *failed in turns:
        trace.turn(name, arguments, result, failed=bool(failed))
    return trace


def each(make: Callable[[str], Sequence[Turn]], words: Sequence[str] = WORDS) -> list[Turn]:
    return [turn for word in words for turn in make(word)]


READING = each(lambda word: [("read", {"path": word}, f"All about {word}.")])


def actions(trace: Trace, **options: object) -> list[str]:
    return [found.action for found in detect(Loop, trace, **options)]


def killed_at(trace: Trace, kind: str = "execute_tool", **options: object) -> int | None:
    """The number of the span of that kind that drew the kill."""
    calls = [span.span_id for span in trace.spans if span.name.startswith(kind)]
    kills = [found.span_id for found in detect(Loop, trace, **options) if found.action == "kill"]
    return calls.index(kills[0]) + 1 if kills else None


def wrap(trace: Trace, first: int, name: str, attributes: dict[str, str], early: float = 0.0) -> None:
    """Put the spans from `first` on under a new one."""
    inside = trace.spans[first:]
    trace.span(name, attributes, seconds=0)
    parent = trace.spans.pop()
    trace.spans[first:] = [replace(s, parent_id=parent.span_id) if s.parent_id == trace.root_id else s for s in inside]
    trace.spans.append(replace(parent, start=inside[0].start, end=parent.end - early))


def says(role: str, text: str) -> dict[str, object]:
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def asks(name: str, arguments: object, call_id: str = "") -> dict[str, object]:
    return {"role": "assistant", "parts": [{"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}]}


def messages(prompt: Sequence[object] | None = None, reply: object = None) -> dict[str, str | None]:
    """A model span's attributes."""
    return {
        "gen_ai.input.messages": prompt and json.dumps(prompt),
        "gen_ai.output.messages": reply and json.dumps([reply]),
    }


def conversation(turns: Sequence[Turn], with_spans: bool = False, content: bool = True) -> Trace:
    """A run whose prompts hold its calls and their results."""
    trace, prompt = Trace(), [says("user", "Where is my refund?")]
    for number, (name, arguments, result, *_) in enumerate(turns):
        reply = asks(name, arguments, f"call_{number}")
        trace.model(input_tokens=300 + 90 * number, attributes=messages(prompt, reply))
        if with_spans:
            trace.tool(name, *([arguments, result] if content else []))
        else:
            trace.wait(0.2 + number % 3)
        response = {"type": "tool_call_response", "id": f"call_{number}", "response": result}
        prompt = [*prompt, reply, {"role": "tool", "parts": [response]}]
    return trace
