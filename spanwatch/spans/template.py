"""What a span's name and labels say. It is worked out once for all spans that share them."""

import re
from typing import cast, get_args

from spanwatch.content.values import count, finish, number, plain_name
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Allowance, Kind, Step
from spanwatch.spans.kinds import guess_kind, name_from
from spanwatch.spans.servers import server_of
from spanwatch.spans.usage import service_tier
from spanwatch.spans.vocabulary import Plan, Vocabulary

_NO_VALUE = {"", "unknown", "none", "null", "undefined", "n/a"}
_FAILED = {"error", "errored", "failed", "failure", "fail", "timeout", "timed_out", "exception", "false"}
_PAUSED = re.compile(r"cancel|interrupt|paused|aborted|(awaiting|pending|needs|requires).(approval|input)|deferred")
# Exceptions that frameworks and runtimes raise for control flow.
PAUSING_ERROR = re.compile(
    r"(?:[\w$]+\.)*(?:(?:Graph|Node|Keyboard)?Interrupt(?:Exception)?|GraphBubbleUp|ParentCommand|GeneratorExit"
    r"|Cancell?ed(?:Error)?|(?:Job)?CancellationException|(?:Operation|Task)CanceledException|AbortError"
    r"|ApprovalRequired|CallDeferred|UserInputRequired(?:Exception)?|RunKilled|RunCancelled|cancell?ed)(?:$|[:(])"
).match


def build(vocabulary: Vocabulary, plan: Plan, scope: str, name: str, labels: dict[str, str]) -> Step:
    """A Step with all that the labels give, and without ids, times, counts or content."""

    def first(fact: str) -> str:
        return next((labels[key] for key in plan.keys[fact] if labels[key].lower() not in _NO_VALUE), "")

    dialects = plan.dialects(scope)
    if labels.get(stamps.KIND) in get_args(Kind):
        kind = cast(Kind, labels[stamps.KIND])
    else:
        kind = vocabulary.stated_kind(name, labels) or guess_kind(name, plan)
        if not (first("finish") or first("error_type") or plan.keys["input_tokens"]):
            kind = "other" if any(name in dialect.maybe_calls for dialect in dialects) else kind
    step = Step("", "", "", labels.get(stamps.AGENT, ""), kind, "", 0.0, 0.0, 0.0, scope)
    step.killed = labels.get(stamps.KILLED, "false").lower() not in ("false", "0", "")
    step.allowance = _allowance(labels)
    if cause := labels.get(stamps.REFUSAL):
        step.refusal = cause, labels.get(stamps.REFUSAL_REASON, "")

    if kind != "other":
        step.dialect = next((dialect.name for dialect in dialects), "hand_written")
        step.actor = first("actor")
    if kind in ("model", "embedding"):
        step.name = first("model")
        step.max_tokens = count(first("max_tokens")) or None
    elif kind == "tool":
        step.name = first("tool") or name_from(name, kind)
        step.final = vocabulary.is_final(step.name)
    elif kind == "handoff":
        names_an_agent = name.startswith("handoff to ") and "openai_agents" in scope  # which may have many words
        step.name = name if names_an_agent else first("tool")
    elif kind in ("agent", "workflow"):
        step.name = first("actor" if kind == "agent" else "workflow")
    step.name = labels.get(stamps.NAME) or step.name or name_from(name, kind) or kind
    if kind in ("model", "embedding", "agent", "workflow", "step"):
        step.provider, step.service_tier = first("provider"), service_tier(first("service_tier"))
        step.model = "" if kind in ("model", "embedding") else first("model")
        step.server = server_of(first("server"), first("server_port"), step.model or step.name)
    if kind == "model":
        signs = [one.running_sums_unless for one in dialects if one.running_sums_unless]
        step.running_sum = any(map(plan.present.isdisjoint, signs))
        step.finish = next(filter(None, (finish(labels[key]) for key in plan.keys["finish"])), "")
        step.truncated = step.finish == "length"

    step.error_type = plain_name(first("error_type"))
    if stamps.VERSION in plan.present:
        step.dialect = labels.get(stamps.DIALECT, "")
        for flag in stamps.FLAG_NAMES:
            setattr(step, flag, flag in labels.get(stamps.FLAGS, "").split())
        return step

    status = first("status").lower()
    paused = any(PAUSING_ERROR(labels[key]) for key in plan.keys["error_type"]) or bool(_PAUSED.search(status))
    # An exception event alone may have been handled, so it fails a span only together with its status.
    errors = [key for key in plan.keys["error_type"] if "/" not in key and labels[key].lower() not in _NO_VALUE]
    step.paused = paused or step.killed
    step.failed = not step.paused and (status in _FAILED or bool(errors) or step.finish == "error")
    return step


def _allowance(labels: dict[str, str]) -> Allowance | None:
    usd, tokens, steps, seconds = (number(labels.get(key), high=1e15) for key in stamps.BUDGET.values())
    allowance = Allowance(usd, None if tokens is None else int(tokens), None if steps is None else int(steps), seconds)
    return None if allowance == Allowance() else allowance
