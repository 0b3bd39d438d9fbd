"""Builds runs whose spans have content, and records them."""

import json
import time
from collections.abc import Iterable
from typing import Any, Self

from spanwatch.intake.otlp import Intake
from spanwatch.protocol.flag import Flag
from spanwatch.recording.masking import Masking
from spanwatch.recording.parts import RecordingPart
from spanwatch.recording.recorder import Recorder
from spanwatch.recording.transcript import Transcript, assemble
from spanwatch.testing import Trace
from tests.support.samples import consume
from tests.support.server import Server


class Chat:
    """A run in which each prompt holds the whole history. With no `call_id`, each call has one of its own."""

    def __init__(
        self,
        question: str,
        *,
        tool_spans: bool = True,
        outputs: bool = True,
        call_id: str | None = None,
        **options: Any,
    ) -> None:
        self.trace, self._options = Trace(**options), options
        self._tool_spans, self._outputs, self._call_id = tool_spans, outputs, call_id
        self.messages: list[dict[str, Any]] = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": question},
        ]

    def turn(self, tool: str, arguments: object, result: object, words: str | None = None) -> Self:
        call_id = f"call_{len(self.messages)}" if self._call_id is None else self._call_id
        call = {"id": call_id, "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
        self._reply({"role": "assistant", "content": words, "tool_calls": [call]}, "tool_calls")
        if self._tool_spans:
            self.trace.tool(tool, arguments, result, attributes={"gen_ai.tool.call.id": call_id or None})
        content = result if isinstance(result, str) else json.dumps(result)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})
        return self

    def answer(self, words: str) -> Self:
        self._reply({"role": "assistant", "content": words}, "stop")
        self.trace.end()
        return self

    def follow_up(self, question: str, **options: Any) -> "Chat":
        """The next run of the same conversation."""
        chat = Chat(question, **self._options | options)
        chat.messages[:1] = self.messages
        return chat

    def _reply(self, message: dict[str, Any], finish: str) -> None:
        output = json.dumps([message]) if self._outputs else None
        content = {"gen_ai.input.messages": json.dumps(self.messages), "gen_ai.output.messages": output}
        self.trace.model(finish=finish, attributes=content)
        self.messages.append(message)


def flag_for(trace: Trace) -> Flag:
    return Flag(trace.trace_id, "", trace.agent, "salt", time.time() + 3600)


def parts_of(trace: Trace, places: Iterable[int] | None = None, masking: Masking | None = None) -> list[RecordingPart]:
    """What one process sends, once the run is flagged, that has seen these of its spans."""
    intake, recorder = Intake(), Recorder(masking)
    intake.tap = recorder.take
    for place in range(len(trace.spans)) if places is None else places:
        intake.protobuf(trace.protobuf(slice(place, place + 1)), None)
    recorder.flag(flag_for(trace))
    return [due.masked() for due in recorder.take_due()]


def record(trace: Trace, masking: Masking | None = None) -> Transcript:
    return assemble(parts_of(trace, masking=masking))


def lines(transcript: Transcript) -> list[tuple[str, str | None]]:
    return [(message.role, message.text) for message in transcript.messages]


def served_lines(server: Server, trace_id: str) -> list[tuple[str, str]]:
    """None at all while the run has no recording."""
    answer = server.get(f"/api/runs/{trace_id}/transcript")
    return [(one["role"], one["text"]) for one in answer.json()["messages"]] if answer.status == 200 else []


def topic_bytes(kafka: str, topic: str) -> bytes:
    return b"".join(record.value or b"" for record in consume(kafka, topic))
