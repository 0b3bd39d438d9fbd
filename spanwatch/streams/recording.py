"""The server's own recorder, for agents that send plain OTLP. Their content stays in memory until a run is flagged."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from spanwatch.common import clock
from spanwatch.engine.context import Context
from spanwatch.recording.parts import RecordingPart
from spanwatch.recording.recorder import Recorder

log = logging.getLogger(__name__)

PAUSE_SECONDS = 0.25  # so that a flagged run's later turns are stored together
OFF_SECONDS = 2.0  # between looks at the settings, while recording is off


class ServerRecorder:
    def __init__(self, context: Context) -> None:
        self.recorder = Recorder()
        self._context = context
        self.adopt_settings()

    def adopt_settings(self) -> None:
        settings, recorder = self._context.settings.recording, self.recorder
        if settings.otlp:
            recorder.masking, recorder.most_bytes = settings.masking(), settings.megabytes * 2**20
            self._context.intake.tap = recorder.take
        else:
            recorder.forget(lambda run: True)

    def erase(self) -> None:
        self.recorder.forget(lambda run: self._context.erasures.cover(run.dimensions, run.arrival))

    async def run(self, store: Callable[[RecordingPart], Awaitable[bool]]) -> None:
        """`store` returns False if it should be tried again later. Meanwhile the recorder's own bounds hold."""
        while True:
            await asyncio.sleep(PAUSE_SECONDS if self._context.settings.recording.otlp else OFF_SECONDS)
            self.recorder.expire()
            for due in self.recorder.take_due():
                if part := await asyncio.to_thread(due.masked):
                    part.time = clock.now()
                    while not await store(part):
                        await asyncio.sleep(PAUSE_SECONDS)
