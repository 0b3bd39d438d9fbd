"""The course of a run: takes its events in the order in which they ended, and sends each to its track."""

from msgspec import Struct, field
from msgspec.structs import replace

from spanwatch.detectors.builtin.loop.agents import Agents
from spanwatch.detectors.builtin.loop.events import CALL, HANDOFF, MODEL, CourseEvent
from spanwatch.detectors.builtin.loop.handoffs import Handoffs
from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.replies import Replies
from spanwatch.detectors.builtin.loop.track import Standards, Track
from spanwatch.detectors.builtin.loop.turns import Attempt
from spanwatch.spans.messages import request_fingerprint
from spanwatch.spans.step import Dialogue, Exchange

OBSERVATIONS = 48
REQUESTS = 64


class Course(Struct, array_like=True, gc=False):
    agents: Agents = field(default_factory=Agents)
    replies: Replies = field(default_factory=lambda: Replies(Track()))
    handoffs: Handoffs = field(default_factory=lambda: Handoffs(Track()))
    models: int = 0
    thought: float = 0.0  # the seconds that they took
    thinking: float = 0.0  # the middle of the latest model call
    model_end: float = 0.0
    observations: int = 0  # how many were new
    observed: list[int] = []
    requests: list[int] | None = None  # the calls that models asked for, and that no prompt has shown yet
    told: Dialogue | None = None  # the latest that had exchanges
    handoff_spans: bool = False  # then prompts only tell of the same handoffs again

    def add(self, event: CourseEvent, standards: Standards) -> Track | None:
        """The track that has gained a turn or a call, if any."""
        if event.role == MODEL and not self.agents.has(event.span_id):
            self.agents.link(event)
            return self._add_model(event, standards)
        self.replies.returned = True
        call = event.call
        if self.agents.has(event.span_id):
            closed = self.agents.close(event, standards)
            if isinstance(closed, Track):
                return closed
            call = closed
        elif event.role < CALL:
            self.agents.link(event)
        if call is None:
            return None
        self.replies.acted = True
        if event.role == HANDOFF:
            self.handoff_spans = True
            return self.handoffs.add(event, call, self.models > 0, standards)
        if event.role == CALL:
            self.handoffs.note_work()
        return self.agents.give(event.parent_id, self._attempt(call, event.span_id, event.start, event.end), standards)

    def tracks(self) -> list[Track]:
        return [self.replies.track, self.handoffs.track, *(worker.track for worker in self.agents.workers.values())]

    def _attempt(self, call: Invocation, span_id: str, start: float, end: float) -> Attempt:
        return Attempt(call, span_id, start, end, start, self.models, self.thought, self.observations)

    def _add_model(self, event: CourseEvent, standards: Standards) -> Track | None:
        dialogue, track, new_reply = event.dialogue, None, None
        if dialogue:
            if dialogue.exchanges and not self._is_retry(event, dialogue):
                track = self._add_exchanges(event, dialogue.exchanges, standards)
            self._observe(dialogue)
            if dialogue.reply is not None:
                new_reply = dialogue.reply not in self.replies.inputs
                replies = self.replies.add(event, dialogue, dialogue.reply, standards)
                track = track or replies
            # A reply that is hidden, or that gives its actions as text, says nothing of what may follow it.
            self.requests = [*(self.requests or ()), *dialogue.requests][-REQUESTS:] if dialogue.requests else None
        if event.start >= self.thinking:  # else it is a second account of the same call
            self.models += 1
            self.thought += event.end - event.start
            self.thinking = (event.start + event.end) / 2
            self.handoffs.note_model(event, new_reply)
        self.model_end = event.end
        return track

    def _observe(self, dialogue: Dialogue) -> None:
        if dialogue.observation is not None and dialogue.observation not in self.observed:
            self.observations += 1
            self.observed = [*self.observed[1 - OBSERVATIONS :], dialogue.observation]
            self.handoffs.note_work()

    def _is_retry(self, event: CourseEvent, dialogue: Dialogue) -> bool:
        """The last prompt told of the very same calls: this one is a retry, or a second account of it."""
        last, self.told = self.told, dialogue
        if last is None or (last.exchanges, last.position) != (dialogue.exchanges, dialogue.position):
            return False
        return bool(dialogue.exchanges[0].call_id) or event.start < self.model_end

    def _add_exchanges(self, event: CourseEvent, exchanges: tuple[Exchange, ...], standards: Standards) -> Track | None:
        """Calls that have no spans. They ran between the last model call and this one."""
        self.replies.acted = True
        is_first, track = not self.models, None
        start = event.start if is_first else min(self.model_end, event.start)
        for exchange in exchanges:
            if is_first:  # the model calls behind these turns are in other traces
                self.models = 1 + exchanges[0].turns_ago - exchange.turns_ago
            elif exchange.turns_ago:
                continue
            call = Invocation.of_exchange(exchange, event.actor)
            if exchange.kind != "handoff":
                self.handoffs.note_work()
                attempt = self._attempt(call, event.span_id, start, event.start)
                attempt.unasked = not self._was_asked_for(exchange)
                track = self.agents.give(event.parent_id, attempt, standards)
            elif not self.handoff_spans:
                # A prompt names the agent that was handed to, and not the one that handed over.
                track = self.handoffs.add(event, replace(call, actor=""), not is_first, standards)
        return track

    def _was_asked_for(self, exchange: Exchange) -> bool:
        """True too if the models' replies, or the call's arguments, are unknown."""
        if self.requests is None or exchange.arguments is None:
            return True
        request = request_fingerprint(exchange.tool, exchange.arguments)
        if request not in self.requests:
            return False
        self.requests.remove(request)
        return True
