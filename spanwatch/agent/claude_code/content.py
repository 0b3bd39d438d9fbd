"""Reads a run's messages out of Claude Code's transcripts, for the recorder."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct

from spanwatch.agent import environment
from spanwatch.agent.claude_code import steps
from spanwatch.agent.claude_code.session import SessionAgent
from spanwatch.agent.claude_code.transcript import NO_MODEL
from spanwatch.content.messages.formats import Prompt, read_message, read_response
from spanwatch.content.messages.message import RequestedCall
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.step import Kind, Step
from spanwatch.recording.masking import Masking
from spanwatch.recording.parts import encode_in_pieces
from spanwatch.recording.recorder import Recorder
from spanwatch.spans.messages.exchanges import tool_name


class _Said(Struct):
    """A line of a transcript that holds a message, or one block of a reply."""

    timestamp: datetime
    message: dict[str, Any]
    isMeta: bool = False  # Claude Code wrote it in the user's name

    @property
    def time(self) -> float:
        return self.timestamp.timestamp()

    @property
    def reply_id(self) -> str | None:
        return str(self.message.get("id")) if self.message.get("role") == "assistant" else None


def _masking() -> Masking:
    """Nobody sees this process's errors. With a mistake in the settings, each message says that it is withheld."""

    def refuse(text: str) -> NoReturn:
        raise ValueError

    with suppress(ValueError, TypeError):
        if options := environment.record_options():
            return options.masking()
    return Masking(function=refuse)


class RunReader:
    def __init__(self, flag: Flag, labels: tuple[str, dict[str, str]], until: float) -> None:
        self._recorder, self._labels, self._until = Recorder(_masking()), labels, until
        self._recorder.flag(flag)

    def masked_pieces(self) -> Iterator[bytes]:
        for part in filter(None, (due.masked() for due in self._recorder.take_due())):
            yield from encode_in_pieces(part)

    def read(self, worker: SessionAgent, path: Path, end: int | None) -> None:
        """What one agent's transcript has gained, up to the offset `end`."""
        self._worker, self._asked_at = worker, worker.start
        self._prompt: list[dict[str, Any]] = []  # what the user has said since the last reply
        self._calls: dict[str, RequestedCall] = {}
        for reply_id, lines in groupby(_lines(path, worker.recorded, end, self._until), lambda line: line.reply_id):
            if reply_id:
                self._take_reply(reply_id, list(lines))
            else:
                for line in lines:
                    self._take_input(line)
        if self._prompt:  # the run was stopped before the model answered
            self._recorder.take_model(self._step("model", "", "", self._until, self._until), [Prompt(self._prompt)], [])

    def _take_reply(self, reply_id: str, lines: list[_Said]) -> None:
        prompt, self._prompt, last = self._prompt, [], lines[-1]
        if last.time < self._worker.start:
            return  # it belongs to an earlier run, as does what it answered
        output = [message for line in lines for message in read_response(line.message)]
        self._calls |= {call.id: call for message in output for call in message.calls}
        step = self._step("model", "", reply_id, lines[0].time, last.time)
        step.truncated, self._asked_at = last.message.get("stop_reason") == "max_tokens", last.time
        self._recorder.take_model(step, [Prompt(prompt)] if prompt else [], [output])

    def _take_input(self, line: _Said) -> None:
        message = read_message(line.message)
        if message and message.from_user:
            # The run's own prompt is written just before the run begins.
            earlier = self._prompt if line.time >= self._worker.start else []
            self._prompt = [*earlier, line.message]
        for result in message.results if message else ():
            if call := self._calls.pop(result.id, None):
                step = self._step("tool", tool_name(call), call.id, self._asked_at, max(self._asked_at, line.time))
                step.failed = result.failed
                self._recorder.take_tool(step, call.arguments, result.value)

    def _step(self, kind: Kind, name: str, call_id: str, start: float, end: float) -> Step:
        step = steps.call_step(self._worker, kind, name, call_id, start, end)
        step.agent, step.dimensions = self._labels
        step.actor = self._worker.name if self._worker.agent_id else ""
        return step


def _lines(path: Path, start: int, end: int | None, until: float) -> Iterator[_Said]:
    with path.open("rb") as file:
        file.seek(start)
        while (end is None or file.tell() < end) and (text := file.readline()):
            with suppress(ValueError, RecursionError):
                line = msgspec.convert(json.loads(text), _Said)
                if line.time <= until and not line.isMeta and line.message.get("model") != NO_MODEL:
                    yield line
