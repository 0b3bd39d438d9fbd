"""Reads what LiteLLM says of a model call into a Step."""

from typing import Any

from spanwatch.agent.gateway.guard import AdmittedRequest
from spanwatch.content.messages.formats import read_response
from spanwatch.content.values import count, finish, label
from spanwatch.protocol.step import Finish, Kind, Step
from spanwatch.spans.usage import check_limit

CHAT = "acompletion"
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")

Fields = dict[str, Any]


def model_call(call: AdmittedRequest, record: Fields) -> Step:
    provider = label(record.get("custom_llm_provider"))
    kind: Kind = "embedding" if record.get("call_type") == "aembedding" else "model"
    step = call.step(kind, label(record.get("model")).removeprefix(f"{provider}/"))
    step.provider, step.dialect = provider, "litellm"
    return step


def _add_usage(step: Step, record: Fields) -> None:
    """LiteLLM gives usage in one form, whichever API and provider the call used."""
    usage = record["metadata"].get("usage_object") or {}
    cache = usage.get("prompt_tokens_details") or {}
    if record["prompt_tokens"] or record["completion_tokens"]:  # it says 0 where it does not know
        step.input_tokens, step.output_tokens = count(record["prompt_tokens"]), count(record["completion_tokens"])
    step.cached_input_tokens = count(cache.get("cached_tokens")) or 0
    step.cache_write_tokens = count(usage.get("cache_creation_input_tokens") or cache.get("cache_write_tokens")) or 0
    # LiteLLM says 0 for a model that it has no price for. The server may have one.
    step.cost_usd = record["response_cost"] or None


def add_outcome(step: Step, record: Fields) -> None:
    if record["cache_hit"]:  # no model was called
        step.input_tokens = step.output_tokens = 0
    else:
        _add_usage(step, record)
    step.end = min(step.end, max(step.start, record["endTime"]))
    if record["stream"]:
        step.first_token_seconds = max(0.0, record["completionStartTime"] - step.start)
    if record["call_type"] == CHAT:  # in the other APIs, the client gets a different id
        step.call_id = label(record["id"])
    step.finish = _finish(record["response"])
    step.truncated = step.finish == "length"
    step.max_tokens = next(filter(None, (count(record["model_parameters"].get(name)) for name in _LIMITS)), None)
    check_limit(step)


def add_unlogged_outcome(step: Step, response: Fields) -> None:
    """From a response of chat completions or of Responses. The server prices it."""
    usage = response.get("usage") or {}
    cache = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    step.input_tokens = count(usage.get("prompt_tokens") or usage.get("input_tokens"))
    step.output_tokens = count(usage.get("completion_tokens") or usage.get("output_tokens"))
    step.cached_input_tokens = count(cache.get("cached_tokens")) or 0
    step.finish = _finish(response)


def _finish(response: Any) -> Finish:
    stated: Finish = "stop"
    match response:
        case (
            {"choices": [{"finish_reason": str(reason)}, *_]}
            | {"stop_reason": str(reason)}
            | {"incomplete_details": {"reason": str(reason)}}
        ):
            stated = finish(reason)
    # The Responses API, and some providers, do not say that they stopped for a tool.
    if stated == "stop" and any(message.calls for message in read_response(response)):
        return "tool_calls"
    return stated
