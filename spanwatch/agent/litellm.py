"""A plug-in for the LiteLLM proxy: `litellm_settings: callbacks: ["spanwatch.agent.litellm.guard"]`."""

import hashlib
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager
from typing import Any

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import ProxyException

from spanwatch.agent import environment
from spanwatch.agent.gateway import marks
from spanwatch.agent.gateway.guard import AdmittedRequest, GatewayLink, Guard
from spanwatch.agent.gateway.request import Caller
from spanwatch.agent.route import plan_route
from spanwatch.agent.signals import RunKilled
from spanwatch.spans.messages.formats import read_response
from spanwatch.spans.privacy import Redactor
from spanwatch.spans.step import Finish, Step
from spanwatch.spans.usage import check_limit
from spanwatch.spans.values import count, finish, label, plain_name

log = logging.getLogger("spanwatch")

DEFAULT_SERVICE = "litellm"
CHAT = "acompletion"
WATCHED = (CHAT, "completion", "aresponses", "anthropic_messages")
REFUSED = 400  # clients retry 408, 409 and 429, and take 401 and 403 for a bad key
_CALL = "spanwatch_call"  # our place among the details that LiteLLM keeps of a request
_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")

Fields = dict[str, Any]


class LiteLLMGuard(CustomLogger):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._service, self._dimensions = environment.service(DEFAULT_SERVICE), environment.dimensions()
        link = GatewayLink(plan_route(), Redactor(), self._service, record=environment.record_options())
        self.guard = Guard(link, environment.hints(), environment.phrases())
        self._has_failed = False

    async def async_pre_call_hook(self, user_api_key_dict: Any, cache: Any, data: Fields, call_type: str) -> Fields:
        try:
            if call_type in WATCHED:
                await self.guard.link.informed()
                with self._failing_open():
                    call = self.guard.admit(self._caller(user_api_key_dict, data), data)
                    data["litellm_logging_obj"].model_call_details[_CALL] = call
        except RunKilled as stop:
            headers = {"x-should-retry": "false", "x-spanwatch-trace-id": stop.trace_id}
            raise ProxyException(stop.message, "invalid_request_error", None, REFUSED, headers) from None
        marks.remove(data.get("messages") or data.get("input"))
        return data

    async def async_post_call_success_hook(self, data: Fields, user_api_key_dict: Any, response: Any) -> Any:
        if call := _call_of(data):
            with self._failing_open():
                return call.marked(response)
        return response

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: AsyncIterable[Any], request_data: Fields
    ) -> AsyncGenerator[Any, None]:
        call = _call_of(request_data)
        events = marks.EventStream(call.mark if call else "")
        async for chunk in response:
            if call:
                with self._failing_open():
                    chunk = events.feed(chunk) if type(chunk) is bytes else call.marked(chunk)
            if chunk != b"":
                yield chunk
        if rest := events.rest():
            yield rest

    async def async_log_success_event(self, kwargs: Fields, response_obj: Any, start_time: Any, end_time: Any) -> None:
        if call := kwargs.get(_CALL):
            with self._failing_open():
                record = kwargs["standard_logging_object"]
                step = _model_call(call, record)
                _add_outcome(step, record)
                self.guard.report(call, step, record["response"])

    async def async_log_failure_event(self, kwargs: Fields, response_obj: Any, start_time: Any, end_time: Any) -> None:
        if call := kwargs.get(_CALL):
            with self._failing_open():
                step = _model_call(call, kwargs.get("standard_logging_object") or kwargs)
                step.failed, step.error_type = True, plain_name(type(kwargs.get("exception")).__name__)
                self.guard.report(call, step)

    def _caller(self, key: Any, data: Fields) -> Caller:
        metadata = data.get("litellm_metadata") or data.get("metadata") or {}
        stated = (key.metadata, key.team_metadata, metadata.get("requester_metadata"))
        # With a custom way to sign in, this may be the key itself and not LiteLLM's hash of it.
        key_id = hashlib.sha256(str(key.api_key).encode(errors="replace")).hexdigest()
        team = key.team_alias or key.team_id
        found = {
            "key": key.key_alias or key_id[:12],
            "team": team,
            "tenant": next((given["tenant"] for given in stated if given and given.get("tenant")), team),
            "user": key.end_user_id,
            "session": None if metadata.get("litellm_session_id_generated") else _session(data, metadata),
        }
        dimensions = {name: label(value) for name, value in found.items() if value and isinstance(value, str | int)}
        identity = "\0".join([key_id, dimensions.get("tenant", ""), str(key.end_user_id)])
        headers = {name.lower(): value for name, value in data["proxy_server_request"]["headers"].items()}
        return Caller(label(key.key_alias) or self._service, self._dimensions | dimensions, identity, headers)

    @contextmanager
    def _failing_open(self) -> Iterator[None]:
        try:
            yield
        except RunKilled:
            raise
        except Exception:
            level, self._has_failed = logging.DEBUG if self._has_failed else logging.WARNING, True
            log.log(level, "spanwatch cannot follow a request, and lets it pass", exc_info=True)


def _session(data: Fields, metadata: Fields) -> object:
    stated = metadata.get("requester_metadata") or {}
    return data.get("litellm_session_id") or metadata.get("session_id") or stated.get("session_id")


def _call_of(data: Fields) -> AdmittedRequest | None:
    details: Fields = getattr(data.get("litellm_logging_obj"), "model_call_details", {})
    return details.get(_CALL)


def _model_call(call: AdmittedRequest, record: Fields) -> Step:
    provider = label(record.get("custom_llm_provider"))
    step = call.step("model", label(record.get("model")).removeprefix(f"{provider}/"))
    step.provider, step.dialect = provider, "litellm"
    return step


def _add_usage(step: Step, record: Fields) -> None:
    """LiteLLM gives usage in one form, whichever API and provider the call used."""
    usage = record["metadata"].get("usage_object") or {}
    cache = usage.get("prompt_tokens_details") or {}
    step.input_tokens, step.output_tokens = count(record["prompt_tokens"]), count(record["completion_tokens"])
    step.cached_input_tokens = count(cache.get("cached_tokens")) or 0
    step.cache_write_tokens = count(usage.get("cache_creation_input_tokens") or cache.get("cache_write_tokens")) or 0
    # LiteLLM says 0 for a model that it has no price for. The server may have one.
    step.cost_usd = record["response_cost"] or None


def _add_outcome(step: Step, record: Fields) -> None:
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


guard = LiteLLMGuard()
