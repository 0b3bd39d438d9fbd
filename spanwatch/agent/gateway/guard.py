"""Admits or refuses each request, and reports each call. Nothing here waits for the server.

A request is reduced when it comes and its response when that comes, so content is seldom held in between.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec import json
from msgspec.structs import replace

from spanwatch.agent.gateway import marks
from spanwatch.agent.gateway.joining import Place, find_place, own_place
from spanwatch.agent.gateway.request import Caller, ModelRequest
from spanwatch.agent.transport.link import Link
from spanwatch.agent.transport.signals import RunKilled
from spanwatch.content.messages.formats import Prompt, read_request, read_response
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.protocol.otlp import OtlpSpan
from spanwatch.protocol.step import Dialogue, Exchange, Kind, Step
from spanwatch.spans.messages.answer import falls_short
from spanwatch.spans.messages.dialogue import HISTORY, MAX_CALLS, read_dialogue, read_output
from spanwatch.spans.privacy import step_attributes

SCOPE = "spanwatch.gateway"
REMEMBERED_HINTS = 1000
# A gateway's workers cannot tell each other that a hint has been given. Each gives it once, and none after this long.
HINT_SECONDS = 120.0


class GatewayLink(Link):
    """Any agent's run may pass through any of a gateway's workers, so each hears every signal."""

    takes_any_run = True


class AdmittedRequest(NamedTuple):
    """An admitted request. It holds no content, unless recording is on or its answer is to be checked."""

    agent: str
    dimensions: dict[str, str]
    place: Place
    start: float
    mark: str = ""  # for the tool calls in its response
    prompt: Dialogue = Dialogue()
    uses_tools: bool = False
    asked: dict[str, Exchange] | None = None  # the calls that went to the client, if the provider keeps the history
    held: Callable[[], Prompt | None] = lambda: None  # a function prints nothing, and a gateway may log what we keep
    checks_answer: bool = False  # against what is held
    background_id: str = ""  # its response is fetched later, by a request that any worker may get

    def marked(self, response: Any) -> Any:
        """A response, or an event of a stream, as the client must get it."""
        marked = marks.add(response, self.mark) if self.mark else response
        if marked is not response and self.asked is not None:
            self.asked.update(_read_asked(marked))
        return marked

    def step(self, kind: Kind, name: str) -> Step:
        run = self.place.run
        ids = run.trace_id, os.urandom(8).hex(), self.place.span_id
        step = Step(*ids, self.agent, kind, name, self.start, time.time(), 0.0, SCOPE)
        step.run_id, step.dimensions = run.run_id, self.dimensions
        return step

    def ticket(self) -> str:
        """All that `Guard.redeem` needs."""
        return json.encode((self.agent, self.place, self.start, self.mark, self.background_id)).decode()

    def ending(self) -> Step:
        """The conversation's own span. No worker knows when that began, so it covers only the last request."""
        step = self.step("agent", "conversation")
        step.span_id, step.parent_id = self.place.span_id, self.place.run.parent_id
        return step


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

        prompt = read_dialogue(body, turns=HISTORY if place.adrift else 1, phrases=self._phrases) or Dialogue()
        # An answer would follow a result that fell short, and the request has all that the model sees.
        checks_answer = any(map(falls_short, prompt.exchanges)) and not request.continues
        if held := read_request(body) if checks_answer or self.link.recorder else None:
            held.messages = list(held.messages)  # the gateway may change its own list
        if self._hints and body:
            self._advise(request, place)
        return call._replace(
            mark=marks.next_mark(place.conversation, request.latest_call or ""),
            prompt=prompt,
            uses_tools=request.offers_tools or request.latest_call is not None,
            asked={} if "input" in body and body.get("store") is not False else None,
            held=lambda: held,
            checks_answer=checks_answer,
        )

    def admit_round(self, first: AdmittedRequest, body: dict[str, Any]) -> AdmittedRequest:
        """A further model call that the gateway makes for one request, having run the tools itself."""
        self._obey_kill(call := first._replace(start=time.time(), held=lambda: None, checks_answer=False))
        if ModelRequest(body).continues:  # the server knows the calls by their marked ids
            body = body | {"input": marks.add(body["input"], first.mark)}
        return call._replace(prompt=read_dialogue(body, turns=1, phrases=self._phrases) or Dialogue())

    def redeem(self, ticket: str) -> AdmittedRequest:
        """The request that began a response in the background. Its prompt has been reported. Raises ValueError."""
        agent, place, start, mark, background_id = json.decode(ticket, type=tuple[str, Place, float, str, str])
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
        if self._fallback and self.link.steers.find(*ids) and not request.continues:
            request.body["model"] = self._fallback

    def report(self, call: AdmittedRequest, step: Step, response: Any = None, pending: bool = False) -> None:
        """`step` is the model call's. A failed call has no dialogue, since its retry will show the same results."""
        held = call.held()
        if not step.failed:
            output = read_output(read_response(response))
            answer = output.check(held if call.checks_answer else None, self._phrases, call.prompt.exchanges)
            step.dialogue = output.added_to(call.prompt, answer)
            if call.asked is not None:
                # The gateway's log may come before the client's copy, but it may also be redacted.
                asked = call.asked | _read_asked(marks.add(response, call.mark))
                step.dialogue = replace(step.dialogue, asked=tuple(asked.values())[:MAX_CALLS])
        self._send(step, held, response)
        answered = not step.failed and step.finish != "tool_calls" and not pending
        # In a trace or a session, requests without tools may be the turns of an agent that writes its actions as text.
        if answered and (call.uses_tools or not call.place.shared):
            self._send(call.ending())

    def _send(self, step: Step, held: Prompt | None = None, response: Any = None) -> None:
        self.link.send((OtlpSpan.of(step, step_attributes(step)), {}))
        if self.link.recorder:
            prompts, outputs = ([held], map(read_response, [response])) if held else ([], ())
            self.link.recorder.held.take_model(step, prompts, outputs, step.error_type)


def _read_asked(response: Any) -> dict[str, Exchange]:
    """The calls whose arguments are known, by their ids, in a marked response or in an event of a Responses stream."""
    if hasattr(response, "model_dump"):
        response = response.model_dump(warnings=False)
    if type(response) is dict:
        response = response.get("item") or response.get("response") or response
    return {call.call_id: call for call in read_output(read_response(response)).asked()}
