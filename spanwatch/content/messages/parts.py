"""Reads the parts of a message: text, tool calls, tool results, pictures and files.

The formats do not contradict each other and real spans mix them, so one reader takes them all: the GenAI conventions,
OpenAI's chat and Responses APIs, Anthropic, Bedrock, Gemini, LangChain and the Vercel AI SDK.
"""

from collections.abc import Callable, Iterator
from typing import Any

from spanwatch.content.messages.message import ChatMessage, RequestedCall, Role, ToolResult
from spanwatch.content.values import is_placeholder

Fields = dict[str, Any]

_REASONING = frozenset(
    ["reasoning", "thinking", "redacted_thinking", "redacted-reasoning", "reasoningContent", "cachePoint"]
)
_TEXT = frozenset(["text", "input_text", "output_text", "refusal"])
_MEDIA = frozenset(
    ["image", "image_url", "input_image", "input_audio", "input_file", "file", "document", "blob", "uri"]
)
_MODELS_ITEM_ENDINGS = ("_call", "_request", "_tools", "_reference", "compaction")  # of the Responses API's types
_ITEM_ENDINGS = (*_MODELS_ITEM_ENDINGS, "_call_output", "_response")
_CALL_IDS = ("call_id", "tool_call_id", "tool_use_id", "toolUseId", "toolCallId", "id")
_NAMES = ("name", "toolName", "tool_name")
_ARGUMENTS = ("arguments", "input", "args", "action", "actions", "operation")
_RESULTS = ("response", "result", "output", "content")
# What a picture, a file or another such part says about itself. With nothing else in it, its content was left out.
_DESCRIPTIONS = frozenset(
    (
        *("type", "id", "call_id", "tool_use_id", "status", "cache_control", "providerOptions"),
        *("signature", "thought_signature", "thoughtSignature"),
        *("modality", "mime_type", "mimeType", "media_type", "mediaType", "format", "detail"),
    )
)
_MAX_DEPTH = 8


def is_part(fields: Fields) -> bool:
    """Whether an object is a part of a message, and not some data that a model reads or writes."""
    kind = fields.get("type")
    if type(kind) is not str:
        return len(fields) == 1 and not fields.keys().isdisjoint((*_KEYED, *_REASONING, *_MEDIA, "text"))
    if kind == "function":
        return "function" in fields
    return kind in _TEXT or kind in _TYPED or kind in _REASONING or kind in _MEDIA or kind.endswith(_ITEM_ENDINGS)


def read_item(item: Fields, role: Role) -> ChatMessage | None:
    """An item of the Responses API, which is a part that stands alone."""
    by_model = item["type"] in _REASONING or item["type"].endswith(_MODELS_ITEM_ENDINGS)
    message = ChatMessage("assistant" if by_model else role)
    _add_part(message, item)
    return message if is_part(item) else None


def add_content(message: ChatMessage, content: Any) -> None:
    """Adds text, one part, or a list of parts."""
    for part in content if type(content) is list else (content,):
        if type(part) is dict:
            _add_part(message, part)
        else:
            _show_text(message, part)


def _add_part(message: ChatMessage, part: Fields) -> None:
    kind = part.get("type")
    if type(kind) is not str:
        _add_untyped(message, part)
    elif kind in _TEXT:
        _show_text(message, first(part, ("text", "content", "refusal")))
    elif add := _TYPED.get(kind):
        add(message, part)
    elif kind.endswith("_call_output"):
        add_result(message, part)
    elif kind.endswith("_call") and "call_id" in part:  # without one, the provider has run the tool itself
        _add_call(message, {"name": kind.removesuffix("_call")} | part)
    elif kind not in _REASONING:
        message.shown.append(_payload(part))


def _add_untyped(message: ChatMessage, part: Fields) -> None:
    """Bedrock and Gemini name a part by its key. Python's dumps of Gemini parts have all other keys too, as nulls."""
    if part.get("thought"):
        return
    for key, value in part.items():
        if value is None:
            continue
        if key == "text":
            _show_text(message, value)
            return
        if key in _KEYED and type(value) is dict:
            _KEYED[key](message, value)
            return
        if key in _REASONING:
            return
    message.shown.append(_payload(part))


