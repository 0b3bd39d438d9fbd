"""Replays one input under many settings, and reads it only once."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import IO

import msgspec

from spanwatch.backtest.report import Report, Success, sum_up
from spanwatch.common.errors import UserError
from spanwatch.detectors.loading import extractors_of
from spanwatch.intake.otlp import Decoded, Intake
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings
from spanwatch.streams.replay import Replay

Source = Callable[[Intake], Iterator[Decoded]]

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Step]).decode


class Past(ExitStack):
    """Keeps the steps, which hold no content, in a temporary file, so that memory does not grow with the input."""

    def __init__(self, source: Source, success: Success, warn: Callable[[str], None], rereadable: bool = True) -> None:
        super().__init__()
        self._source, self._success, self._warn, self._rereadable = source, success, warn, rereadable
        self._file: IO[bytes] | None = None
        self._reading: object = None  # the settings that decide what intake makes of a span

    def test(self, name: str, settings: Settings, with_messages: bool = False) -> Report:
        replay = Replay(settings, with_calls=False)
        context, rehearsal = replay.context, replay.rehearse() if with_messages else None
        reading = settings.mapping, settings.phrases, extractors_of(context.plugins)
        if self._file and reading == self._reading:
            batches = self._play(self._file)
        elif self._file and not self._rereadable:
            raise UserError("these settings read spans differently, and standard input can be read only once")
        else:
            self._file, self._reading = self.enter_context(tempfile.TemporaryFile()), reading  # noqa: SIM115
            batches = self._record(replay.intake, self._file)
        report = sum_up(name, replay.run(batches), self._success)
        if not report.runs:
            raise UserError("the input holds no runs: no trace has a model, tool or agent span")
        for limit, count in context.limits_hit.items():
            self._warn(f"the limit {limit} was reached {count:,} times, so results may be incomplete")
        report.messages = list(rehearsal.posts()) if rehearsal else []
        return report

    def _record(self, intake: Intake, file: IO[bytes]) -> Iterator[list[Step]]:
        for decoded in self._source(intake):
            if decoded.reason:
                self._warn(decoded.reason)
            data = _encode(decoded.steps)  # before the engine prices them
            try:
                file.write(len(data).to_bytes(8) + data)
            except OSError as error:
                raise UserError(f"cannot write to {tempfile.gettempdir()}: {error.strerror}") from None
            yield decoded.steps

    def _play(self, file: IO[bytes]) -> Iterator[list[Step]]:
        file.seek(0)
        while size := file.read(8):
            yield _decode(file.read(int.from_bytes(size)))
