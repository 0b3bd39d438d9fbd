"""Takes a tool's real arguments and result out of what each framework wraps around them.

Wrappers often hold ids that change on every call, and hide that a result is empty or failed.
"""

import re
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from spanwatch.content.values import is_placeholder, parse

_BARE_MESSAGE = re.compile(r"""(?!\s*(["\[{]|(true|false|null|[-+\d.eE]+)\s*$)).{1,1000}""", re.DOTALL).fullmatch
_ABOUT_A_BLOCK = {"type", "block_type", "id", "annotations"}
_SHORTENED_BY_GEMINI_CLI = re.compile(r"\.\.\.\[TRUNCATED: original length \d+\]$").search
_ADDED_BY_GEMINI_CLI = re.compile(r"^</?untrusted_context>$|^Process Group PGID: \d+$", re.MULTILINE)


class ToolCall(Struct, gc=False):
    """Text or parsed JSON. None is unknown: a JSON null is the text "null"."""

    arguments: Any = None
    result: Any = None
    failed: bool = False
    paused: bool = False
    redacted: bool = False

    def returned(self, value: Any) -> None:
        self.result = "null" if value is None else value


Unwrap = Callable[[ToolCall], None]


def unwrapped(tool: str, arguments: Any, result: Any, wrappers: Iterable[Unwrap]) -> ToolCall:
    """The same for a call on its own span and in a prompt. What is redacted becomes unknown."""
    call = ToolCall(arguments, result)
    for unwrap in wrappers:
        unwrap(call)
    if type(call.result) is str and tool in call.result[: len(tool) + 8]:
        _under_name(tool, call)
    if type(call.arguments) is str and is_placeholder(call.arguments):
        call.arguments, call.redacted = None, True
    if type(call.result) is str and is_placeholder(call.result):
        call.result, call.redacted = None, True
    return call


def _opened(value: Any, *first_keys: str) -> Any:
    """The parsed value if one of the keys stands near its start, which spares parsing all others."""
    if isinstance(value, str):
        head = value[:40]
        for key in first_keys:
            if key in head:
                return parse(value)
        return None
    return value


def langchain(call: ToolCall) -> None:
    """A ToolMessage or a Command, as OpenLLMetry and OpenInference write them."""
    match _opened(call.arguments, '"input_str"'):
        case {"input_str": text, **rest}:
            call.arguments = text if rest.get("inputs") is None else rest["inputs"]
    result = _opened(call.result, '"output"', '"type"', '"lc"', '"content"', '"graph"', '"update"')
    match result:
        case {"output": result, "kwargs": dict()}:
            call.returned(result)
    match result:
        case {"update": {"messages": [*_, result], **state}, "goto": _} if not state:
            pass
    match result:
        case (
            {"lc": 1, "kwargs": {"content": content} as message}
            | {"type": "tool", "data": {"content": content} as message}
            | ({"content": content, "tool_call_id": _} as message)
        ):
            call.returned(content)
            call.failed = message.get("status") == "error"
        case _ if isinstance(call.result, str) and call.result.startswith("content="):
            _message_repr(call)


def _message_repr(call: ToolCall) -> None:
    content, found, tail = call.result.removeprefix("content=").rpartition(" tool_call_id=")
    if found:
        call.result = (content.rpartition(" name=")[0] or content)[1:-1]
        call.failed = tail.endswith("status='error'")


def python_call(call: ToolCall) -> None:
    """A function's `args` and `kwargs`."""
    match _opened(call.arguments, '"args"', '"kwargs"'):
        case {"kwargs": dict(named), **rest} if rest in ({}, {"args": []}):
            call.arguments = named


def message_parts(call: ToolCall) -> None:
    """Messages of the GenAI conventions, with one part that holds the call or its response."""
    match _opened(call.arguments, '"parts"'):
        case [{"parts": [{"type": "tool_call", "arguments": arguments}]}]:
            call.arguments = arguments
    match _opened(call.result, '"parts"'):
        case [{"parts": [{"type": "tool_call_response", "response": response}]}]:
            call.returned(response)


def call_record(call: ToolCall) -> None:
    """A scheduler's whole record of a call, as in Gemini CLI and its forks. A long one is shortened on the span."""
    match _opened(call.arguments, '"callId"'):
        case {"args": arguments}:
            call.arguments = arguments
        case str():
            call.arguments = None
    match _opened(call.result, '{"status"'):
        case {"status": "cancelled", "request": _}:
            call.paused = True
        case {"status": status, "response": {"responseParts": [{"functionResponse": {"response": response}}, *_]}}:
            call.result, call.failed = response, status == "error"
        case str(text) if _SHORTENED_BY_GEMINI_CLI(text[-60:]):
            call.result, call.failed = None, text.startswith('{"status":"error"')


def gemini_cli(call: ToolCall) -> None:
    """A command's output comes with the id of its process, which is new every time."""
    match call.result:
        case {"output": str(text), **rest} if not rest:
            call.result = _ADDED_BY_GEMINI_CLI.sub("", text).strip()
        case {"error": str(text)}:
            call.result, call.failed = text, True


def llama_index(call: ToolCall) -> None:
    """A ToolOutput, which echoes the request, and has the result both as the model sees it and as it was returned."""
    match _opened(call.result, '"blocks"', '"content"'):
        case {"raw_input": _, "raw_output": returned, **output}:
            call.returned(output.get("blocks") or output.get("content") or returned)
            call.failed = output.get("is_error") is True
            content_blocks(call)


def _under_name(tool: str, call: ToolCall) -> None:
    """The result or the failure under the tool's own name, as a key or as a label."""
    match parse(call.result):
        case dict(fields) if fields.keys() == {f"{tool}_error"}:
            call.failed = bool(fields[f"{tool}_error"])
        case dict(fields) if len(fields) == 1:
            for key in fields.keys() & {tool, f"{tool}_result", f"{tool}_response"}:
                call.returned(fields[key])
        case str(text):
            call.result = text.removeprefix(f"{tool}: ").removeprefix(f"[{tool}] ")


def content_blocks(call: ToolCall) -> None:
    """A list of text or JSON blocks, as in the Bedrock, Anthropic and MCP APIs."""
    match _opened(call.result, '"text"', '"json"'):
        case [{"text": value, **rest} | {"json": value, **rest}] if rest.keys() <= _ABOUT_A_BLOCK:
            call.returned(value)


def google_adk(call: ToolCall) -> None:
    if call.arguments == call.result == "{}":  # how ADK writes that content is off
        call.arguments = call.result = None
        call.redacted = True
    match _opened(call.result, '"result"', '"error"'):
        case {"result": "<not specified>"}:
            call.result = None
        case {"result": value, **rest} if not rest:
            call.returned(value)
        case {"error": str(text)} if "requires confirmation" in text:
            call.paused = True


def agent_framework(call: ToolCall) -> None:
    """A result with no text is written as a list of Python objects, each with its address."""
    if isinstance(call.result, str) and re.match(r"\[<agent_framework\.[\w.]+ object at ", call.result):
        call.result = None if "," in call.result else ""


def spring_ai(call: ToolCall) -> None:
    """What a tool returns is written as JSON. What it throws is written as a bare message, with no error status."""
    if isinstance(call.result, str) and _BARE_MESSAGE(call.result):
        call.failed = True


def openai_agents(call: ToolCall) -> None:
    """The one text for every exception, where details are off, says nothing of what went wrong."""
    if call.result == "An error occurred while running the tool.":
        call.result, call.failed = None, True
