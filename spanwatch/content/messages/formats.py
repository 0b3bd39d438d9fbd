"""Reads one message, and finds the messages in a request or a response, in any of the formats that `parts` names."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import Decoder

from spanwatch.content.messages import smolagents
from spanwatch.content.messages.message import ChatMessage, Role
from spanwatch.content.messages.parts import Fields, add_calls, add_content, add_result, first, is_part, read_item
from spanwatch.content.values import to_json

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "model", "ai", "agent", "chatbot", "aimessagechunk", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "tool-response"), "tool"),
}
_IN_TEXT = {"tool-call": smolagents.read_calls, "tool-response": smolagents.read_results}
_CONTENTS = ("parts", "content", "contents")
_LISTS = ("messages", "input", "contents", "prompt")
_INSTRUCTIONS = ("system", "instructions", "system_instruction", "systemInstruction")
_OUTPUTS = ("choices", "output", "candidates", "generations", "messages")
_MAX_NESTING = 6


class Prompt(Struct):
    """`messages` are parsed JSON or msgspec.Raw, so that only those that are needed are parsed."""

    messages: Sequence[Any]
    instructions: Any = None  # where they stand apart from the messages
    whole: bool = True  # False if there are instructions that are unknown
    assemble: Callable[[Any], Fields] | None = None  # for messages that are in pieces, such as numbered attributes
    _read: dict[int, ChatMessage] = {}

    def message(self, place: int) -> ChatMessage:
        """Raises ValueError or RecursionError if there is something else in this place."""
        if place not in self._read:
            item = self.messages[place]
            message = read_message(self.assemble(item) if self.assemble else item)
            if message is None:
                raise ValueError("not a message")
            self._read[place] = message
        return self._read[place]


class _Request(Struct):
    messages: list[Raw] | str | None = None
    input: list[Raw] | str | None = None
    contents: list[Raw] | str | None = None
    prompt: Any = None
    model: Any = None
    system: Any = None
    instructions: Any = None
    system_instruction: Any = None
    systemInstruction: Any = None
    config: Raw = Raw(b"null")


_skim = Decoder(list[Raw] | _Request).decode
_decode = Decoder().decode


def skim_request(text: str | memoryview) -> Prompt | None:
    """As `read_request`, from JSON text, whose messages stay unparsed. Raises ValueError or RecursionError."""
    body: Any = _skim(text)
    if type(body) is list:
        return read_request(body)
    fields = {name: getattr(body, name) for name in (*_LISTS, *_INSTRUCTIONS, "model")}
    if body.contents:
        fields["config"] = _decode(body.config)
    elif type(body.messages) is list and len(body.messages) == 1 and memoryview(body.messages[0])[0] == ord("["):
        fields["messages"] = _skim(body.messages[0])  # LangChain writes a batch of one prompt
    return read_request(fields)


def read_request(request: Any) -> Prompt | None:
    """The prompt in a request's body, a list of messages, or plain text. None if there is none."""
    instructions = None
    if type(request) is dict:
        config = request.get("config")
        instructions = first(request, _INSTRUCTIONS) or (first(config, _INSTRUCTIONS) if type(config) is dict else None)
        body, request = request, [request] if "role" in request else first(request, _LISTS)
        if type(request) is str and not body.get("model"):
            return None  # some function's arguments, of which this text may be the only one that never changes
        if type(body.get("prompt")) is dict:  # a stored prompt, with its variables
            instructions = to_json([instructions, body["prompt"]])
    if type(request) is str:
        request = [{"role": "user", "content": request}]
    return Prompt(request, instructions) if type(request) is list and request else None


def read_message(item: Any, role: Role | None = None) -> ChatMessage | None:
    """None if this is no message. `role` stands in for one that the message does not give."""
    if type(item) is Raw:
        item = _decode(item)
    if type(item) is not dict:
        return None
    if "role" not in item:
        inner = item.get("kwargs") or item.get("data")  # LangChain's two ways to write a message
        if type(inner) is dict:
            item = inner
        elif "content" not in item or item.get("type") == "reasoning":
            if type(item.get("type")) is str:
                return read_item(item, role or "user")
            if "parts" not in item and "tool_calls" not in item:
                return None
    stated = item.get("role") or item.get("type")
    role = _ROLES.get(stated.lower(), role or "user") if type(stated) is str else role
    if role is None:
        return None

    message, content = ChatMessage(role), first(item, _CONTENTS)
    if type(stated) is str and stated in _IN_TEXT:
        add_content(message, content)
        text = message.shown[0] if message.shown else None
        return _IN_TEXT[stated](text) if type(text) is str else message
    if content is not None and (role != "tool" or type(content) is list):
        add_content(message, content)
    if role == "tool" and not message.results:  # it holds no parts that are results, and so it is one itself
        message = ChatMessage(role)
        add_result(message, item if "content" in item else item | {"content": content})
        return message
    if role == "assistant":
        if not message.calls:  # LangChain repeats Anthropic's parts as `tool_calls`
            add_calls(message, item.get("tool_calls") or item.get("toolCalls") or [item.get("function_call")])
        if content is None and not message.calls and (item.keys().isdisjoint(_CONTENTS) or item.get("audio")):
            message.shown.append(None)  # its words were not captured, which is not the same as blank
    elif content is None:
        message.shown.append(None)
    return message


def read_response(response: Any, depth: int = _MAX_NESTING) -> list[ChatMessage]:
    """The messages in a response's body, a list of messages or parts, or plain text."""
    if type(response) is list and depth:
        return [message for item in response for message in read_response(item, depth - 1)]
    if type(response) is str:
        response = {"content": response}
    if type(response) is not dict or not depth:
        return []
    if "role" not in response:
        for key in ("message", *_OUTPUTS, "content"):
            inner = response.get(key)
            if type(inner) is dict or (type(inner) is list and key in _OUTPUTS):
                return read_response(inner, depth - 1)
        if is_part(response):
            response = {"content": [response]}
        elif response and response.keys().isdisjoint(("content", "kwargs")):  # a structured answer
            response = {"content": to_json(response)}
    message = read_message(response, "assistant")
    return [message] if message and message.role == "assistant" else []
