"""Pairs a turn's tool calls with their results, and reduces both as a tool's own span would be."""

import re
from collections.abc import Container, Sequence

from spanwatch.content.messages.message import RequestedCall, ToolResult
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.content.values import MAX_LABEL, Memo, is_placeholder, plain_name
from spanwatch.protocol.step import Content, Exchange, ExchangeKind
from spanwatch.spans.dialects.table import Dialect, unwrappers
from spanwatch.spans.handoffs import is_handoff
from spanwatch.spans.wrappers import ToolCall, under_name

# A model may write anything where a tool's name belongs, and only a name may be kept.
_names: Memo[str, str] = Memo(lambda name: plain_name(name) or "tool", 200_000)
# How frameworks answer a call that they cannot make, and for which they open no span.
_REJECTED = re.compile(
    r"AI_(?:InvalidToolInput|InvalidToolArguments|NoSuchTool)Error|Unknown tool(?: name)?:"
    r"|Error: \S{1,200} is not a valid tool|Multiple handoffs detected"
    r"""|Error: (?:Argument parsing failed|Requested function "[^"]{1,200}" not found)|Tool "[^"]{1,200}" not found"""
).match


def pair(calls: list[RequestedCall], results: list[ToolResult]) -> list[tuple[RequestedCall | None, ToolResult]]:
    """Each result with its call, if there is one: by id, else by the tool's name, else in order."""
    if len(calls) == len(results) == 1:
        return [(calls[0], results[0])]
    if len(results) == 1 and results[0].shared:
        return [*((call, ToolResult("", "", None)) for call in calls), (None, results[0])]
    # Some instrumentors give a call the id of its item in the response, which its result does not have.
    by_id = not {call.id for call in calls}.isdisjoint(result.id for result in results if result.id)
    by_name = all(result.tool for result in results)

    def key(one: RequestedCall | ToolResult) -> str:
        if by_id:
            return one.id
        return one.tool if by_name else ""

    waiting: dict[str, list[RequestedCall]] = {}
    for call in reversed(calls):
        waiting.setdefault(key(call), []).append(call)
    return [(found.pop() if (found := waiting.get(key(result))) else None, result) for result in results]


class Exchanges:
    """Reads results as the dialects of a span write them."""

    def __init__(self, dialects: Sequence[Dialect], final_tools: Container[str], phrases: Phrases) -> None:
        self._unwrap = unwrappers(dialects)
        self._omits_null = any(dialect.omits_null for dialect in dialects)
        self._traces_tools = any(dialect.traces_tools for dialect in dialects)
        self.final_tools, self.phrases = final_tools, phrases

    def reduce(self, call: RequestedCall, result: ToolResult, turns_ago: int) -> Exchange:
        inner = ToolCall(call.arguments, result.value)
        if self._omits_null and inner.result is None and inner.arguments is not None:
            inner.returned(None)
        for unwrap in self._unwrap:
            unwrap(inner)
        under_name(call.tool, inner)
        failed, reduced = (result.failed or inner.failed) and not inner.paused, None
        if is_known(inner.result) and not inner.paused:
            reduced = reduce_result(inner.result, failed, inner.arguments, self.phrases)
            failed = failed or reduced.failed
        tool, call_id = tool_name(call), (result.id or call.id)[:MAX_LABEL]
        kind, given = self._kind(tool, inner.result), arguments(inner.arguments)
        if failed and given and given.cut and self._traces_tools:
            kind = "rejected"  # had the tool run, it would have a span
        return Exchange(tool, call_id, given, reduced, failed, turns_ago, kind)

    def _kind(self, tool: str, result: object) -> ExchangeKind:
        if tool in self.final_tools:
            return "answer"
        if is_handoff(tool, result):
            return "handoff"
        return "rejected" if type(result) is str and _REJECTED(result) else "tool"


def tool_name(call: RequestedCall) -> str:
    return _names[call.tool]


def arguments(value: object) -> Content | None:
    return reduce_arguments(value) if is_known(value) else None


def is_known(value: object) -> bool:
    return value is not None and not (type(value) is str and is_placeholder(value))
