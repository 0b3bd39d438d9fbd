"""Finds a model call's messages on its span: in JSON, in numbered attributes or in events."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from spanwatch.content.messages.flattened import Numbered, parts_or_text
from spanwatch.content.messages.formats import Prompt, read_request, read_response, skim_request
from spanwatch.content.messages.message import ChatMessage
from spanwatch.content.messages.turns import goes_round
from spanwatch.content.values import Attributes, Decode, Event, Undecoded, Value, is_placeholder, parse
from spanwatch.protocol.step import Dialogue, Step
from spanwatch.spans.messages.dialogue import (
    HISTORY,
    UNREADABLE,
    ModelOutput,
    read_output,
    read_prompt,
    request_fingerprint,
)
from spanwatch.spans.messages.exchanges import Exchanges
from spanwatch.spans.vocabulary import CHOICE_EVENT, MESSAGE_EVENTS, NUMBERED_OUTPUTS, NUMBERED_PROMPTS, Plan

_OPENS_JSON = re.compile(r"""\s*[\[{]\s*[\[\]{}"']""").match
# The scopes of frameworks, whose model spans always lie in a run.
_FRAMEWORK = re.compile(r"agents?\b|agent_|langchain|llama|crew|strands|pydantic|adk|autogen|^(gen_)?ai$").search
# A value of just such a length has most likely met the SDK's limit on the length of attributes.
_USUAL_LIMITS = frozenset([128, 256, 500, 512, 4095, *range(1000, 100_001, 1000), *range(1024, 131_073, 1024)])
_TOO_LARGE = "<truncated due to size"  # Langfuse
_NUMBERED = {prefix: Numbered(prefix) for prefix in (*NUMBERED_PROMPTS, *NUMBERED_OUTPUTS)}


class Conversations:
    """Reads the messages of the model spans of one plan."""

    def __init__(self, decode: Decode, undecoded: Undecoded, plan: Plan, template: Step, reducer: Exchanges) -> None:
        self.decode, self.undecoded, self._reducer = decode, undecoded, reducer
        self.prompts, self.responses = plan.keys["prompt"], plan.keys["response"]
        self.instructions, self.text, self.calls = map(plan.first, ("instructions", "response_text", "response_calls"))
        self.numbered_prompts = [_NUMBERED[prefix] for prefix in NUMBERED_PROMPTS if prefix in plan.present]
        self.numbered_outputs = [_NUMBERED[prefix] for prefix in NUMBERED_OUTPUTS if prefix in plan.present]
        self.has_events = any(key.partition("/")[0] in (*MESSAGE_EVENTS, CHOICE_EVENT) for key in plan.present)
        self._in_framework = bool(template.actor or _FRAMEWORK(template.source))
        self._gateway = template.dialect == "litellm"

    def __bool__(self) -> bool:
        """Whether such spans have any messages."""
        numbered = self.numbered_prompts or self.numbered_outputs
        return bool(self.prompts or self.responses or self.text or self.calls or numbered or self.has_events)

    def read(
        self, step: Step, attributes: Attributes, events: Sequence[Event], root: bool, dropped: int
    ) -> Dialogue | None:
        span = _Span(self, attributes, events, dropped)
        output = span.output(step.finish == "tool_calls", self._reducer.final_tools)
        alone = root or (self._gateway and not step.run_id)
        for prompt in span.prompts():
            try:
                dialogue = read_prompt(prompt, output, HISTORY if alone else 1, self._reducer)
                # The parent may be only the span of an HTTP request, which a span cannot tell. The history then
                # matters as soon as anything repeats or fails, or the model may be answering with nothing to go on.
                if not (alone or self._in_framework or step.run_id) and _needs_history(prompt, dialogue):
                    return read_prompt(prompt, output, HISTORY, self._reducer)
            except UNREADABLE:
                continue
            return dialogue
        return output.alone(self._reducer.phrases)

    def messages(
        self, attributes: Attributes, events: Sequence[Event], dropped: int
    ) -> tuple[Iterator[Prompt], Iterator[list[ChatMessage]]]:
        """Each form in which a span has its prompt, and each in which it has its output."""
        span = _Span(self, attributes, events, dropped)
        return span.prompts(), span.outputs()


def _needs_history(prompt: Prompt, dialogue: Dialogue) -> bool:
    if not dialogue.requests:
        return any(one.result and one.result.empty for one in dialogue.exchanges)
    if any(one.failed or (one.result and one.result.empty) for one in dialogue.exchanges):
        return True  # these may quote their arguments, and so look new
    made = (request_fingerprint(one.tool, one.arguments) for one in dialogue.exchanges if one.arguments)
    return any(request in dialogue.requests for request in made) or (bool(dialogue.exchanges) and goes_round(prompt))


class _Span:
    """One span's messages. A span often holds them twice, and the first form that can be read is taken."""

    def __init__(self, where: Conversations, attributes: Attributes, events: Sequence[Event], dropped: int) -> None:
        self._where, self._attributes, self._events, self._dropped = where, attributes, events, dropped
        self._cut_at = -1  # the length of JSON that broke off, which shows the SDK's limit

    def prompts(self) -> Iterator[Prompt]:
        where = self._where
        for prompt in self._prompts():
            if prompt and prompt.messages:
                if where.instructions:
                    prompt.instructions = self._parsed(where.decode(self._attributes[where.instructions]))
                    prompt.whole = prompt.instructions is not None
                yield prompt

    def _prompts(self) -> Iterator[Prompt | None]:
        plain = None
        for key in self._where.prompts:
            try:
                yield skim_request(self._where.undecoded(self._attributes[key]))
            except (TypeError, *UNREADABLE):
                text = self._where.decode(self._attributes[key])
                if type(text) is str and _OPENS_JSON(text):
                    self._cut_at = len(text)
                elif type(text) is str:
                    plain = plain or self._uncut(text)
        # Where attributes were dropped, the last message that is left may be an old one, and the same in every span.
        for numbered in self._where.numbered_prompts if not self._dropped else ():
            yield Prompt(numbered.messages(self._attributes, self._value))
        if self._where.has_events:
            yield Prompt(_EventMessages([one for one in self._events or () if one.name in MESSAGE_EVENTS], self))
        if plain:
            yield read_request(plain)

    def output(self, calls_tools: bool, final_tools: Container[str]) -> ModelOutput:
        """Some forms leave out the tool calls, and the words around different calls are often the same."""
        partial = ModelOutput()
        for messages in self.outputs():
            output = read_output(messages, final_tools)
            if output.requests or (output.reply is not None and not calls_tools):
                return output
            if output.tool or (output.ending == "blank" and not (calls_tools or partial.tool)):
                partial = output
        return partial

    def outputs(self) -> Iterator[list[ChatMessage]]:
        where, plain = self._where, None
        for key in where.responses:
            response = self._parsed(where.decode(self._attributes[key]))
            if type(response) is str:
                plain = response
            else:
                yield read_response(response)
        for numbered in where.numbered_outputs if not self._dropped else ():
            messages = numbered.messages(self._attributes, self._value)
            yield read_response([{"role": "assistant"} | message for message in messages])
        if where.has_events:
            yield read_response([self.event_body(one) for one in self._events or () if one.name == CHOICE_EVENT])
        if where.text or where.calls:
            text = self._value(where.text) if where.text else ""
            calls = self._parsed(where.decode(self._attributes[where.calls])) if where.calls else []
            if text is not None and calls is not None:
                yield read_response({"role": "assistant", "content": text, "tool_calls": calls})
        if plain:
            yield read_response(plain)

    def event_body(self, event: Event) -> dict[str, Any]:
        own = event.attributes
        fields: dict[str, Any] = {key: self._where.decode(own[key]) for key in own}
        body = parse(fields.get("gen_ai.event.content") or fields.get("message"))
        if type(body) is dict:
            return body
        content = fields.pop("message", fields.get("content"))
        if type(content) is str:
            parts = parts_or_text(content)
            fields["content"] = self._uncut(content) if parts is content else parts
        fields["tool_calls"] = parse(fields.get("tool_calls"))
        fields.setdefault("role", MESSAGE_EVENTS.get(event.name, "assistant"))
        return fields

    def _parsed(self, text: Value) -> Any:
        """JSON, or plain text. None if it is redacted or has been cut off."""
        if type(text) is not str or is_placeholder(text):
            return None
        if not _OPENS_JSON(text):
            return self._uncut(text)
        parsed = parse(text)
        return None if parsed is text else parsed

    def _value(self, key: str) -> Value:
        value = self._where.decode(self._attributes[key])
        return self._uncut(value) if type(value) is str else value

    def _uncut(self, text: str) -> str | None:
        cut = len(text) == self._cut_at or len(text) in _USUAL_LIMITS or text.startswith(_TOO_LARGE)
        return None if cut else text


class _EventMessages(Sequence[Any]):
    def __init__(self, events: list[Event], span: _Span) -> None:
        self._events, self._span = events, span

    def __len__(self) -> int:
        return len(self._events)

    def __getitem__(self, place: Any) -> Any:
        event = self._events[place]
        return {"role": MESSAGE_EVENTS[event.name]} | self._span.event_body(event)
