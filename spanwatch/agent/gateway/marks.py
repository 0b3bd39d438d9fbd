"""Marks tool calls' ids on their way to the client, and takes the marks off on their way back to the model.

A client must repeat a call's id beside its result. So a mark says which conversation a request continues, also where
the history is trimmed, and where two people's conversations are the same to the last byte. Its last character
counts the turns, because some models give every call the same id, and a new call must not look like a retry.
"""

import copy
import json
import re
import string
from functools import lru_cache
from operator import is_not
from typing import Any

# With its separator, a mark leaves OpenAI's ids within the 40 characters that OpenAI accepts. Its characters are those
# that Anthropic accepts. So a saved conversation still works where nothing takes the marks off.
CONVERSATION_LENGTH = 8
_LENGTH = CONVERSATION_LENGTH + 1
_SEPARATOR = "--"
_SUFFIX = re.compile(rf"{_SEPARATOR}[A-Za-z0-9_-]{{{CONVERSATION_LENGTH}}}[A-Za-z0-9]").fullmatch
_is_suffix = lru_cache(256)(_SUFFIX)
_SUFFIX_LENGTH = len(_SEPARATOR) + _LENGTH
_TURNS = string.digits + string.ascii_letters

_IDS = frozenset(["tool_call_id", "call_id", "tool_use_id", "id"])
_GEMINI_PARTS = ("functionCall", "functionResponse", "function_call", "function_response")
# The ways down to a tool call, in the responses and stream events of every API.
_WAYS = frozenset(
    (
        *("choices", "message", "delta", "tool_calls", "response", "output", "item", "content", "content_block"),
        *("candidates", "parts", "functionCall"),
    )
)
_has_call = re.compile(rb'"tool_use"|"functionCall"').search


def conversation(call_id: str) -> str:
    """The conversation that a call's mark names, or "" if it has none."""
    return split(call_id)[1][:CONVERSATION_LENGTH]


def next_mark(conversation: str, latest_call: str) -> str:
    """The mark for the calls of the next reply.

    >>> next_mark("Zm9vYmFy", ""), next_mark("Zm9vYmFy", "call_1--Zm9vYmFy0")
    ('Zm9vYmFy0', 'Zm9vYmFy1')
    """
    latest = split(latest_call)[1]
    turn = _TURNS.index(latest[-1]) + 1 if latest else 0
    return conversation + _TURNS[turn % len(_TURNS)]


def join(call_id: str, mark: str) -> str:
    return call_id + _SEPARATOR + mark


def split(call_id: str) -> tuple[str, str]:
    """The model's own id, and the mark or "".

    >>> split("call_1--Zm9vYmFyX"), split("call_1")
    (('call_1', 'Zm9vYmFyX'), ('call_1', ''))
    """
    if _SUFFIX(call_id[-_SUFFIX_LENGTH:]):
        return call_id[:-_SUFFIX_LENGTH], call_id[-_LENGTH:]
    return call_id, ""


def remove(messages: Any) -> None:
    """Gives the calls and results among a request's messages the model's own ids again."""
    items = list(messages) if type(messages) is list else []
    for item in items:  # a message's parts join the list
        if type(item) is not dict:
            continue
        for key, value in item.items():
            if key in _IDS:
                if type(value) is str and _is_suffix(value[-_SUFFIX_LENGTH:]) and (key != "id" or _is_call(item)):
                    item[key] = value[:-_SUFFIX_LENGTH]
            elif type(value) is list and key in ("tool_calls", "content", "parts") and "role" in item:
                items += value
            elif key in _GEMINI_PARTS and type(value) is dict and type(marked := value.get("id")) is str:
                del value["id"]
                if own_id := split(marked)[0]:  # Gemini may have given none
                    value["id"] = own_id


def _is_call(item: dict[str, Any]) -> bool:
    """Other things have an "id" too."""
    return "function" in item or item.get("type") in ("tool_use", "custom")


def add(node: Any, mark: str, way: str = "") -> Any:
    """A response or a stream's event, of dicts or Pydantic models, with its tool calls marked.

    What changes is copied, because the gateway's cache and its logs hold the original.
    """
    if isinstance(node, list):
        items = [add(item, mark, way) for item in node]
        return items if any(map(is_not, items, node)) else node
    fields = _fields(node)
    changes = {}
    for key in _WAYS.intersection(fields):
        child = fields[key]
        if child and type(child) is not str and (marked := add(child, mark, key)) is not child:
            changes[key] = marked
    id_key = "id" if way == "tool_calls" or fields.get("type") == "tool_use" else "call_id"
    if way == "functionCall":
        changes["id"] = join(str(fields.get("id") or ""), mark)
    elif (call_id := fields.get(id_key)) and type(call_id) is str:
        changes[id_key] = join(call_id, mark)
    if not changes:
        return node
    if isinstance(node, dict):
        return node | changes
    node = copy.copy(node)
    for key, value in changes.items():
        setattr(node, key, value)
    return node


def _fields(node: Any) -> dict[str, Any]:
    if isinstance(node, dict):
        return node
    declared: dict[str, Any] = getattr(node, "__dict__", {})
    extra = getattr(node, "__pydantic_extra__", None)
    return declared | extra if extra else declared


class EventStream:
    """Marks the calls in Anthropic's and Gemini's events, which come as bytes that may be cut anywhere."""

    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._unfinished: list[bytes] = []

    def feed(self, chunk: bytes) -> bytes:
        """Returns the lines that are complete."""
        lines, newline, rest = chunk.rpartition(b"\n")
        if not newline:
            self._unfinished.append(rest)
            return b""
        lines, self._unfinished = b"".join([*self._unfinished, lines, newline]), [rest]
        if not _has_call(lines):
            return lines
        return b"".join(map(self._marked, lines.splitlines(keepends=True)))

    def rest(self) -> bytes:
        return b"".join(self._unfinished)

    def _marked(self, line: bytes) -> bytes:
        if not (line.startswith(b"data:") and _has_call(line)):
            return line
        try:
            event = json.loads(line.removeprefix(b"data:"))
        except ValueError:
            return line
        marked = add(event, self._mark)
        return line if marked is event else b"data: " + json.dumps(marked).encode() + line[len(line.rstrip()) :]
