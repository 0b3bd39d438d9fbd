"""Messages that are spread over numbered attributes, such as `llm.input_messages.3.message.role`."""

from collections.abc import Callable
from typing import Any

from spanwatch.content.messages.parts import is_part
from spanwatch.content.values import Memo, Value, parse

# Levels that OpenInference adds to the names, and that mean nothing.
_FILLERS = frozenset(["message", "tool_call", "message_content"])
_MAX_LEVELS = 8

Pieces = list[tuple[str, tuple[str, ...]]]  # a message's attributes, and the place of each in the message


def assemble(value: Callable[[str], Value], pieces: Pieces) -> dict[str, Any]:
    """The message as JSON would give it."""
    message: dict[str, Any] = {}
    for key, path in pieces:
        node = message
        for level in path[:-1]:
            node = node.setdefault(level, {})
            if type(node) is not dict:
                break
        else:
            node[path[-1]] = value(key)
    for name in ("tool_calls", "contents"):
        if type(message.get(name)) is dict:
            message[name] = list(message[name].values())
    if "function_call_name" in message:
        arguments = message.get("function_call_arguments_json")
        message["function_call"] = {"name": message["function_call_name"], "arguments": arguments}
    if "content" in message:
        message["content"] = parts_or_text(message["content"])
    return message


def _find_messages(asked: tuple[str, str]) -> list[Pieces]:
    prefix, names = asked
    by_number: dict[int, Pieces] = {}
    for key in names.split("\0"):
        if key.startswith(prefix):
            number, *levels = key.removeprefix(prefix).split(".", _MAX_LEVELS)
            path = tuple(level.zfill(9) if level.isdigit() else level for level in levels if level not in _FILLERS)
            if path and number.isdecimal() and len(number) < 9:
                by_number.setdefault(int(number), []).append((key, path))
    return [sorted(by_number[number], key=lambda entry: entry[1]) for number in sorted(by_number)]


# By a prefix and a span's attribute names, which spans repeat.
numbered_messages = Memo(_find_messages)


def parts_or_text(content: Any) -> Any:
    """Content in an attribute is text, or a list of parts in JSON. A tool's result or a user's text may be JSON too."""
    parts = parse(content) if type(content) is str and content.startswith("[{") else None
    if type(parts) is list and all(type(part) is dict and is_part(part) for part in parts):
        return parts
    return content
