"""Reads what a tool, a retrieval or a handoff was given and what came back. Empty, absent and redacted differ."""

import re
from collections.abc import Iterator
from itertools import count, takewhile

from msgspec.structs import replace

from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.content.values import is_placeholder, label
from spanwatch.protocol.step import Step
from spanwatch.spans.messages.exchanges import is_handoff, may_hand_over
from spanwatch.spans.span import Filler, Shape, Span
from spanwatch.spans.vocabulary import FIRST_DOCUMENT, OWN_ERRORS, OWN_RESULTS
from spanwatch.spans.wrappers import ToolCall, call_record, message_parts, unwrapped

_NO_ERROR = ("", "false", "none", "null", "{}", "[]")
_LANGGRAPH_COMMAND = re.compile(r"""\bgoto"?[:=] ?(?!\[\]|\(\)|null|None)["'\[{A-Z]""").search
_LANGGRAPH_AGENT = re.compile(r'"lc_agent_name": ?"([^"\\]+)"').search


def call_fillers(shape: Shape) -> Iterator[Filler]:
    """Also tells the shape of the attributes that are named for its tool."""
    plan, keys, step = shape.plan, shape.keys, shape.template
    # An exception event alone may have been handled.
    errors = [key for key in plan.keys["error_message"] if "/" not in key]
    keys["failure"] = errors[0] if errors else plan.named_for(step.name, OWN_ERRORS)
    keys["error_message"] = keys["error_message"] or keys["failure"]
    keys["result"] = keys["result"] or plan.named_for(step.name, OWN_RESULTS)
    if keys["arguments"].endswith("input.messages") or keys["result"].endswith("output.messages"):
        shape.exchanges.wrappers = [message_parts, call_record, *shape.exchanges.wrappers]
    yield _read_handoff if step.kind == "handoff" else _read_call
    if step.kind == "tool" and keys["result"] and may_hand_over(step.name):
        yield _recognise_handoff


def call_of(span: Span) -> ToolCall:
    """A retrieval's documents may have attributes of their own, and then stand for its result."""
    shape = span.shape
    call = unwrapped(shape.template.name, span.fact("arguments"), span.fact("result"), shape.exchanges.wrappers)
    if call.result is None and FIRST_DOCUMENT in shape.plan.present:
        keys = (FIRST_DOCUMENT.replace(".0.", f".{place}.") for place in count())
        texts = [span.value(key) for key in takewhile(span.attributes.__contains__, keys)]
        call.result = None if is_placeholder(str(texts[0])) else [{"document": text} for text in texts]
    return call


def _read_call(step: Step, span: Span) -> None:
    call, shape = call_of(span), span.shape
    step.redacted = call.redacted
    if call.arguments is not None:
        step.arguments = reduce_arguments(call.arguments)
    if call.paused or step.paused:
        step.paused, step.failed = True, False
        return
    failed, empty, has_documents = step.failed or call.failed, False, FIRST_DOCUMENT in shape.plan.present
    if call.result is not None:
        step.result = result = reduce_result(call.result, failed, call.arguments, shape.exchanges.phrases)
        failed, empty = failed or result.failed, result.empty
        if has_documents and not failed:
            step.result = replace(result, listing=True)
    if shape.keys["failure"] and str(span.fact("failure") or "").lower() not in _NO_ERROR:
        failed = True
    if shape.keys["result_count"] and span.count("result_count") == 0:
        empty = True
    step.failed, step.empty = failed, empty and not (failed or has_documents)


def _read_handoff(step: Step, span: Span) -> None:
    call = call_of(span)
    step.redacted = call.redacted
    if call.arguments is not None:
        step.arguments = reduce_arguments(call.arguments)
    # OpenInference puts the giver in the input, and the taker in the name and the output.
    names_both = step.dialect == "openinference" and type(call.arguments) is str and type(call.result) is str
    if names_both and step.name.endswith(call.result):
        step.actor = label(call.arguments)


def _recognise_handoff(step: Step, span: Span) -> None:
    if _LANGGRAPH_COMMAND(str(span.fact("result"))) or is_handoff(step.name, call_of(span).result):
        step.kind, step.call_id, step.result, step.empty = "handoff", "", None, False
        if giver := _LANGGRAPH_AGENT(span.text("metadata")):
            step.actor = label(giver[1])
