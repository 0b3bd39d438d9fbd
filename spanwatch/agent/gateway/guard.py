"""Admits or refuses each request, and reports each call. Nothing here waits for the server."""

import os
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import json
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext

from spanwatch.agent.gateway import dialogue, marks
from spanwatch.agent.gateway.joining import Place, find_place, own_place
from spanwatch.agent.gateway.request import Caller, ModelRequest
from spanwatch.agent.transport.encoding import CallSpan
from spanwatch.agent.transport.link import Link
from spanwatch.agent.transport.signals import RunKilled
from spanwatch.content.messages.formats import Prompt, read_request
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.protocol.step import Dialogue, Exchange, Kind, Step
from spanwatch.protocol.stream import EVERY_RUN
from spanwatch.spans.messages import HISTORY
from spanwatch.spans.privacy import step_attributes

SCOPE = InstrumentationScope("spanwatch.gateway")
REMEMBERED_HINTS = 1000
# A gateway's workers cannot tell each other that a hint has been given. Each gives it once, and none after this long.
HINT_SECONDS = 120.0


class GatewayLink(Link):
    """Any agent's run may pass through any of a gateway's workers, so each hears every signal."""

    takes_any_run = True

    def held_already(self) -> tuple[str, ...]:
        return (EVERY_RUN,)

    def agents(self) -> list[str]:
        return []


class HeldPrompt:
    """A request's messages, kept until its response. It prints none of them, since a gateway may log what we keep."""

    __slots__ = ("_prompt",)

    def __init__(self, body: dict[str, Any]) -> None:
        self._prompt = read_request(body)
        if self._prompt:
            self._prompt.messages = list(self._prompt.messages)  # the gateway may change its own list

    def forms(self) -> Iterator[Prompt]:
        if self._prompt:
            yield self._prompt


class AdmittedRequest(NamedTuple):
    """An admitted request. It holds no content, unless recording is on or its answer is to be checked."""

    agent: str
    dimensions: dict[str, str]
    place: Place
    start: float
    mark: str = ""  # for the tool calls in its response
    prompt: Dialogue = Dialogue()
    uses_tools: bool = False
    asked: dict[str, Exchange] | None = (
        None  # the calls that have gone to the client, if the provider keeps the history
    )
    held: HeldPrompt | None = None
    evidence: HeldPrompt | None = None  # to check an answer against
    background_id: str = ""  # its response is fetched later, by a request that any worker may get

    def marked(self, response: Any) -> Any:
        """A response, or an event of a stream, as the client must get it."""
        marked = marks.add(response, self.mark) if self.mark else response
        if marked is not response and self.asked is not None:
            self.asked.update(dialogue.read_asked(marked))
        return marked

    def step(self, kind: Kind, name: str) -> Step:
        run = self.place.run
        ids = run.trace_id, os.urandom(8).hex(), self.place.span_id
        step = Step(*ids, self.agent, kind, name, self.start, time.time(), 0.0)
        step.run_id, step.dimensions = run.run_id, self.dimensions
        return step

    def ticket(self) -> str:
        """All that `Guard.redeem` needs."""
        return json.encode(_Ticket(self.agent, self.place, self.start, self.mark, self.background_id)).decode()

    def ending(self) -> Step:
        """The conversation's own span. No worker knows when that began, so it covers only the last request."""
        step = self.step("agent", "conversation")
        step.span_id, step.parent_id = self.place.span_id, self.place.run.parent_id
        return step


class _Ticket(NamedTuple):
    agent: str
    place: Place
    start: float
    mark: str
    background_id: str


