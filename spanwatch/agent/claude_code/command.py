"""Answers one event, and lets Claude Code go on whatever goes wrong."""

import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue

import msgspec

from spanwatch.agent import environment
from spanwatch.agent.claude_code.events import Answer, HookEvent, read_event
from spanwatch.agent.claude_code.hook import Hook
from spanwatch.agent.claude_code.server import ServerClient
from spanwatch.agent.claude_code.session import Session, cache, digest
from spanwatch.agent.transport.base import Unavailable
from spanwatch.content.values import label

DEFAULT_SERVICE = "claude-code"
PATIENCE = 1.5  # seconds for all that one event needs
REST_SECONDS = 30.0  # a server that has run out that time is left alone for this long


def run() -> None:
    try:
        answer = respond(read_event(sys.stdin.buffer.read()))
    except (ValueError, RecursionError, OSError) as error:
        sys.exit(f"spanwatch-agent: {error}")  # Claude Code shows it, and goes on
    if answer:
        sys.stdout.buffer.write(msgspec.json.encode(answer))


def respond(event: HookEvent) -> Answer:
    server, agent = ServerClient(), environment.service(DEFAULT_SERVICE)
    # After /clear, a session's total is written only once its last hook has run, so a later hook ends it again.
    cleared = cache() / "cleared" / digest(server.address, agent, str(environment.dimensions()))
    if event.hook_event_name in ("UserPromptSubmit", "SessionEnd"):
        for path in list(cleared.glob("*")):
            with suppress(FileNotFoundError, ValueError):  # another hook has taken it
                ending = path.read_bytes()
                path.unlink()
                respond(read_event(ending))
    session = Session(event.session_id)
    hook = Hook(event, session, server, agent, environment.dimensions() | {"session": label(event.session_id)})
    hook.note()
    answer = {} if session.resting() else _ask(hook, session, server.address)
    if event.hook_event_name == "SessionEnd" and event.reason == "clear":
        cleared.mkdir(mode=0o700, parents=True, exist_ok=True)
        (cleared / digest(event.session_id)).write_bytes(msgspec.json.encode(msgspec.structs.replace(event, reason="")))
    elif event.hook_event_name == "SessionEnd":
        session.remove()
    return answer


def _ask(hook: Hook, session: Session, address: str) -> Answer:
    try:
        answer = _within(PATIENCE, hook)
    except (OSError, Unavailable, msgspec.DecodeError) as error:
        if not session.note_outage(REST_SECONDS if isinstance(error, TimeoutError) else 0.0):
            return {}
        return {"systemMessage": f"spanwatch at {address} is unavailable ({error}). Claude Code goes on."}
    session.end_outage()
    return answer


def _within(seconds: float, hook: Hook) -> Answer:
    """A socket's timeout would bound neither a name's look-up nor an answer that trickles in."""
    outcome: SimpleQueue[Answer | Exception] = SimpleQueue()

    def work() -> None:
        try:
            outcome.put(hook.answer())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=work, daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except Empty:
        result = TimeoutError(f"it did not answer within {seconds} s")
    if hook.stop:  # a kill holds even if its receipt could not be sent
        return hook.stop
    if isinstance(result, Exception):
        raise result
    return result
