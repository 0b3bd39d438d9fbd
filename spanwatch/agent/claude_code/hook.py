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
from spanwatch.agent.transport import refusals
from spanwatch.content.values import plain_name
from spanwatch.protocol.step import Step

SCOPE = "spanwatch.claude_code"
_ENDINGS = ("Stop", "StopFailure", "SubagentStop")


class Hook:
    """`note` keeps track of runs and their calls, even while the server is away. `ask` needs the server."""

    def __init__(self, event: HookEvent) -> None:
        self.answer: Answer = {}  # set as soon as a kill or a hint is known
        self._event, self.server, self.session = event, ServerClient(), Session(event.session_id)
        self._worker = self.session.worker(event.agent_id)
        self._earlier: list[SessionAgent] = []  # those that this event leaves behind
        self._resumes = False  # the prompt goes on with a run that had begun
        self._interrupted = self._was_at_work = False  # before this event's calls were noted

    def note(self) -> None:
        self._note_runs()
        event, name, worker = self._event, self._event.hook_event_name, self._worker
        self._interrupted = any(not one.ended for one in self._earlier)
        self._was_at_work = worker is not None and not worker.ended
        for one in self._earlier:
            self._note_calls(one, ends=True)
        if name == "SessionEnd":
            self._keep(list(hidden.model_calls(transcript.locate(event.transcript_path, ""), self.session.reported())))
        if worker and (name == "PostToolBatch" or name in _ENDINGS):
            self._note_calls(worker, ends=name in _ENDINGS and not (name == "Stop" and event.awaits_sub_agents))
            self.session.save(worker)

    def _note_runs(self) -> None:
        event, worker = self._event, self._worker
        match event.hook_event_name:
            case "UserPromptSubmit" if worker and event.is_notification and (worker.killed or not worker.ended):
                self._resumes, worker.latest = True, time.time()
                self.session.save(worker)
            case "UserPromptSubmit":
                # A sub-agent that is still at work stays in the run that started it.
                self._earlier = [one for one in self.session.workers() if one.ended or not one.agent_id]
                for one in self._earlier:
                    self.session.forget(one)
                self._worker = self._begin_run()
            case "SubagentStart":
                self._worker = self._begin_sub_agent()
            case "PreToolUse" | "PostToolBatch" if not worker:  # the hook was set up in the middle of a run
                self._worker = self._begin_sub_agent() if event.agent_id else self._begin_run()
            case "SessionEnd":
                self._earlier = self.session.workers()

    def ask(self) -> None:
        name, worker, records = self._event.hook_event_name, self._worker, environment.switch("SPANWATCH_RECORD")
        self.server.send_spans()
        if worker and name == "UserPromptSubmit" and not self._resumes:
            self._admit(worker)
        elif worker and name in ("UserPromptSubmit", "PreToolUse", "PostToolBatch", *_ENDINGS):
            self._listen(worker)
        if records:
            from spanwatch.agent.claude_code import recording  # a hook that does not record starts sooner

            with suppress(OSError):  # the next turn tries again
                if self._interrupted:
                    recording.after_interruption(self._event, self._earlier)
                if worker and self._was_at_work and (worker.ended or self._event.tool_calls):
                    recording.after_turn(self._event, self.session, self.server, worker)

    def _begin_run(self) -> SessionAgent:
        trace_id = self._event.prompt_id.replace("-", "").lower()
        # One prompt's id must never name two runs, or a kill would outlive the user's next message.
        if not re.fullmatch("[0-9a-f]{32}", trace_id) or not self.session.is_first_to_see(trace_id):
            trace_id = os.urandom(16).hex()
        return self._begin("", self.session.agent, trace_id, "")

    def _begin_sub_agent(self) -> SessionAgent:
        main = self.session.worker("") or self._begin_run()
        name = plain_name(self._event.agent_type) or "sub-agent"
        return self._begin(self._event.agent_id, name, main.trace_id, main.span_id)

    def _begin(self, agent_id: str, name: str, trace_id: str, parent_id: str) -> SessionAgent:
        path = transcript.locate(self._event.transcript_path, agent_id)
        now, offset = time.time(), path.stat().st_size if path else 0
        span_id = digest(trace_id, agent_id, str(now))
        worker = SessionAgent(agent_id, name, trace_id, span_id, parent_id, now, now, offset)
        self.session.save(worker)
        return worker

    def _admit(self, worker: SessionAgent) -> None:
        """Refuse a prompt before it is paid for."""
        agent, dimensions = self.session.agent, self.session.dimensions
        if refusal := refusals.ask(lambda path: self.server.request(path)[0], agent, dimensions, worker.trace_id):
            self.answer = events.stop(self._event, refusal.signal(worker.trace_id, ""))
            root = steps.ending(worker)
            root.killed, root.refusal = True, (refusal.cause, refusal.reason)
            self._keep([root])
            self.session.save(worker)
            self.server.send_spans()

    def _listen(self, worker: SessionAgent) -> None:
        event, signal = self._event, self.server.signal(worker.trace_id)
        if signal and signal.action == "kill":
            self.answer, worker.killed = events.stop(event, signal), True
            self.server.send("receipts", signal.receipt())
            self._note_calls(worker, ends=True)  # no Stop event follows a hook's stop
            self.session.save(worker)
            self.server.send_spans()
        elif signal and signal.hint and event.tool_calls and self.session.is_first_to_see(signal.id):
            self.answer = events.advise(event, signal.hint)
            self.server.send("receipts", signal.receipt())

    def _note_calls(self, worker: SessionAgent, ends: bool) -> None:
        calls = [] if ends else self._event.tool_calls
        path = transcript.locate(self._event.transcript_path, worker.agent_id)
        news = transcript.read(path, worker.offset, [call.tool_use_id for call in calls])
        found = steps.model_calls(worker, news) + steps.tool_calls(worker, news, calls)
        self.session.note_reported([step for step in found if step.kind == "model" or step.name in hidden.TOOLS])
        self._keep([*found, steps.ending(worker)] if ends and not worker.ended else found)

    def _keep(self, found: list[Step]) -> None:
        for step in found:
            step.source, step.agent, step.dimensions = SCOPE, self.session.agent, self.session.dimensions
        if found:
            self.server.keep(found)
