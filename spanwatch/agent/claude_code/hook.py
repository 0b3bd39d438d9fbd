"""What each event means for the run. A run is one prompt of the user's, with all that its sub-agents do."""

import os
import re
import time
from contextlib import suppress

from spanwatch.agent import environment
from spanwatch.agent.claude_code import events, hidden, steps, transcript
from spanwatch.agent.claude_code.events import Answer, HookEvent
from spanwatch.agent.claude_code.server import ServerClient
from spanwatch.agent.claude_code.session import Session, SessionAgent, digest
from spanwatch.agent.transport.base import Unavailable
from spanwatch.agent.transport.signals import Signal
from spanwatch.content.values import plain_name
from spanwatch.protocol.step import Step

_ENDINGS = ("Stop", "StopFailure", "SubagentStop")


class Hook:
    """`note` keeps track of runs and their calls, even while the server is away. `answer` needs the server."""

    def __init__(
        self, event: HookEvent, session: Session, server: ServerClient, agent: str, dimensions: dict[str, str]
    ) -> None:
        self.stop: Answer = {}  # set as soon as a kill is known
        self._event, self._session, self._server = event, session, server
        self._agent, self._dimensions = agent, dimensions
        self._worker = session.worker(event.agent_id)
        self._earlier: list[SessionAgent] = []  # those that this event leaves behind
        self._resumes = False  # the prompt goes on with a run that had begun
        self._interrupted = self._was_at_work = False  # before this event's calls were noted

    def note(self) -> None:
        self._note_runs()
        event, worker = self._event, self._worker
        self._interrupted = any(not one.ended for one in self._earlier)
        self._was_at_work = worker is not None and not worker.ended
        self._keep([step for one in self._earlier for step in self._last_steps(one)])
        if event.hook_event_name == "SessionEnd":
            self._keep(list(hidden.model_calls(transcript.locate(event.transcript_path, ""), self._session.reported())))
        if worker and (event.hook_event_name == "PostToolBatch" or event.hook_event_name in _ENDINGS):
            ends = event.hook_event_name in _ENDINGS and not (
                event.hook_event_name == "Stop" and event.awaits_sub_agents
            )
            self._keep(self._last_steps(worker) if ends else self._new_steps(worker, event.tool_calls))
            self._session.save(worker)

    def _note_runs(self) -> None:
        event, worker = self._event, self._worker
        match event.hook_event_name:
            case "UserPromptSubmit" if worker and event.is_notification and (worker.killed or not worker.ended):
                self._resumes, worker.latest = True, time.time()
                self._session.save(worker)
            case "UserPromptSubmit":
                # A sub-agent that is still at work stays in the run that started it.
                self._earlier = [one for one in self._session.workers() if one.ended or not one.agent_id]
                for one in self._earlier:
                    self._session.forget(one)
                self._worker = self._begin_run()
            case "SubagentStart":
                self._worker = self._begin_sub_agent()
            case "PreToolUse" | "PostToolBatch" if not worker:  # the hook was set up in the middle of a run
                self._worker = self._begin_sub_agent() if event.agent_id else self._begin_run()
            case "SessionEnd":
                self._earlier = self._session.workers()

    def answer(self) -> Answer:
        if not environment.records():
            return self._answer()
        from spanwatch.agent.claude_code.recording import Errands  # a hook that does not record starts sooner

        errands = Errands(self._event, self._session, self._server, self._agent, self._dimensions)
        answer = self._answer()
        with suppress(OSError, Unavailable):  # a hint must still get through, and the next turn tries again
            if self._interrupted:
                errands.after_interruption(self._earlier)
            if self._worker and self._was_at_work and (self._worker.ended or self._event.tool_calls):
                errands.after_turn(self._worker)
        return answer

    def _answer(self) -> Answer:
        event, worker = self._event, self._worker
        self._server.send()
        if worker is None:
            return {}
        match event.hook_event_name:
            case "UserPromptSubmit":
                self._admit(worker)
            case "PostToolBatch":
                steer = self._listen(worker)
                if steer and steer.hint and self._session.is_first_to_see(steer.id):
                    with suppress(OSError, Unavailable):  # the hint matters more than its receipt
                        self._server.acknowledge(steer)
                    return events.advise(event, steer.hint)
            case name if name == "PreToolUse" or name in _ENDINGS:
                self._listen(worker)
        return self.stop

    def _begin_run(self) -> SessionAgent:
        trace_id = self._event.prompt_id.replace("-", "").lower()
        # One prompt's id must never name two runs, or a kill would outlive the user's next message.
        if not re.fullmatch("[0-9a-f]{32}", trace_id) or not self._session.is_first_to_see(trace_id):
            trace_id = os.urandom(16).hex()
        return self._begin("", self._agent, trace_id, "")

    def _begin_sub_agent(self) -> SessionAgent:
        main = self._session.worker("") or self._begin_run()
        name = plain_name(self._event.agent_type) or "sub-agent"
        return self._begin(self._event.agent_id, name, main.trace_id, main.span_id)

    def _begin(self, agent_id: str, name: str, trace_id: str, parent_id: str) -> SessionAgent:
        now, offset = time.time(), transcript.size(transcript.locate(self._event.transcript_path, agent_id))
        worker = SessionAgent(
            agent_id, name, trace_id, digest(trace_id, agent_id, str(now)), parent_id, now, now, offset
        )
        self._session.save(worker)
        return worker

    def _admit(self, worker: SessionAgent) -> None:
        """Refuse a prompt before it is paid for."""
        if self._resumes:
            self._listen(worker)
        elif refusal := self._server.refusal(self._agent, self._dimensions, worker.trace_id):
            self.stop = events.stop(self._event, refusal.signal(worker.trace_id, ""))
            root = steps.ending(worker)
            root.killed, root.refusal = True, (refusal.cause, refusal.reason)
            self._report(worker, [root])

    def _listen(self, worker: SessionAgent) -> Signal | None:
        """Obeys a kill, and returns a steer."""
        signal = self._server.signal(worker.trace_id)
        if signal and signal.action == "kill":
            self.stop = events.stop(self._event, signal)
            self._server.acknowledge(signal)
            worker.killed = True
            self._report(worker, self._last_steps(worker))  # no Stop event follows a hook's stop
        return signal if signal and signal.action == "steer" else None

    def _new_steps(self, worker: SessionAgent, calls: list[events.ToolUse]) -> list[Step]:
        path = transcript.locate(self._event.transcript_path, worker.agent_id)
        news = transcript.read(path, worker.offset, [call.tool_use_id for call in calls])
        found = steps.model_calls(worker, news) + steps.tool_calls(worker, news, calls)
        self._session.note_reported([step for step in found if step.kind == "model" or step.name in hidden.TOOLS])
        return found

    def _last_steps(self, worker: SessionAgent) -> list[Step]:
        found = self._new_steps(worker, [])
        return found if worker.ended else [*found, steps.ending(worker)]

    def _report(self, worker: SessionAgent, found: list[Step]) -> None:
        self._keep(found)
        self._session.save(worker)
        self._server.send()

    def _keep(self, found: list[Step]) -> None:
        for step in found:
            step.agent, step.dimensions = self._agent, self._dimensions
        self._server.keep(found)
