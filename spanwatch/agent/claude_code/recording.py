"""Hands the recording of a run to a process that outlives the hook, so that Claude Code never waits for it.

The hook holds no content and writes none to disk. Claude Code's own transcript is the buffer.
"""

import subprocess
import sys
import time

import msgspec
from msgspec import Struct

from spanwatch.agent.claude_code import transcript
from spanwatch.agent.claude_code.events import HookEvent
from spanwatch.agent.claude_code.server import ServerClient
from spanwatch.agent.claude_code.session import Session, SessionAgent


class Stretch(Struct):
    """A part of one agent's transcript."""

    worker: SessionAgent
    path: str
    start: int  # offsets
    end: int | None
    until: float  # later lines belong to the next run


class Errand(Struct):
    trace_id: str
    agent: str
    dimensions: dict[str, str]
    stretches: list[Stretch]
    ended: bool  # the run has ended, and may yet be flagged when the server closes it


class Errands:
    def __init__(
        self, event: HookEvent, session: Session, server: ServerClient, agent: str, dimensions: dict[str, str]
    ) -> None:
        self._event, self._session, self._server = event, session, server
        self._agent, self._dimensions = agent, dimensions

    def after_turn(self, worker: SessionAgent) -> None:
        workers = [one for one in self._session.workers() if one.trace_id == worker.trace_id]
        if worker.ended and all(one.ended for one in workers if not one.agent_id):
            self._send_off(workers, time.time(), ended=True)
        elif self._server.flag(worker.trace_id)[0]:
            # A sub-agent that is still at work sends its own turns.
            self._send_off([one for one in workers if one.ended or one.span_id == worker.span_id], time.time())

    def after_interruption(self, workers: list[SessionAgent]) -> None:
        """The user's next prompt may be in the transcript already, so the run ends with what has been reported."""
        for trace_id in {worker.trace_id for worker in workers}:
            same_run = [worker for worker in workers if worker.trace_id == trace_id]
            self._send_off(same_run, max(worker.latest for worker in same_run), ended=True)

    def _send_off(self, workers: list[SessionAgent], until: float, ended: bool = False) -> None:
        stretches = []
        for worker in workers:
            start, end = self._session.recorded(worker), None if ended else worker.offset
            if start != end and (path := transcript.locate(self._event.transcript_path, worker.agent_id)):
                stretches.append(Stretch(worker, str(path), start, end, until))
                if not ended:
                    self._session.note_recorded(worker)
        if stretches:
            _start(Errand(workers[0].trace_id, self._agent, self._dimensions, stretches, ended))


def _start(errand: Errand) -> None:
    # With -P, nothing is imported from the project that Claude Code is working in.
    command = [sys.executable, "-P", "-m", "spanwatch.agent.claude_code.runner"]
    nowhere = subprocess.DEVNULL
    runner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere, start_new_session=True)
    assert runner.stdin
    with runner.stdin:
        runner.stdin.write(msgspec.json.encode(errand))
