"""smolagents writes tool calls and their results into the text of messages, under roles of its own."""

import ast
import re
from typing import Any

from spanwatch.content.messages.message import ChatMessage, RequestedCall, ToolResult
from spanwatch.content.messages.parts import add_calls

_CALLS, _OBSERVATION = "Calling tools:\n", "Observation:"
_ERROR = re.compile(r"(?:Call id: .*\n)?Error:\n").match
_FAILED_CALL = re.compile(r"Error executing tool '([^']+)' with arguments (\{.*?\}): ").match
_MAX_LITERAL = 20_000  # Python's parser is slow, and needs much memory


def read_calls(text: str) -> ChatMessage:
    message = ChatMessage("assistant")
    add_calls(message, _literal(text.removeprefix(_CALLS)))
    return message


def read_results(text: str) -> ChatMessage:
    """A call that raised has no message of its own, and is told of only in its error."""
    error = _ERROR(text)
    if not error:
        return ChatMessage("tool", results=[ToolResult("", "", text.removeprefix(_OBSERVATION), shared=True)])
    text = text[error.end() :]
    failed = _FAILED_CALL(text)
    calls = [RequestedCall("", failed[1], _literal(failed[2]))] if failed else []
    return ChatMessage("tool", calls=calls, results=[ToolResult("", "", text, failed=True, shared=True)])


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text) if len(text) < _MAX_LITERAL else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
