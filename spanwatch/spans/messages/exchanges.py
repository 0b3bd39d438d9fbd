"""Pairs a turn's tool calls with their results, and reduces both as a tool's own span would be."""

import re
from collections.abc import Callable, Sequence

from msgspec import Struct

from spanwatch.content.messages.message import RequestedCall, ToolResult
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.content.values import MAX_LABEL, Memo, is_placeholder, plain_name
from spanwatch.protocol.step import Exchange, ExchangeKind
from spanwatch.spans.dialects.table import Dialect
from spanwatch.spans.wrappers import Unwrap, unwrapped

# A model may write anything where a tool's name belongs, and only a name may be kept.
_names: Memo[str, str] = Memo(lambda name: plain_name(name) or "tool", 200_000)
# How frameworks answer a call that they cannot make, and for which they open no span.
_REJECTED = re.compile(
    r"AI_(?:InvalidToolInput|InvalidToolArguments|NoSuchTool)Error|Unknown tool(?: name)?:"
    r"|Error: \S{1,200} is not a valid tool|Multiple handoffs detected"
    r"""|Error: (?:Argument parsing failed|Requested function "[^"]{1,200}" not found)|Tool "[^"]{1,200}" not found"""
).match
_HANDOFF_TOOLS = ("transfer_to_agent", "handoff_to_agent")  # Google ADK and Strands
may_hand_over = re.compile(r"(?:transfer|handoff)_(?:back_)?to_").match
_LANGGRAPH_RESULT = re.compile(r"Successfully transferred (?:back )?to ([\w -]+)").fullmatch
_OPENAI_RESULT = re.compile(r"""\{["']assistant["']: ?["'][^"']{1,100}["']\}""").fullmatch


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
    pairs: list[tuple[RequestedCall | None, ToolResult]] = []
    answered = set()
    for result in results:
        if found := waiting.get(key(result)):
            pairs.append((found.pop(), result))
        elif not result.id or result.id not in answered:  # an instrumentor may tell a result twice, as Bedrock's does
            pairs.append((None, result))
        answered.add(result.id)
    return pairs


class Exchanges(Struct):
    """Reads results as the dialects of a span write them."""

    is_final: Callable[[str], bool]  # of a tool that only hands over the answer
    phrases: Phrases
    dialects: Sequence[Dialect] = ()
    wrappers: Sequence[Unwrap] = ()

    def reduce(self, call: RequestedCall, result: ToolResult, turns_ago: int) -> Exchange:
        value = result.value
        if value is None and call.arguments is not None and any(dialect.omits_null for dialect in self.dialects):
            value = "null"
        inner = unwrapped(call.tool, call.arguments, value, self.wrappers)
        failed, reduced = (result.failed or inner.failed) and not inner.paused, None
        if inner.result is not None and not inner.paused:
            reduced = reduce_result(inner.result, failed, inner.arguments, self.phrases)
            failed = failed or reduced.failed
        tool, given = tool_name(call), None if inner.arguments is None else reduce_arguments(inner.arguments)
        kind: ExchangeKind = "tool"
        if failed and given and given.cut and any(dialect.traces_tools for dialect in self.dialects):
            kind = "rejected"  # had the tool run, it would have a span
        elif self.is_final(tool):
            kind = "answer"
        elif is_handoff(tool, inner.result):
            kind = "handoff"
        elif type(inner.result) is str and _REJECTED(inner.result):
            kind = "rejected"
        return Exchange(tool, (result.id or call.id)[:MAX_LABEL], given, reduced, failed, turns_ago, kind)


def is_handoff(tool: str, result: object) -> bool:
    """Whether a call's name and result are those that a framework gives a handoff.

    The name is not enough: `transfer_to_savings` may move money.
    """
    if tool in _HANDOFF_TOOLS:
        return True
    if type(result) is not str:
        return False
    if may_hand_over(tool) and (said := _LANGGRAPH_RESULT(result)):
        return tool.lower().endswith(said[1].lower().replace(" ", "_"))
    return _OPENAI_RESULT(result) is not None


def tool_name(call: RequestedCall) -> str:
    return _names[call.tool]


def is_known(value: object) -> bool:
    return value is not None and not (type(value) is str and is_placeholder(value))