def add_calls(message: ChatMessage, calls: Any) -> None:
    for call in calls if type(calls) is list else ():
        if type(call) is dict:
            _add_call(message, call)


def _add_call(message: ChatMessage, call: Fields) -> None:
    inner = call.get("function") or call.get("custom")
    named = inner if type(inner) is dict else call
    message.calls.append(RequestedCall(_text(call, _CALL_IDS), _text(named, _NAMES), first(named, _ARGUMENTS)))


def add_result(message: ChatMessage, part: Fields) -> None:
    value = first(part, _RESULTS)
    if value is None and ("response" in part or "result" in part):
        value = "null"
    failed = part.get("is_error") is True or part.get("isError") is True or part.get("status") in ("error", "failed")
    if type(value) is list:
        value = _from_blocks(value, bedrock="toolUseId" in part)
    elif type(value) is dict and "type" in value:
        match value:
            case {"type": "text" | "json" | "error-text" | "error-json" | "content" as kind, "value": inner}:  # Vercel
                failed = failed or kind.startswith("error")
                value = _from_blocks(inner) if kind == "content" and type(inner) is list else inner
                value = "null" if inner is None else value
            case {"type": "execution-denied"}:
                failed = True
    message.results.append(ToolResult(_text(part, _CALL_IDS), _text(part, _NAMES), value, failed))


def _add_gemini_result(message: ChatMessage, part: Fields) -> None:
    """Gemini takes only objects, so any other result is put under a key."""
    match part.get("response"):
        case {"result": value, **rest} if not rest:
            part = part | {"response": value}
    add_result(message, part)


def _from_blocks(blocks: list[Any], bedrock: bool = False) -> Any:
    """A result that is a list of content blocks, as the tool's own span would give it. Any other list stays."""
    match blocks:
        case [{"text": value} | {"json": value}] if bedrock:
            return "null" if value is None else value
        case [{"type": "text" | "input_text" | "output_text", "text": value} | {"type": "text", "content": value}]:
            return value
    for block in blocks:
        if type(block) is dict and "image" in str(block.get("type")) and _payload(block) is None:
            return None  # two screenshots that were both left out are not the same result
    return blocks


def _show_text(message: ChatMessage, text: Any) -> None:
    if type(text) is not str or is_placeholder(text):
        message.shown.append(None)
    elif text := text.strip():
        message.shown.append(text)


def _payload(part: Fields) -> bytes | None:
    """The bytes or the address of a picture, a file or any other part. None if the instrumentor has left them out."""
    leaves = list(_leaves(part, _MAX_DEPTH))
    if not leaves or any(is_placeholder(leaf) for leaf in leaves):
        return None
    return "\0".join(leaves).encode(errors="replace")


def _leaves(value: Any, depth: int) -> Iterator[str]:
    if type(value) is dict and depth:
        for key in sorted(value.keys() - _DESCRIPTIONS, key=str):
            yield from _leaves(value[key], depth - 1)
    elif type(value) is list and depth:
        for item in value:
            yield from _leaves(item, depth - 1)
    elif value is not None and value != "":
        yield str(value)


def first(fields: Fields, keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields and fields[key] is not None:
            return fields[key]
    return None


def _text(fields: Fields, keys: tuple[str, ...]) -> str:
    for key in keys:
        if key in fields and type(fields[key]) is str:
            return str(fields[key])
    return ""


_Add = Callable[[ChatMessage, Fields], None]
_TYPED: dict[str, _Add] = {
    **dict.fromkeys(("tool_call", "tool-call", "tool_use", "function_call", "function"), _add_call),
    **dict.fromkeys(("tool_call_response", "tool-result", "tool_result", "function_result"), add_result),
}
_KEYED: dict[str, _Add] = {
    **dict.fromkeys(("toolUse", "function_call", "functionCall"), _add_call),
    **dict.fromkeys(("function_response", "functionResponse"), _add_gemini_result),
    "toolResult": add_result,
}
