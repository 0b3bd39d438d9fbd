"""Hands the recording of a run to a process that outlives the hook, so that Claude Code never waits for it.

The hook holds no content and writes none to disk. Claude Code's own transcript is the buffer.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Struct

from spanwatch.agent.claude_code import transcript
from spanwatch.agent.claude_code.events import HookEvent
from spanwatch.agent.claude_code.server import ServerClient
from spanwatch.agent.claude_code.session import Session, SessionAgent, labels

T = TypeVar("T")

TRIES, RETRY_SECONDS = 10, 3.0
POLL_SECONDS = 5.0  # well within the timeout of a request


class Errand(Struct):
    session_id: str
    transcript_path: str | None
    workers: list[SessionAgent]  # of one run
    until: float  # later lines belong to the next run
    ended: bool  # the run has ended, and may yet be flagged when the server closes it


def after_turn(event: HookEvent, session: Session, server: ServerClient, worker: SessionAgent) -> None:
    workers = [one for one in session.workers() if one.trace_id == worker.trace_id]
    if worker.ended and all(one.ended for one in workers if not one.agent_id):
        _send_off(event, workers, time.time(), ended=True)
    elif server.flag(worker.trace_id)[0]:
        # A sub-agent that is still at work sends its own turns.
        due = [one for one in workers if (one.ended or one.span_id == worker.span_id) and one.recorded < one.offset]
        _send_off(event, due, time.time(), ended=False)
        for one in due:
            session.save(msgspec.structs.replace(one, recorded=one.offset))


def after_interruption(event: HookEvent, workers: list[SessionAgent]) -> None:
    """The user's next prompt may be in the transcript already, so the run ends with what has been reported."""
    for trace_id in {worker.trace_id for worker in workers}:
        same_run = [worker for worker in workers if worker.trace_id == trace_id]
        _send_off(event, same_run, max(worker.latest for worker in same_run), ended=True)


def _send_off(event: HookEvent, workers: list[SessionAgent], until: float, ended: bool) -> None:
    if workers and transcript.locate(event.transcript_path, ""):
        # With -P, nothing is imported from the project that Claude Code is working in.
        command, quiet = [sys.executable, "-P", "-m", __name__], subprocess.DEVNULL
        runner = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        assert runner.stdin
        with runner.stdin as pipe:
            pipe.write(msgspec.json.encode(Errand(event.session_id, event.transcript_path, workers, until, ended)))


def _run(errand: Errand) -> None:
    """If the run is flagged, read it from the transcripts, mask it and send it."""
    server, trace_id = ServerClient(), errand.workers[0].trace_id
    time.sleep(transcript.PATIENCE if errand.ended else 0)  # for the transcript's last lines
    flag, settle_seconds = _insist(partial(server.flag, trace_id))
    deadline = time.monotonic() + settle_seconds
    while flag is None and (left := deadline - time.monotonic()) > 0:
        flag, _ = _insist(partial(server.flag, trace_id, min(left, POLL_SECONDS)))
    if flag:
        from spanwatch.agent.claude_code.content import RunReader  # a healthy run has no use for it

        reader = RunReader(flag, labels(errand.session_id), errand.until)
        for worker in errand.workers:
            if path := transcript.locate(errand.transcript_path, worker.agent_id):
                with suppress(OSError):
                    reader.read(worker, path, None if errand.ended else worker.offset)
        for piece in reader.masked_pieces():
            _insist(partial(server.send, "recordings", piece))


def _insist(work: Callable[[], T]) -> T:
    for _ in range(TRIES - 1):
        with suppress(OSError):
            return work()
        time.sleep(RETRY_SECONDS)
    return work()


if __name__ == "__main__":
    _run(msgspec.json.decode(sys.stdin.buffer.read(), type=Errand))
