"""What the two servers have in common, and all that the HTTP side knows of them."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from spanwatch.alerts.stage import Alerts
from spanwatch.common import clock
from spanwatch.control.flags import Flags
from spanwatch.control.records import AnyRecord, FindingRecord
from spanwatch.control.signals import Signals
from spanwatch.engine.context import Context, FleetKey
from spanwatch.engine.reports import finding_id
from spanwatch.engine.stage import Output
from spanwatch.history import History
from spanwatch.intake.otlp import Decoded
from spanwatch.intake.otlp.pieces import HUGE_BYTES, PIECE_BYTES, pieces_of
from spanwatch.protocol.step import Step
from spanwatch.recording.parts import RecordingPart
from spanwatch.recording.recorder import Recorder
from spanwatch.settings import Settings
from spanwatch.streams import metrics
from spanwatch.streams.archive import Archive
from spanwatch.streams.huge import HugeSpans
from spanwatch.streams.refusals import Refusals
from spanwatch.streams.turns import Turns
from spanwatch.streams.watchdog import Watchdog

log = logging.getLogger(__name__)

DEAD_LETTERS = 1000
OUTAGE_SECONDS = 3.0  # a host that looks at its clock this much later than it meant to has not been listening
RECORD_SECONDS = 0.25  # so that a flagged run's later turns are stored together
NOT_RECORDING_SECONDS = 2.0  # between looks at the settings
ITSELF = "server"  # the detector that the findings about the server itself name


class Unavailable(Exception):
    """It may not have been saved, so the sender should try again."""


class Unsaved(Unavailable):
    """It has taken effect, but only in memory."""


class Overloaded(Unavailable):
    pass


class DeadLetter(Struct, frozen=True):
    """Input that was set aside: where it was and why, never what it held."""

    source: str
    position: str
    reason: str
    time: float


def own_trouble(
    subject: str, title: str, summary: str, advice: str, since: float, resolved: bool = False
) -> FindingRecord:
    """A finding about the server itself."""
    return FindingRecord(
        id=finding_id(ITSELF, subject, str(since), str(resolved)),
        detector=ITSELF,
        scope="fleet",
        action="record" if resolved else "notify",
        agent="",
        trace_id=None,
        span_id=None,
        summary=summary,
        time=clock.now(),
        subject=subject,
        severity="critical",
        advice=advice,
        resolved=resolved,
        since=since,
        urgent=True,
        title=title,
    )


class Host(ABC):
    history: Archive[History]  # these two exist while this is the control process
    alerts: Alerts
    gather_seconds = 0.03  # at most, from one group of small requests to the next. A kill may wait this long
    timer_lag = 1.0  # the seconds by which a timer may be late, while the server keeps up

    def __init__(self, context: Context, watchdog: Watchdog) -> None:
        assert context.orders
        self.context = context
        self.orders = context.orders
        self.watchdog = watchdog
        self.signals = Signals(self.orders.clock)
        self.refusals = Refusals(context, self.orders)
        self._recorder = Recorder()  # for agents that send plain OTLP: content is in memory until a run is flagged
        self.flags = Flags(self.orders.clock, self._recorder.flag)
        self.dead_letters: deque[DeadLetter] = deque(maxlen=DEAD_LETTERS)
        self.turns = Turns()
        self.url = ""  # where this server listens
        self.settings_problem = ""  # why the settings file, as it is now, is not in force
        self.started = False  # its state is restored, and it is not stopping
        self._logged = 0.0
        self._huge = HugeSpans()
        self._set_up_recorder()

    @property
    def settings(self) -> Settings:
        return self.context.settings

    @property
    def published(self) -> dict[FleetKey, Any]:
        return self.context.published

    @property
    def console_url(self) -> str:
        return self.settings.server.public_url or self.url

    @abstractmethod
    async def run(self, started: Callable[[], None]) -> None:
        """Work until cancelled, and then save."""

    async def decode(self, data: bytes, is_json: bool, arrival: float) -> Decoded:
        """A large request of spans takes turns with other work. Raises Undecodable."""
        read = self.context.intake.json if is_json else self.context.intake.protobuf
        if len(data) <= PIECE_BYTES:
            return read(data, arrival)
        whole = Decoded()
        async for piece in self.turns.share(pieces_of(data, is_json)):
            if len(piece) > HUGE_BYTES and not self.settings.recording.otlp:  # a recording needs the content here
                part = await self._huge.read(self.settings, piece, is_json, arrival)
            else:
                part = read(piece, arrival)
            whole.steps += part.steps
            whole.rejected, whole.reason = whole.rejected + part.rejected, part.reason or whole.reason
        return whole

    @abstractmethod
    async def submit(self, steps: list[Step]) -> None:
        """After this and a `flush`, the steps would survive a kill -9. Raises Unavailable."""

    def flush(self) -> None:
        """Raises Unavailable."""
        if problem := self.problem():
            raise Unavailable(problem)

    @abstractmethod
    async def send(self, record: AnyRecord) -> None:
        """Durably pass an operator's or an agent's record to all that it concerns. Raises Unavailable."""

    @abstractmethod
    async def record(self, part: RecordingPart) -> None:
        """Store a masked part of a recording. Raises Unavailable."""

    async def keep_recording(self) -> None:
        """While a part cannot be stored, the recorder's own bounds hold."""
        while True:
            await asyncio.sleep(RECORD_SECONDS if self.settings.recording.otlp else NOT_RECORDING_SECONDS)
            self._recorder.expire()
            for due in self._recorder.take_due():
                if part := await asyncio.to_thread(due.masked):
                    part.time = clock.now()
                while part:
                    try:
                        await self.record(part)
                        break
                    except Unavailable:
                        await asyncio.sleep(RECORD_SECONDS)

    def _set_up_recorder(self) -> None:
        settings, recorder = self.settings.recording, self._recorder
        if settings.otlp:
            recorder.masking, recorder.most_bytes = settings.masking(), settings.megabytes * 2**20
            self.context.intake.tap = recorder.take
        else:
            recorder.forget(lambda run: True)

    def configure(self, settings: Settings) -> None:
        """Raises UserError, and changes nothing, if the settings do not fit."""
        self.context.configure(settings)
        self._set_up_recorder()

    @abstractmethod
    def problem(self) -> str | None:
        """Why this server is not ready, if it is not."""

    @abstractmethod
    def open_runs(self) -> int: ...

    def control_url(self) -> str | None:
        """Where to forward the console to, or None to answer here. Raises Unavailable."""
        if not self.started:
            raise Unavailable("the server is starting or stopping")
        return None

    async def history_current(self) -> None:  # noqa: B027
        """Waits a moment for history to have an operator's latest order, so that the next page shows it."""

    def announce(self, output: Output) -> None:
        """Count a stage's output, and hand its signals to the agents that listen here."""
        for record in output.records:
            self.signals.hear(record)
        metrics.count(output)

    def erase(self) -> None:
        """Apply the erasures to what the host holds beside its stages and orders."""
        for signal in self.signals.by_id.values():
            if (reason := self.context.erasures.signal(signal).reason) != signal.reason:
                signal.reason = reason
                self.signals.by_id.touch(signal.id)
        self._recorder.forget(lambda run: self.context.erasures.cover(run.dimensions, run.arrival))

    def expire(self) -> None:
        self.orders.expire()
        self.signals.expire()
        self.flags.expire()

    def set_aside(self, source: str, position: str, reason: str, count: int = 1) -> None:
        letter = DeadLetter(source, position, reason[:300], clock.now())
        metrics.DEAD_LETTERS.labels(source).inc(count)
        if letter.time > self._logged + 10:
            self._logged = letter.time
            log.warning("set aside from %s %s: %s (`spanwatch dead-letters` lists them)", source, position, reason)
        self._keep(letter)

    def set_aside_fault(self, source: str, position: str, error: Exception) -> None:
        """Input that trips a bug of ours would be read again after a crash, and crash us for ever."""
        log.error("a fault in spanwatch itself", exc_info=error)
        self.set_aside(source, position, f"a fault in spanwatch itself: {type(error).__name__}")

    @abstractmethod
    def _keep(self, letter: DeadLetter) -> None: ...
