"""Finds a model call's messages on its span: in JSON, in numbered attributes or in events."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from spanwatch.content.messages.flattened import assemble, numbered_messages, parts_or_text
from spanwatch.content.messages.formats import Prompt, read_request, read_response, skim_request
from spanwatch.content.messages.message import ChatMessage
from spanwatch.content.values import Event, Value, is_placeholder, parse
from spanwatch.protocol.step import Step
from spanwatch.spans.messages.dialogue import HISTORY, UNREADABLE, ModelOutput, read_output, read_prompt
from spanwatch.spans.span import Filler, Shape, Span
from spanwatch.spans.vocabulary import CHOICE_EVENT, MESSAGE_EVENTS

_OPENS_JSON = re.compile(r"""\s*[\[{]\s*[\[\]{}"']""").match
# The scopes of frameworks, whose model spans always lie in a run.
_FRAMEWORK = re.compile(r"agents?\b|agent_|langchain|llama|crew|strands|pydantic|adk|autogen|^(gen_)?ai$").search
# A value of just such a length has most likely met the SDK's limit on the length of attributes.
_USUAL_LIMITS = frozenset([128, 256, 500, 512, 4095, *range(1000, 100_001, 1000), *range(1024, 131_073, 1024)])
_TOO_LARGE = "<truncated due to size"  # Langfuse


def message_fillers(shape: Shape) -> list[Filler]:
    plan, step = shape.plan, shape.template
    has_messages = plan.has_prompt or plan.has_output
    return [partial(_read_dialogue, bool(step.actor or _FRAMEWORK(step.source)))] if has_messages else []


def _read_dialogue(in_framework: bool, step: Step, span: Span) -> None:
    messages, exchanges = Messages(span), span.shape.exchanges
    output = messages.output(step.finish == "tool_calls")
    if span.root or (step.dialect == "litellm" and not step.run_id):
        turns: int | None = HISTORY
    else:  # the parent may be only the span of an HTTP request, which a span cannot tell
        turns = 1 if in_framework or step.run_id else None
    for prompt in messages.prompts() if span.shape.plan.has_prompt else ():
        try:
            step.dialogue = read_prompt(prompt, output, turns, exchanges)
        except UNREADABLE:
            continue
        return
    step.dialogue = output.alone(exchanges.phrases)


class Messages:
    """One span's messages. A span often holds them twice, and the first form that can be read is taken."""

    def __init__(self, span: Span) -> None:
        self._span, self._plan = span, span.shape.plan
        self._cut_at = -1  # the length of JSON that broke off, which shows the SDK's limit

    def prompts(self) -> Iterator[Prompt]:
        for prompt in self._prompts():
            if prompt and prompt.messages:
                if self._plan.keys["instructions"]:
                    prompt.instructions = self._parsed(self._span.fact("instructions"))
                    prompt.whole = prompt.instructions is not None
                yield prompt

    def _prompts(self) -> Iterator[Prompt | None]:
        span, plain = self._span, None
        for key in self._plan.keys["prompt"]:
            try:
                yield skim_request(span.source.undecoded(span.attributes[key]))
            except (TypeError, *UNREADABLE):
                if _OPENS_JSON(text := span.text(key)):
                    self._cut_at = len(text)
                else:
                    plain = plain or self._uncut(text)
        # Where attributes were dropped, the last message that is left may be an old one, and the same in every span.
        for prefix in self._plan.numbered_prompts if not span.dropped else ():
            yield Prompt(numbered_messages[prefix, span.names], assemble=partial(assemble, self._value))
        if self._plan.has_events:
            yield Prompt([one for one in span.events or () if one.name in MESSAGE_EVENTS], assemble=self._event_body)
        if plain:
            yield read_request(plain)

    def output(self, calls_tools: bool) -> ModelOutput:
        """Some forms leave out the tool calls, and the words around different calls are often the same."""
        best = ModelOutput()
        for messages in self.outputs():
            output = read_output(messages, self._span.shape.exchanges.is_final)
            if output.requests or (output.reply is not None and not calls_tools):
                return output
            if output.tool or (output.ending == "blank" and not (calls_tools or best.tool)):
                best = output
        return best

    def outputs(self) -> Iterator[list[ChatMessage]]:
        span, keys, plain = self._span, self._span.shape.keys, None
        for key in self._plan.keys["response"]:
            response = self._parsed(span.source.decode(span.attributes[key]))
            if type(response) is str:
                plain = response
            else:
                yield read_response(response)
        for prefix in self._plan.numbered_outputs if not span.dropped else ():
            messages = (assemble(self._value, pieces) for pieces in numbered_messages[prefix, span.names])
            yield read_response([{"role": "assistant"} | message for message in messages])
        if self._plan.has_events:
            yield read_response([self._event_body(one) for one in span.events or () if one.name == CHOICE_EVENT])
        if keys["response_text"] or keys["response_calls"]:
            text = self._value(keys["response_text"]) if keys["response_text"] else ""
            calls = self._parsed(span.fact("response_calls")) if keys["response_calls"] else []
            if text is not None and calls is not None:
                yield read_response({"role": "assistant", "content": text, "tool_calls": calls})
        if plain:
            yield read_response(plain)

    def _event_body(self, event: Event) -> dict[str, Any]:
        own, role = event.attributes, MESSAGE_EVENTS.get(event.name)
        fields: dict[str, Any] = {key: self._span.source.decode(own[key]) for key in own}
        body = parse(fields.get("gen_ai.event.content") or fields.get("message"))
        if type(body) is dict:
            return {"role": role} | body if role else body
        content = fields.pop("message", fields.get("content"))
        if type(content) is str:
            parts = parts_or_text(content)
            fields["content"] = self._uncut(content) if parts is content else parts
        return {"role": role or "assistant"} | fields | {"tool_calls": parse(fields.get("tool_calls"))}

    def _parsed(self, text: Value) -> Any:
        """JSON, or plain text. None if it is redacted or has been cut off."""
        if type(text) is not str or is_placeholder(text):
            return None
        if not _OPENS_JSON(text):
            return self._uncut(text)
        parsed = parse(text)
        return None if parsed is text else parsed

    def _value(self, key: str) -> Value:
        value = self._span.source.decode(self._span.attributes[key])
        return self._uncut(value) if type(value) is str else value

    def _uncut(self, text: str) -> str | None:
        cut = len(text) == self._cut_at or len(text) in _USUAL_LIMITS or text.startswith(_TOO_LARGE)
        return None if cut else text
