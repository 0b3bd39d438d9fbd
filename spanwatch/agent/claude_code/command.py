"""Answers one event, and lets Claude Code go on whatever goes wrong."""

import os
import sys
import threading
import time
from contextlib import suppress

import msgspec

from spanwatch.agent import environment
from spanwatch.agent.claude_code.events import Answer, HookEvent, read_event
from spanwatch.agent.claude_code.hook import Hook
from spanwatch.agent.claude_code.session import cache, digest, write_whole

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
    hook = Hook(event)
    # After /clear, a session's total is written only once its last hook has run, so a later hook ends it again.
    cleared = cache("cleared", digest(hook.server.address, hook.session.agent, str(environment.dimensions())))
    if event.hook_event_name in ("UserPromptSubmit", "SessionEnd"):
        for path in list(cleared.glob("*.json")):
            with suppress(FileNotFoundError, ValueError):  # another hook has taken it
                ending = read_event(path.read_bytes())
                path.unlink()
                if ending.session_id != event.session_id:
                    respond(ending)
    hook.note()
    answer = _ask(hook)
    if event.hook_event_name == "SessionEnd" and event.reason == "clear":
        write_whole(cleared / f"{digest(event.session_id)}.json", msgspec.structs.replace(event, reason=""))
    elif event.hook_event_name == "SessionEnd":
        hook.session.remove()
    return answer


def _ask(hook: Hook) -> Answer:
    """On a thread, since a socket's timeout would bound neither a name's look-up nor an answer that trickles in."""
    outage, outcome = hook.session.outage, list[Exception | None]()
    with suppress(FileNotFoundError):
        if time.time() < outage.stat().st_mtime:
            return {}

    def work() -> None:
        try:
            hook.ask()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(PATIENCE)
    error = outcome[0] if outcome else TimeoutError(f"it did not answer within {PATIENCE} s")
    if hook.answer or not error:  # a kill or a hint holds even if its receipt could not be sent
        outage.unlink(missing_ok=True)
        return hook.answer
    if not isinstance(error, OSError | msgspec.DecodeError):
        raise error
    is_news, until = not outage.exists(), time.time() + (REST_SECONDS if isinstance(error, TimeoutError) else 0.0)
    outage.touch()
    os.utime(outage, (until, until))
    message = f"spanwatch at {hook.server.address} is unavailable ({error}). Claude Code goes on."
    return {"systemMessage": message} if is_news else {}
