"""Finds a request's run: by its traceparent, by its session, or else by the conversation itself.

A conversation is what the model and the tools do for one message of the user's. Its id begins with a tag of the trace
or session run that it started in, so that a later request can tell whether it is still in that run.
"""

import os
import re
import time
from base64 import urlsafe_b64encode
from collections import deque
from hashlib import blake2b
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from spanwatch.agent.gateway import marks
from spanwatch.agent.gateway.request import Caller, ModelRequest
from spanwatch.agent.run.run import inherited
from spanwatch.agent.transport.signals import RecentSignals
from spanwatch.protocol.stamps import AGENT, RUN_ID

TAG_LENGTH = 3
# A session starts a new run each hour. A kill is remembered for that long, so a killed run is never entered again.
SESSION_SECONDS = 3600
# A request that may come from either a killed run or its user is refused for this long after the kill.
DOUBT_SECONDS = 60.0

_looks_random = re.compile(r"(?=[A-Za-z]*\d)[A-Za-z0-9]{20}|[0-9a-f]{8}(-[0-9a-f]{4}){3}").search


class RunIdentity(NamedTuple):
    trace_id: str
    # Only a caller that traces its own work has these.
    parent_id: str = ""
    run_id: str = ""
    agent: str = ""

    @property
    def tag(self) -> str:
        return _short_id("tag", self.trace_id, self.run_id)[:TAG_LENGTH]


class Place(NamedTuple):
    """Where a request belongs."""

    run: RunIdentity
    conversation: str
    shared: bool = False  # other conversations may be in the same run
    adrift: bool = False  # it has a history, and nothing ties it to the requests that made that

    @property
    def span_id(self) -> str:
        """Of the conversation's span. Under parents of their own, a run's conversations are judged apart."""
        return _digest("span", self.run.trace_id, self.conversation)[:8].hex()


def find_place(caller: Caller, request: ModelRequest, kills: RecentSignals) -> Place:
    traced = _traced_run(caller)
    if request.latest_call and (conversation := marks.conversation(request.latest_call)):
        place = _continued(caller, conversation, traced, kills)
        if _goes_on(request, place.run, kills):
            return place
        request.latest_call = None

    # A client that makes up its own ids loses the marks. The id of its first call is the next best thing.
    first_call = deque(request.answered_calls(), maxlen=1).pop() if request.latest_call is not None else None
    if run := traced or _session_run(caller, request, kills):
        # Without tools, nothing tells one conversation from another.
        own = _random_id() if request.begins_conversation else _short_id("first call", first_call or "")
        return Place(run, run.tag + own[TAG_LENGTH:], shared=True)
    if first_call and _looks_random(first_call):
        return own_place(caller, _short_id("first call", first_call))
    return own_place(caller)._replace(adrift=first_call is not None)


def _goes_on(request: ModelRequest, run: RunIdentity, kills: RecentSignals) -> bool:
    """A person's message begins a new conversation. A doubtful one does so only once a kill has had time to work."""
    author = request.author()
    if author == "either" and kills.find(run.trace_id, run.run_id):
        return kills.find(run.trace_id, run.run_id, within=DOUBT_SECONDS) is not None
    return author != "person"


def own_place(caller: Caller, conversation: str = "") -> Place:
    """A conversation that is a run by itself."""
    conversation = conversation or _random_id()
    return Place(RunIdentity(_digest("conversation", caller.identity, conversation).hex()), conversation)


def _continued(caller: Caller, conversation: str, traced: RunIdentity | None, kills: RecentSignals) -> Place:
    """A conversation stays together even if each request has a new traceparent, as a service mesh would give it."""
    now = time.time()
    runs = [traced, *_session_runs(caller, now, kills), *_session_runs(caller, now - SESSION_SECONDS, kills)]
    began_in = next((run for run in runs if run and conversation.startswith(run.tag)), None)
    return Place(began_in, conversation, shared=True) if began_in else own_place(caller, conversation)


def _traced_run(caller: Caller) -> RunIdentity | None:
    if "traceparent" not in caller.headers:
        return None
    context = TraceContextTextMapPropagator().extract(caller.headers, Context())
    span = trace.get_current_span(context).get_span_context()
    if not span.is_valid:
        return None
    stamps = inherited(W3CBaggagePropagator().extract(caller.headers, context))
    ids = trace.format_trace_id(span.trace_id), trace.format_span_id(span.span_id)
    return RunIdentity(*ids, str(stamps.get(RUN_ID, "")), str(stamps.get(AGENT, "")))


def _session_run(caller: Caller, request: ModelRequest, kills: RecentSignals) -> RunIdentity | None:
    runs = _session_runs(caller, time.time(), kills)
    if len(runs) > 1 and not request.begins_conversation and kills.find(runs[-2].trace_id, "", within=DOUBT_SECONDS):
        return runs[-2]
    return runs[-1] if runs else None


def _session_runs(caller: Caller, when: float, kills: RecentSignals) -> list[RunIdentity]:
    """A session's runs in one hour. Each but the last was killed. Every worker hears kills, so all agree on these."""
    runs: list[RunIdentity] = []
    if session := caller.dimensions.get("session"):
        hour = str(int(when // SESSION_SECONDS))
        while not runs or kills.find(runs[-1].trace_id, ""):
            runs.append(RunIdentity(_digest("session", caller.identity, session, hour, str(len(runs))).hex()))
    return runs


def _digest(*parts: str) -> bytes:
    return blake2b("\0".join(parts).encode(errors="replace"), digest_size=16).digest()


def _short_id(*parts: str) -> str:
    return urlsafe_b64encode(_digest(*parts)).decode()[: marks.CONVERSATION_LENGTH]


def _random_id() -> str:
    return urlsafe_b64encode(os.urandom(marks.CONVERSATION_LENGTH)).decode()[: marks.CONVERSATION_LENGTH]
