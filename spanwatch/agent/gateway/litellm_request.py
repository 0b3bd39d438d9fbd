"""Follows one request through LiteLLM, which does not always make one model call of it, or log each that it makes."""

import os
from collections import OrderedDict
from hashlib import blake2b
from typing import Any

from spanwatch.agent.gateway.guard import AdmittedRequest, Guard
from spanwatch.content.messages.formats import read_response
from spanwatch.content.values import count, finish, label, plain_name
from spanwatch.protocol.step import Finish, Kind, Step
from spanwatch.spans.usage import check_limit

Fields = dict[str, Any]

CHAT = "acompletion"
TICKET = "spanwatch"  # in the metadata of a response in the background, which the provider returns with it
MOST_METADATA, LONGEST_METADATA = 16, 512  # OpenAI's limits on its keys and on each value
REMEMBERED_TICKETS = 10_000
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_UNFINISHED = ("queued", "in_progress")

# By the response's id, for a provider that does not return metadata. Only the same worker can then follow the response.
_tickets: OrderedDict[str, str] = OrderedDict()


class Followed:
    def __init__(self, guard: Guard, call: AdmittedRequest | None, body: Fields) -> None:
        """Without a call, the request fetches a response. May add a ticket to `body`."""
        self.call = call
        self._guard = guard
        self._logged = False
        tools = body["tools"] if type(body.get("tools")) is list else ()
        self._runs_tools = any(type(tool) is dict and tool.get("type") == "mcp" for tool in tools)
        self._prompt = _extent(body)
        self._round: tuple[AdmittedRequest, Fields] | None = None  # a further call, with its model and provider
        if call and body.get("background") and not body.get("stream"):
            self.call = call._replace(background_id=os.urandom(16).hex())
            metadata, ticket = body.get("metadata") or {}, self.call.ticket()
            if len(metadata) < MOST_METADATA and len(ticket) <= LONGEST_METADATA:
                body["metadata"] = metadata | {TICKET: ticket}

    def calling(self, body: Fields, model: Fields) -> None:
        """LiteLLM is about to call a model. After it has run MCP tools itself, it will log nothing of that."""
        if self.call and self._runs_tools and _extent(body) != self._prompt:
            self._prompt = _extent(body)
            self.ended()
            self._round = self._guard.admit_round(self.call, body), model

    def answered(self, response: Any) -> None:
        """With a model's whole response, or with the chunk of its stream that has the usage."""
        if self._round:
            (call, model), self._round = self._round, None
            step, fields = _model_call(call, model), response.model_dump(warnings=False) if response else {}
            _add_usage(step, fields.get("usage") or {})  # the server prices it
            step.finish = _finish(fields)
            self._guard.report(call, step, fields if fields.get("object") != "chat.completion.chunk" else None)
        elif not self.call:
            ticket = (getattr(response, "metadata", None) or {}).get(TICKET) or _tickets.get(response.id)
            if ticket and response.status not in _UNFINISHED:
                self.call = self._guard.redeem(ticket)
        elif self.call.background_id:
            _tickets[response.id] = self.call.ticket()
            if len(_tickets) > REMEMBERED_TICKETS:
                _tickets.popitem(last=False)

    def ended(self, last_chunk: Any = None) -> None:
        """A further call's stream of chat completions has its usage only if the client asked. It counts either way."""
        if self._round:
            self.answered(last_chunk if getattr(last_chunk, "usage", None) else None)

    def succeeded(self, record: Fields) -> None:
        if not (call := self.call) or self._logged:
            return
        self._logged = True
        if not call.mark:  # its content is not to be read, and may be large, as an image is
            record = record | {"response": None}
        step, response = _model_call(call, record), record.get("response")
        pending = isinstance(response, dict) and response.get("status") in _UNFINISHED
        try:
            _add_outcome(step, record)
        finally:
            if call.background_id:
                # The server makes one call of the two spans, however often the response is fetched.
                step.call_id = call.background_id
                step.span_id = blake2b(f"{call.background_id}{pending}".encode(), digest_size=8).hexdigest()
            self._guard.report(call, step, None if pending else response, pending)

    def failed(self, record: Fields, error: object) -> None:
        if call := self._round[0] if self._round else self.call:
            self._round = None
            step = _model_call(call, record)
            step.failed, step.error_type = True, plain_name(type(error).__name__)
            self._guard.report(call, step)


def _extent(body: Fields) -> tuple[int, object]:
    """What changes from one round to the next, and not in a retry."""
    messages = body.get("messages") or body.get("input")
    return len(messages) if type(messages) is list else 1, body.get("previous_response_id")


def _model_call(call: AdmittedRequest, record: Fields) -> Step:
    provider = label(record.get("custom_llm_provider"))
    kind: Kind = "embedding" if record.get("call_type") == "aembedding" else "model"
    step = call.step(kind, label(record.get("model")).removeprefix(f"{provider}/"))
    step.provider, step.dialect = provider, "litellm"
    return step


def _add_usage(step: Step, usage: Fields) -> None:
    """In the form of chat completions or of Responses."""
    cache = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
    sent = count(usage.get("prompt_tokens") or usage.get("input_tokens"))
    received = count(usage.get("completion_tokens") or usage.get("output_tokens"))
    if sent or received:  # LiteLLM says 0 where it does not know
        step.input_tokens, step.output_tokens = sent or 0, received or 0
    step.cached_input_tokens = count(cache.get("cached_tokens")) or 0
    step.cache_write_tokens = count(usage.get("cache_creation_input_tokens") or cache.get("cache_write_tokens")) or 0


def _add_outcome(step: Step, record: Fields) -> None:
    if record["cache_hit"]:  # no model was called
        step.input_tokens = step.output_tokens = 0
    else:
        _add_usage(step, (record["metadata"].get("usage_object") or {}) | record)
        step.cost_usd = record["response_cost"] or None  # 0 is for a model with no price, and the server may have one
    step.end = min(step.end, max(step.start, record["endTime"]))
    if record["stream"]:
        step.first_token_seconds = max(0.0, record["completionStartTime"] - step.start)
    if record["call_type"] == CHAT:  # in the other APIs, the client gets a different id
        step.call_id = label(record["id"])
    step.finish = _finish(record["response"])
    step.truncated = step.finish == "length"
    step.max_tokens = next(filter(None, (count(record["model_parameters"].get(name)) for name in _LIMITS)), None)
    check_limit(step)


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
