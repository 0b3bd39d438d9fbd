"""A recorded run as OTLP/JSON.

Masking and cutting change a text, so detectors would not judge it as they did. Each span therefore says what was made
of its content, as one from the agent library does, and has the masked content beside that for people to read.
"""

import hmac
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from msgspec.structs import replace

from spanwatch.content.values import to_json
from spanwatch.history.store import steps as step_table
from spanwatch.history.store.database import Database
from spanwatch.history.store.schema import key_of
from spanwatch.protocol import stamps
from spanwatch.protocol.otlp import Json, OtlpSpan, as_json
from spanwatch.protocol.step import Content, Dialogue, Exchange, Step
from spanwatch.recording.transcript import RecordedMessage, Transcript
from spanwatch.spans.messages.dialogue import request_fingerprint
from spanwatch.spans.privacy import step_attributes
from spanwatch.transcripts.cases import chat_messages

Called = TypeVar("Called", Step, Exchange)
Placed = Sequence[tuple[int, RecordedMessage]]

# With a plain fingerprint of a text, one could try each phone number in the place of its mask until one fitted.
_KEY = secrets.token_bytes(32)


def as_otlp(db: Database, transcript: Transcript) -> Json:
    """An export request. It is empty if the run's steps are no longer kept."""
    steps = [step for step in step_table.load(db, [key_of(transcript.trace_id)]) if step.run_id == transcript.run_id]
    if not steps:
        return {"resourceSpans": []}
    told: defaultdict[str, list[tuple[int, RecordedMessage]]] = defaultdict(list)
    for place, message in enumerate(transcript.messages):
        told[message.span_id].append((place, message))
    spans = (_span(step, told[step.span_id]) for step in _with_secret_fingerprints(steps))
    return as_json({"service.name": transcript.agent}, spans)


def _span(step: Step, told: Placed) -> OtlpSpan:
    content = _model_content(step, told) if step.kind == "model" else _tool_content(told)
    return OtlpSpan.of(step, {**step_attributes(step), **content, stamps.RECORDED: True})


def _model_content(step: Step, told: Placed) -> dict[str, str | None]:
    """A prompt holds only the messages that were new in it."""
    said = {
        place: message
        for place, message in told
        if message.role in ("model", "call") and not message.earlier and message.time >= step.end
    }
    prompt = chat_messages([(place, message) for place, message in told if place not in said])
    output = chat_messages([(place, message) for place, message in said.items() if not message.failed])
    return {
        "gen_ai.input.messages": to_json(prompt) if prompt else None,
        "gen_ai.output.messages": to_json(output) if output else None,
        "error.message": next((message.text for message in said.values() if message.failed), None),
    }


def _tool_content(told: Placed) -> dict[str, str | None]:
    keys = {"call": "gen_ai.tool.call.arguments", "result": "gen_ai.tool.call.result"}
    return {keys[message.role]: message.text for _, message in told if message.role in keys}


def _with_secret_fingerprints(steps: list[Step]) -> Iterator[Step]:
    """Fingerprints that were equal stay equal, in all that this process exports."""
    dialogues = [step.dialogue for step in steps if step.dialogue]
    calls = [(one.tool, one.arguments) for dialogue in dialogues for one in dialogue.exchanges + dialogue.asked]
    calls += [(step.name, step.arguments) for step in steps]
    # Detectors work a request's fingerprint out again from the call that follows it.
    requests = {
        request_fingerprint(tool, arguments): request_fingerprint(tool, _secret_content(arguments))
        for tool, arguments in calls
        if arguments
    }
    for step in steps:
        yield replace(_secret_call(step), dialogue=step.dialogue and _secret_dialogue(step.dialogue, requests))


def _secret_dialogue(dialogue: Dialogue, requests: dict[int, int]) -> Dialogue:
    return replace(
        dialogue,
        reply=dialogue.reply and _secret(dialogue.reply),
        observation=dialogue.observation and _secret(dialogue.observation),
        requests=tuple(requests.get(request) or _secret(request) for request in dialogue.requests),
        exchanges=tuple(map(_secret_call, dialogue.exchanges)),
        asked=tuple(map(_secret_call, dialogue.asked)),
    )


def _secret_call(call: Called) -> Called:
    return replace(
        call,
        arguments=call.arguments and _secret_content(call.arguments),
        result=call.result and _secret_content(call.result),
    )


def _secret_content(content: Content) -> Content:
    gist, core = content.gist and _secret(content.gist), content.core and _secret(content.core)
    exact, masked = _secret(content.exact), _secret(content.masked)
    return replace(content, exact=exact, masked=masked, gist=gist, core=core, sketch=b"")


def _secret(fingerprint: int) -> int:
    return int.from_bytes(hmac.digest(_KEY, str(fingerprint).encode(), "sha256")[:8]) >> 1
