"""Messages that are spread over numbered attributes, such as `llm.input_messages.3.message.role`."""

from collections.abc import Callable, Sequence
from typing import Any

from spanwatch.content.messages.parts import is_part
from spanwatch.content.values import Attributes, Memo, Value, parse

# Levels that OpenInference adds to the names, and that mean nothing.
_FILLERS = frozenset(["message", "tool_call", "message_content"])
_MAX_LEVELS = 8

Path = tuple[str, ...]
Layout = list[list[tuple[str, Path]]]  # for each message, its attributes and the place of each in the message


class Flattened(Sequence[Any]):
    """The messages as JSON would give them. Each is put together when it is asked for."""

    def __init__(self, layout: Layout, value: Callable[[str], Value]) -> None:
        self._layout, self._value = layout, value

    def __len__(self) -> int:
        return len(self._layout)

    def __getitem__(self, place: Any) -> Any:
        message: dict[str, Any] = {}
        for key, path in self._layout[place]:
            node = message
            for level in path[:-1]:
                node = node.setdefault(level, {})
                if type(node) is not dict:
                    break
            else:
                node[path[-1]] = self._value(key)
        for name in ("tool_calls", "contents"):
            if type(message.get(name)) is dict:
                message[name] = list(message[name].values())
        if "function_call_name" in message:
            arguments = message.get("function_call_arguments_json")
            message["function_call"] = {"name": message["function_call_name"], "arguments": arguments}
        if "content" in message:
            message["content"] = parts_or_text(message["content"])
        return message


class Numbered:
    """Finds the messages under one prefix. Spans repeat their attribute names, so each layout is worked out once."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._layouts: Memo[str, Layout] = Memo(self._layout, 1_000_000)

    def messages(self, attributes: Attributes, value: Callable[[str], Value]) -> Flattened:
        return Flattened(self._layouts["\0".join(attributes)], value)

    def _layout(self, names: str) -> Layout:
        by_number: dict[int, list[tuple[str, Path]]] = {}
        for key in names.split("\0"):
            if key.startswith(self._prefix):
                number, *levels = key.removeprefix(self._prefix).split(".", _MAX_LEVELS)
                path = tuple(level.zfill(9) if level.isdigit() else level for level in levels if level not in _FILLERS)
                if path and number.isdecimal() and len(number) < 9:
                    by_number.setdefault(int(number), []).append((key, path))
        return [sorted(by_number[number], key=lambda entry: entry[1]) for number in sorted(by_number)]


def parts_or_text(content: Any) -> Any:
    """Content in an attribute is text, or a list of parts in JSON. A tool's result or a user's text may be JSON too."""
    parts = parse(content) if type(content) is str and content.startswith("[{") else None
    if type(parts) is list and all(type(part) is dict and is_part(part) for part in parts):
        return parts
    return content
