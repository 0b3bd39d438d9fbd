"""One agent's connection to spanwatch: it passes spans on, and hands each signal to its run."""

import asyncio
import atexit
import logging
import sys
import threading
import time
from collections.abc import Mapping

import msgspec
from opentelemetry.sdk.trace import ReadableSpan

from spanwatch.agent.route import ServerRoute
from spanwatch.agent.run.flight import running_task
from spanwatch.agent.run.open_runs import OpenRuns
from spanwatch.agent.run.run import Run
from spanwatch.agent.run.stamps import Stamps
from spanwatch.agent.transport.encoding import Encoder
from spanwatch.agent.transport.forks import after_fork
from spanwatch.agent.transport.holdings import CONFIRM_SECONDS, ids_of
from spanwatch.agent.transport.kinds import Kinds
from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.agent.transport.refusals import Refusal
from spanwatch.agent.transport.sender import Stats
from spanwatch.agent.transport.signals import RecentSignals, Signal
from spanwatch.agent.transport.wires import Wires
from spanwatch.protocol.stamps import AGENT, DIMENSION_PREFIX, RUN_ID
from spanwatch.spans.privacy import Redactor

log = logging.getLogger("spanwatch")

EXIT_PATIENCE = 3.0
MOST_CALLERS = 32
LONGEST_NAME = 200
POLL_SECONDS = 0.002

_decode = msgspec.json.Decoder(Signal).decode


