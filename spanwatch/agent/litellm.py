"""A plug-in for the LiteLLM proxy: `litellm_settings: callbacks: ["spanwatch.agent.litellm.guard"]`."""

import hashlib
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy._types import ProxyException

from spanwatch.agent import environment
from spanwatch.agent.gateway import marks
from spanwatch.agent.gateway.guard import GatewayLink, Guard
from spanwatch.agent.gateway.litellm_request import CHAT, Fields, Followed
from spanwatch.agent.gateway.request import Caller
from spanwatch.agent.route import plan_route
from spanwatch.agent.transport.signals import RunKilled
from spanwatch.content.values import label
from spanwatch.spans.privacy import Redactor

log = logging.getLogger("spanwatch")

DEFAULT_SERVICE = "litellm"
GEMINI = ("agenerate_content", "agenerate_content_stream")
READ = (CHAT, "completion", "aresponses", "anthropic_messages", "atext_completion", "text_completion", *GEMINI)
# These are refused and counted too, but their content is neither read nor changed.
UNREAD = (
    *("acompact_responses", "acreate_interaction", "aembedding", "rerank", "arerank", "aocr", "aspeech"),
    *("transcription", "image_generation", "aimage_generation", "aimage_edit", "avideo_generation"),
)
PASSED_THROUGH = ("pass_through_endpoint", "allm_passthrough_route")  # not all of them go to a model
FETCH = "aget_responses"
REFUSED = 400  # clients retry 408, 409 and 429, and take 401 and 403 for a bad key
_FOLLOWED = "spanwatch_call"  # our place among the details that LiteLLM keeps of a request

# For the hooks that are not given those details: a translated call's, and a stream's.
_current: ContextVar[tuple[Followed, str] | None] = ContextVar("spanwatch_request", default=None)


class LiteLLMGuard(CustomLogger):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._service, self._dimensions = environment.service(DEFAULT_SERVICE), environment.dimensions()
        link = GatewayLink(plan_route(), Redactor(), self._service, record=environment.record_options())
        fallback = os.environ.get("SPANWATCH_FALLBACK_MODEL", "").strip()
        self.guard = Guard(link, environment.switch("SPANWATCH_HINTS"), environment.phrases(), fallback)
        self._has_failed = False

    async def async_pre_call_hook(self, user_api_key_dict: Any, cache: Any, data: Fields, call_type: str) -> Fields:
        to_a_model = call_type in PASSED_THROUGH and not data.keys().isdisjoint(("model", "contents"))
        if call_type in READ or call_type in UNREAD or to_a_model:
            await self.guard.link.informed().wait()
            with self._failing_open():
                _details(data)[_FOLLOWED] = self._admit(self._caller(user_api_key_dict, data), data, call_type in READ)
        elif call_type == FETCH:
            _details(data)[_FOLLOWED] = Followed(self.guard, None, data)
        marks.remove(data.get("messages") or data.get("input") or data.get("contents"))
        return data

    def _admit(self, caller: Caller, data: Fields, readable: bool) -> Followed:
        if readable:
            with self._failing_open():
                return Followed(self.guard, self.guard.admit(caller, data), data)
        return Followed(self.guard, self.guard.admit(caller, {})._replace(mark=""), {})

    async def async_pre_call_deployment_hook(self, kwargs: Fields, call_type: Any) -> None:
        with self._failing_open():
            details, current = _details(kwargs), _current.get()
            if followed := details.get(_FOLLOWED):
                _current.set((followed, getattr(call_type, "value", "")))
                followed.calling(kwargs, {name: kwargs.get(name) for name in ("model", "custom_llm_provider")})
            elif current and current[1] in GEMINI:  # it is being translated, and is logged only as this call
                details[_FOLLOWED] = current[0]

    async def async_post_call_success_deployment_hook(
        self, request_data: Fields, response: Any, call_type: Any
    ) -> None:
        if (followed := _details(request_data).get(_FOLLOWED)) and hasattr(response, "usage"):
            with self._failing_open():
                followed.answered(response)

    async def async_post_call_streaming_deployment_hook(
        self, request_data: Fields, response_chunk: Any, call_type: Any
    ) -> None:
        response = getattr(response_chunk, "response", None)  # some events of the Responses API hold one
        if getattr(response, "usage", None) and (current := _current.get()):
            with self._failing_open():
                current[0].answered(response)

    async def async_post_call_success_hook(self, data: Fields, user_api_key_dict: Any, response: Any) -> Any:
        if (followed := _details(data).get(_FOLLOWED)) and followed.call:
            with self._failing_open():
                return followed.call.marked(response)
        return response

    async def async_post_call_streaming_iterator_hook(
        self, user_api_key_dict: Any, response: AsyncIterable[Any], request_data: Fields
    ) -> AsyncGenerator[Any, None]:
        followed = _details(request_data).get(_FOLLOWED)
        call = followed.call if followed and followed.call and followed.call.mark else None
        events = marks.EventStream(call.mark if call else "")
        chunk = None
        async for chunk in response:
            if call:
                with self._failing_open():
                    chunk = events.feed(chunk) if type(chunk) is bytes else call.marked(chunk)
            if chunk != b"":
                yield chunk
        if followed:
            with self._failing_open():
                followed.ended(chunk)
        if rest := events.rest():
            yield rest

    async def async_log_success_event(self, kwargs: Fields, response_obj: Any, start_time: Any, end_time: Any) -> None:
        if followed := kwargs.get(_FOLLOWED):
            with self._failing_open():
                followed.succeeded(kwargs.get("standard_logging_object") or kwargs)

    async def async_log_failure_event(self, kwargs: Fields, response_obj: Any, start_time: Any, end_time: Any) -> None:
        if followed := kwargs.get(_FOLLOWED):
            with self._failing_open():
                followed.failed(kwargs.get("standard_logging_object") or kwargs, kwargs.get("exception"))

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
        sent = (data.get("proxy_server_request") or {}).get("headers") or {}
        headers = {name.lower(): value for name, value in sent.items()}
        return Caller(label(key.key_alias) or self._service, self._dimensions | dimensions, identity, headers)

    @contextmanager
    def _failing_open(self) -> Iterator[None]:
        """Only a refusal gets out."""
        try:
            yield
        except RunKilled as stop:
            headers = {"x-should-retry": "false", "x-spanwatch-trace-id": stop.trace_id}
            raise ProxyException(stop.message, "invalid_request_error", None, REFUSED, headers) from None
        except ProxyException:
            raise
        except Exception:
            level, self._has_failed = logging.DEBUG if self._has_failed else logging.WARNING, True
            log.log(level, "spanwatch cannot follow a request, and lets it pass", exc_info=True)


def _session(data: Fields, metadata: Fields) -> object:
    stated = metadata.get("requester_metadata") or {}
    return data.get("litellm_session_id") or metadata.get("session_id") or stated.get("session_id")


def _details(data: Fields) -> Fields:
    details: Fields = getattr(data.get("litellm_logging_obj"), "model_call_details", {})
    return details


guard = LiteLLMGuard()
