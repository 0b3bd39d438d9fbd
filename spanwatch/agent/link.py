"""One process's connection to spanwatch: a thread that sends, and a thread that listens."""

import atexit
import logging
import sys
import threading
from collections.abc import Callable

import msgspec
from opentelemetry.sdk.trace import ReadableSpan

from spanwatch.agent.encoding import Encoder
from spanwatch.agent.forks import after_fork
from spanwatch.agent.outage import Outage
from spanwatch.agent.outbox import Outbox, Stats
from spanwatch.agent.run import Run
from spanwatch.agent.signals import RecentKills, Signal
from spanwatch.agent.stamps import Stamps
from spanwatch.agent.transport import Transport
from spanwatch.spans.privacy import Redactor
from spanwatch.spans.stamps import AGENT

log = logging.getLogger("spanwatch")

EXIT_PATIENCE = 3.0
MOST_CALLERS = 32
LONGEST_NAME = 200

_decode = msgspec.json.Decoder(Signal).decode


class Link:
    def __init__(self, address: str, open_transport: Callable[[], Transport], redactor: Redactor, service: str) -> None:
        self.stamps: Stamps = {AGENT: service}
        self.kills = RecentKills()
        self._address = address
        self._open_transport = open_transport
        self.redactor = redactor
        self._service = service
        self._callers: tuple[str, ...] = ()  # the agents whose runs have come here through baggage
        self._runs: set[Run] = set()
        self._transport: Transport | None = None
        self._inherited: list[object] = []
        self._closed = False
        self._reset()
        self.start()
        after_fork(self._forked)
        atexit.register(self.close)

    def _reset(self) -> None:
        self.stats = Stats()
        self.listening = threading.Event()
        self._closing = threading.Event()
        self._starting = threading.RLock()
        self._outbox: Outbox | None = None

    def _forked(self) -> None:
        # The parent sends what was waiting. Its connections are kept from finalizers, which would disturb them.
        self._inherited.append((self._transport, self._outbox))
        self._transport = None
        self._reset()
        for run in self._runs:
            run.flights = {}

    def start(self) -> Outbox | None:
        """Start the threads if need be: a forked child does so only once it makes spans."""
        if self._outbox or self._closed:
            return self._outbox
        with self._starting:
            if not self._outbox:
                transport = self._transport = self._open_transport()
                outage = Outage(self._address)
                outbox = self._outbox = Outbox(transport, Encoder(self.redactor), outage, self.stats)
                threading.Thread(target=outbox.serve, name="spanwatch-send", daemon=True).start()
                threading.Thread(
                    target=self._listen, args=(transport, outage), name="spanwatch-listen", daemon=True
                ).start()
                if util := sys.modules.get("multiprocessing.util"):  # its children leave without running atexit
                    util.Finalize(None, self.close, exitpriority=0)
        return self._outbox

    def send(self, span: ReadableSpan, stamps: Stamps) -> None:
        if outbox := self._outbox or self.start():
            outbox.add_span((span, stamps))

    def acknowledge(self, kill: Signal) -> None:
        if outbox := self.start():
            receipt = {"type": "receipt", "signal_id": kill.id, "trace_id": kill.trace_id, "status": "stopped"}
            outbox.add_receipt(kill.trace_id, msgspec.json.encode(receipt))

    def join(self, run: Run) -> None:
        """Pass signals to this run, beginning with a kill that has come already."""
        self.follow(str(run.stamps[AGENT]))
        self._runs.add(run)
        if kill := self.kills.find(run.trace_id, run.run_id):
            run.hear(kill)

    def leave(self, run: Run) -> None:
        self._runs.discard(run)

    def follow(self, agent: str) -> None:
        """Listen for another agent's signals too, since one of its runs goes on here."""
        self.start()
        if agent != self._service and agent not in self._callers and len(agent) <= LONGEST_NAME:
            with self._starting:
                self._callers = (*self._callers, agent)[-MOST_CALLERS:]
            if self._transport:
                self._transport.refresh()

    def _listen(self, transport: Transport, outage: Outage) -> None:
        def ready() -> None:
            self.listening.set()
            outage.worked("listen")

        while not self._closing.is_set():
            try:
                transport.listen(lambda: [self._service, *self._callers], ready, self._hear)
            except Exception as error:
                self.listening.clear()
                if not self._closing.is_set():
                    self._closing.wait(outage.failed("listen", error))

    def _hear(self, message: bytes) -> None:
        try:
            signal = _decode(message)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.debug("skipping what is not a signal: %s", error)
            return
        if signal.action == "kill":
            self.kills.add(signal)
        for run in self._runs.copy():
            if signal.covers(run.trace_id, run.run_id):
                run.hear(signal)

    def flush(self, timeout: float) -> bool:
        return self._outbox.flush(timeout) if self._outbox else True

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self.close)
        self.flush(EXIT_PATIENCE)
        self._closing.set()
        self.listening.clear()
        outbox, self._outbox = self._outbox, None
        if outbox and self._transport:
            outbox.close()
            self._transport.close()