class Link:
    takes_any_run = False

    def __init__(
        self,
        route: ServerRoute,
        redactor: Redactor,
        service: str,
        resource: Stamps | None = None,
        record: RecordOptions | None = None,
    ) -> None:
        """`resource` has the stamps that every span of this process gets from its resource."""
        self.stamps: Stamps = {AGENT: service}
        self.kills = RecentSignals()
        self.steers = RecentSignals()
        self.kinds = Kinds(redactor)
        self.stats = Stats()
        self.record = record
        self._route = route
        self._redactor = redactor
        self._service = service
        self._resource = resource or {}
        self._callers: tuple[str, ...] = ()  # the agents whose runs have come here through baggage
        self._runs = OpenRuns(shared=self.takes_any_run)
        self._wires: Wires | None = None
        self._inherited: list[Wires | None] = []
        self._changing = threading.RLock()
        self._closed = False
        self.start()
        after_fork(self._forked)
        atexit.register(self.close)

    def _forked(self) -> None:
        # The parent sends what was waiting. Its connections are kept from finalizers, which would disturb them.
        self._inherited.append(self._wires)
        self._wires, self._changing, self.stats = None, threading.RLock(), Stats()
        self._runs.forked()

    def start(self) -> Wires | None:
        """Connect if need be: a forked child does so only once it makes spans."""
        if self._wires or self._closed:
            return self._wires
        with self._changing:
            if not self._wires:
                self._wires = Wires(self._route, Encoder(self._redactor, self.kinds), self.stats, self.record)
                if holdings := self._wires.holdings:
                    holdings.enter(self.held_already())
                self._wires.start(self.agents, self._runs, self._hear)
                if util := sys.modules.get("multiprocessing.util"):  # its children leave without running atexit
                    util.Finalize(None, self.close, exitpriority=0)
        return self._wires

    def held_already(self) -> tuple[str, ...]:
        """The ids to hold from the start: in a forked child, those of the blocks that it was forked in."""
        return tuple(id for run in self._runs for id in ids_of(run.trace_id, run.run_id))

    def agents(self) -> list[str]:
        """Whose signals to listen for where there is no stream. An empty list means everyone's."""
        return [self._service, *self._callers]

    def send(self, span: ReadableSpan, stamps: Stamps) -> None:
        if wires := self.start():
            wires.sender.add((span, stamps))

    def acknowledge(self, signal: Signal) -> None:
        if wires := self.start():
            wires.receipts.add(signal)

    def wait_informed(self) -> None:
        """Returns at once, except just after connecting or a fork, when the refusal list is on its way."""
        if (wires := self.start()) and (patience := wires.patience()):
            wires.informed.wait(patience)

    async def informed(self) -> None:
        """`wait_informed` for an event loop."""
        while (wires := self.start()) and wires.patience():
            await asyncio.sleep(POLL_SECONDS)

    def refusal(self, agent: str, dimensions: Mapping[str, str], trace_id: str = "") -> Refusal | None:
        """Why the server would kill such a run at its first call, if it would. This asks nobody."""
        return wires.refusals.refusal(agent, dimensions, trace_id) if (wires := self._wires) else None

    def admit(self, run: Run) -> None:
        """Kill a run that is about to begin, if the server would."""
        if (wires := self._wires) and wires.refusals:
            stamps = (self._resource | run.stamps).items()
            dimensions = {
                key.removeprefix(DIMENSION_PREFIX): str(value)
                for key, value in stamps
                if key.startswith(DIMENSION_PREFIX) and value
            }
            if refusal := self.refusal(str(run.stamps[AGENT]), dimensions, run.trace_id):
                run.stamps = run.stamps | refusal.stamps()
                run.kill = refusal.signal(run.trace_id, run.run_id)

    def join(self, run: Run) -> None:
        """Pass signals to this run, beginning with a kill that has come already."""
        wires = self.start()
        self._runs.add(run)
        if wires and wires.holdings:
            wires.holdings.enter(ids_of(run.trace_id, run.run_id))
        if kill := self.kills.find(run.trace_id, run.run_id):
            run.hear(kill)

    def leave(self, run: Run) -> None:
        self._runs.remove(run)
        if (wires := self._wires) and wires.holdings:
            wires.holdings.leave(ids_of(run.trace_id, run.run_id))

    def share(self) -> None:
        """A run or a trace that began elsewhere goes on here, so signals from before it came may concern us."""
        if not self._runs.shared:
            self._runs.shared = True
            if wires := self._wires:
                wires.look_back()

    def follow(self, trace_id: str, stamps: Stamps) -> None:
        """Listen for the signals of a caller's run, which goes on here.

        It may have been killed already, so we wait a moment to hear, unless that would hold up an event loop.
        """
        answered, seconds = self._follow(trace_id, stamps)
        if answered and not running_task():
            answered.wait(seconds)

    async def followed(self, trace_id: str, stamps: Stamps) -> None:
        """`follow` for an event loop."""
        answered, seconds = self._follow(trace_id, stamps)
        deadline = time.monotonic() + seconds
        while answered and not answered.is_set() and time.monotonic() < deadline:
            await asyncio.sleep(POLL_SECONDS)

    def _follow(self, trace_id: str, stamps: Stamps) -> tuple[threading.Event | None, float]:
        """An event that is set once we would have heard of a kill, and how long it is worth waiting for."""
        self.share()
        if not (wires := self.start()):
            return None, 0.0
        agent = str(stamps[AGENT])
        if agent != self._service and agent not in self._callers and len(agent) <= LONGEST_NAME:
            with self._changing:
                self._callers = (*self._callers, agent)[-MOST_CALLERS:]
            wires.signals.refresh()
        if not (wires.holdings and wires.streaming):
            return wires.listening, max(0.0, wires.caught_up_by - time.monotonic())
        is_new = wires.holdings.linger(ids_of(trace_id, str(stamps[RUN_ID])))
        return wires.streaming.ask() if is_new else None, CONFIRM_SECONDS

    def _hear(self, message: bytes) -> None:
        try:
            signal = _decode(message)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.debug("skipping what is not a signal: %s", error)
            return
        if signal.action == "kill":
            self.kills.add(signal)
        elif signal.action == "steer":
            self.steers.add(signal)
        for run in self._runs.under(signal.run_id or signal.trace_id):
            if signal.covers(run.trace_id, run.run_id):
                run.hear(signal)

    def ready(self, timeout: float) -> bool:
        wires, deadline = self.start(), time.monotonic() + timeout
        if wires is None or not wires.listening.wait(timeout):
            return False
        wires.informed.wait(max(0.0, deadline - time.monotonic()))
        return True

    def flush(self, timeout: float) -> bool:
        return self._wires.flush(timeout) if self._wires else True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        if wires := self._wires:
            try:
                wires.finish(EXIT_PATIENCE)
            finally:
                self._wires = None
                wires.close()