class Guard:
    def __init__(self, link: Link, hints: bool, phrases: Phrases, fallback: str = "") -> None:
        self.link = link
        self._hints, self._phrases, self._fallback = hints or bool(fallback), phrases, fallback
        self._given: deque[str] = deque(maxlen=REMEMBERED_HINTS)

    def admit(self, caller: Caller, body: dict[str, Any]) -> AdmittedRequest:
        """Raises RunKilled if the request must not reach the model. May give `body` a hint and another model."""
        request = ModelRequest(body)
        place = find_place(caller, request, self.link.kills)
        call = AdmittedRequest(place.run.agent or caller.agent, caller.dimensions, place, time.time())
        self._obey_kill(call)
        if refusal := self.link.refusal(call.agent, call.dimensions, place.run.trace_id):
            if request.latest_call is None and not place.run.parent_id:
                call = call._replace(place=own_place(caller))  # its session must go on once the limit is raised
            root = call.ending()
            root.killed, root.refusal = True, (refusal.cause, refusal.reason)
            self._send(root)
            raise RunKilled(refusal.signal(root.trace_id, root.run_id))

        prompt = dialogue.read_prompt(body, HISTORY if place.adrift else 1, self._phrases)
        held = HeldPrompt(body) if self.link.record else None
        if self._hints and body:
            self._advise(request, place)
        return call._replace(
            mark=marks.next_mark(place.conversation, request.latest_call or ""),
            prompt=prompt,
            uses_tools=request.offers_tools or request.latest_call is not None,
            asked={} if dialogue.provider_keeps_history(body) else None,
            held=held,
            evidence=HeldPrompt(body) if dialogue.needs_evidence(body, prompt) else None,
        )

    def admit_round(self, first: AdmittedRequest, body: dict[str, Any]) -> AdmittedRequest:
        """A further model call that the gateway makes for one request, having run the tools itself."""
        self._obey_kill(call := first._replace(start=time.time(), held=None, evidence=None))
        if dialogue.continues(body):  # the server knows the calls by their marked ids
            body = body | {"input": marks.add(body["input"], first.mark)}
        return call._replace(prompt=dialogue.read_prompt(body, 1, self._phrases))

    def redeem(self, ticket: str) -> AdmittedRequest:
        """The request that began a response in the background. Its prompt has been reported. Raises ValueError."""
        agent, place, start, mark, background_id = json.decode(ticket, type=_Ticket)
        return AdmittedRequest(agent, {}, place, start, mark, uses_tools=True, asked={}, background_id=background_id)

    def _obey_kill(self, call: AdmittedRequest) -> None:
        if kill := self.link.kills.find(call.place.run.trace_id, call.place.run.run_id):
            self.link.acknowledge(kill)
            root = call.ending()
            root.killed = True
            self._send(root)
            raise RunKilled(kill)

    def _advise(self, request: ModelRequest, place: Place) -> None:
        ids = place.run.trace_id, place.run.run_id
        steer = self.link.steers.find(*ids, within=HINT_SECONDS)
        if steer and steer.hint and steer.id not in self._given and request.add_hint(steer.hint):
            self._given.append(steer.id)
            self.link.acknowledge(steer)
        # Another model could not read a history that the provider keeps.
        if self._fallback and self.link.steers.find(*ids) and not dialogue.continues(request.body):
            request.body["model"] = self._fallback

    def report(self, call: AdmittedRequest, step: Step, response: Any = None, pending: bool = False) -> None:
        """`step` is the model call's. A failed call has no dialogue, since its retry will show the same results."""
        if not step.failed:
            shown = next(call.evidence.forms(), None) if call.evidence else None
            step.dialogue = dialogue.add_reply(call.prompt, response, shown, self._phrases)
            if call.asked is not None:
                # The gateway's log may come before the client's copy, but it may also be redacted.
                logged = dialogue.read_asked(marks.add(response, call.mark))
                step.dialogue = dialogue.add_asked(step.dialogue, call.asked | logged)
        answered = not step.failed and step.finish != "tool_calls" and not pending
        self._send(step, call.held, response)
        # In a trace or a session, requests without tools may be the turns of an agent that writes its actions as text.
        if answered and (call.uses_tools or not call.place.shared):
            self._send(call.ending())

    def _send(self, step: Step, held: HeldPrompt | None = None, response: Any = None) -> None:
        trace_id = int(step.trace_id, 16)
        span = (CallSpan if held else ReadableSpan)(
            step.name,
            SpanContext(trace_id, int(step.span_id, 16), is_remote=False),
            SpanContext(trace_id, int(step.parent_id, 16), is_remote=False) if step.parent_id else None,
            Resource.get_empty(),
            step_attributes(step),
            start_time=int(step.start * 1e9),
            end_time=int(step.end * 1e9),
            instrumentation_scope=SCOPE,
        )
        if held and isinstance(span, CallSpan):
            span.prompts, span.response = held.forms(), response
        self.link.send(span, {})
