"""Pairs a turn's tool calls with their results, and reduces both as a tool's own span would be."""

from collections.abc import Callable, Iterator, Sequence

from spanwatch.spans.content import reduce_arguments, reduce_result
from spanwatch.spans.messages.message import Call, Result
from spanwatch.spans.own_phrases import NO_PHRASES, Phrases
from spanwatch.spans.step import Content, Exchange
from spanwatch.spans.values import MAX_LABEL, Memo, is_placeholder, plain_name
from spanwatch.spans.wrappers import ToolCall

# A model may write anything where a tool's name belongs, and only a name may be kept.
_names: Memo[str, str] = Memo(lambda name: plain_name(name) or "tool", 200_000)


def pair(calls: list[Call], results: list[Result]) -> Iterator[tuple[Call | None, Result]]:
    """Each result with its call, if there is one: by id, else by the tool's name, else in order."""
    if len(calls) == len(results) == 1 and (calls[0].id == results[0].id or not (calls[0].id and results[0].id)):
        yield calls[0], results[0]
        return
    waiting: dict[str, list[Call]] = {}
    by_id = all(call.id for call in calls) and all(result.id for result in results)
    by_name = all(result.tool for result in results)

    def key(one: Call | Result) -> str:
        if by_id:
            return one.id
        return one.tool if by_name else ""

    for call in reversed(calls):
        waiting.setdefault(key(call), []).append(call)
    for result in results:
        candidates = waiting.get(key(result))
        yield (candidates.pop() if candidates else None), result


class Exchanges:
    """`unwrap` takes off what a framework puts around a result, as for its tool spans."""

    def __init__(self, unwrap: Sequence[Callable[[ToolCall], None]] = (), phrases: Phrases = NO_PHRASES) -> None:
        self._unwrap, self._phrases = unwrap, phrases

    def reduce(self, call: Call, result: Result, turns_ago: int) -> Exchange:
        inner = ToolCall(call.arguments, result.value)
        for unwrap in self._unwrap:
            unwrap(inner)
        failed = (result.failed or inner.failed) and not inner.paused
        has_result = is_known(inner.result) and not inner.paused
        reduced = reduce_result(inner.result, failed, inner.arguments, self._phrases) if has_result else None
        failed = failed or (reduced is not None and reduced.failed)
        call_id = (call.id or result.id)[:MAX_LABEL]
        return Exchange(tool_name(call), call_id, arguments(inner.arguments), reduced, failed, turns_ago)


def tool_name(call: Call) -> str:
    return _names[call.tool]


def arguments(value: object) -> Content | None:
    return reduce_arguments(value) if is_known(value) else None


def is_known(value: object) -> bool:
    return value is not None and not (type(value) is str and is_placeholder(value))
