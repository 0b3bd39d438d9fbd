"""One agent's connection to spanwatch: spans and receipts go out, and each signal is handed to its run."""

import atexit
import logging
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from spanwatch.agent.transport.base import Outlet, after_fork, start_thread
from spanwatch.agent.transport.encoding import Encoder, Ended
from spanwatch.agent.transport.holdings import Holdings
from spanwatch.agent.transport.kinds import Kinds
from spanwatch.agent.transport.listener import Listener
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.receipts import Receipts
from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.agent.transport.refusals import Refusal
from spanwatch.agent.transport.sender import Sender, Stats
from spanwatch.agent.transport.signals import RecentSignals, Signal
from spanwatch.agent.transport.stream_client import StreamClient
from spanwatch.agent.transport.waiting import Waiting
from spanwatch.spans.privacy import Redactor

if TYPE_CHECKING:
    from spanwatch.agent.transport.kafka import KafkaClient

log = logging.getLogger("spanwatch")

EXIT_PATIENCE = 3.0
OPENING_SECONDS = 1.0  # how long the first spans wait for the stream

_decode = msgspec.json.Decoder(Signal).decode


class ServerRoute(NamedTuple):
    address: str  # for the log
    spans: Callable[[], Outlet]
    signals: Callable[[], "StreamClient | KafkaClient"]
    wait: float  # how long a run may wait for the first refusal list, or for earlier signals to be read
    direct: bool  # spans go to the address that signals come from


class Link:
    takes_any_run = False

    def __init__(
        self, route: ServerRoute, redactor: Redactor, service: str, record: RecordOptions | None = None
    ) -> None:
        self.service = service
        self.kills, self.steers = RecentSignals(), RecentSignals()
        self.holdings = Holdings(self.takes_any_run)
        self.kinds = Kinds(redactor)
        self.stats = Stats()
        self._route, self._redactor, self._record = route, redactor, record
        self._starting = threading.RLock()
        self._started = self._closed = False
        self.start()
        after_fork(self._forked)
        atexit.register(self.close)

    def _forked(self) -> None:
        # The parent sends what was waiting. Its connections are kept from finalizers, which would disturb them.
        self._inherited = vars(self).copy()
        self._started, self._starting, self.stats = False, threading.RLock(), Stats()
        self.holdings.forked()

    def start(self) -> bool:
        """Connect if need be, and say whether the link is open. A forked child connects only once it makes spans."""
        if not (self._started or self._closed):
            with self._starting:
                if not self._started:
                    self._connect()
        return not self._closed

    def _connect(self) -> None:
        route, outage, recorder = self._route, Outage(self._route.address), None
        if self._record:
            from spanwatch.agent.transport.recording import AgentRecorder  # only an agent that records loads it

            recorder = AgentRecorder(self._record, route.signals(), outage, self.holdings)
        self.recorder, self._outage = recorder, outage
        self._spans, self._signals = route.spans(), route.signals()
        self.stream = self._signals.current if isinstance(self._signals, StreamClient) else lambda: None
        encoder = Encoder(self._redactor, self.kinds, recorder.take if recorder else None)
        self._sender = Sender(self._spans, self.stream if route.direct else lambda: None, encoder, outage, self.stats)
        self._receipts = Receipts(self._signals, self.stream, outage)
        self._listener = Listener(self.service, self.holdings, self._hear, outage, recorder, self._sender.wake)
        self._informed_by = self._caught_up_by = time.monotonic() + route.wait
        self._started = True  # first, since under gevent another greenlet may come here while a thread starts
        start_thread("signals", self._listen)
        start_thread("spans", self._send_spans)
        start_thread("receipts", self._receipts.serve)
        if recorder:
            start_thread("recordings", recorder.serve)
        if util := sys.modules.get("multiprocessing.util"):  # its children leave without running atexit
            util.Finalize(None, self.close, exitpriority=0)

    def _send_spans(self) -> None:
        if isinstance(self._signals, StreamClient):
            Waiting(lambda: self._listener.informed or self._listener.connected, OPENING_SECONDS).block()
        self._sender.serve()

    def _listen(self) -> None:
        while not self._outage.closing.is_set():
            try:
                self._signals.listen(self._listener)  # it returns to be called again at once
            except Exception as error:
                self._listener.connected, self._listener.informed = False, True
                self._outage.closing.wait(self._outage.failed("signals", error))

    def _hear(self, message: bytes) -> None:
        try:
            signal = _decode(message)
        except ValueError as error:
            log.debug("skipping what is not a signal: %s", error)
            return
        if signal.action in ("kill", "steer"):
            (self.kills if signal.action == "kill" else self.steers).add(signal)
        for run in self.holdings.under(signal.run_id or "") or self.holdings.under(signal.trace_id):
            if signal.covers(run.trace_id, run.run_id):
                run.hear(signal)

    def send(self, ended: Ended) -> None:
        if self.start():
            self._sender.add(ended)

    def acknowledge(self, signal: Signal) -> None:
        if self.start():
            self._receipts.add(signal)

    def informed(self) -> Waiting:
        """Over at once, except just after connecting or a fork, when the refusal list is on its way."""
        self.start()
        return Waiting(lambda: self._listener.informed, self._informed_by - time.monotonic())

    def refusal(self, agent: str, dimensions: Mapping[str, str], trace_id: str = "") -> Refusal | None:
        """Why the server would kill such a run at its first call, if it would. This asks nobody."""
        return None if self._closed else self._listener.refusals.refusal(agent, dimensions, trace_id)

    def share(self) -> None:
        """A run or a trace that began elsewhere goes on here, so signals from before it came may concern us."""
        if self.start() and not self.holdings.shared:
            self._caught_up_by = time.monotonic() + self._route.wait
            self.holdings.shared = True
            self._signals.refresh()

    def follow(self, trace_id: str, run_id: str) -> Waiting:
        """Listen for the signals of a caller's run. The wait lasts until we would have heard of its kill."""
        self.share()
        if self.holdings.linger(trace_id, run_id) and isinstance(self._signals, StreamClient) and self.stream():
            return self._signals.ask()
        return Waiting(
            lambda: self._listener.is_ready or "signals" in self._outage.failing, self._caught_up_by - time.monotonic()
        )

    def ready(self, timeout: float) -> bool:
        listener = self._listener if self.start() else None
        Waiting(lambda: not listener or (listener.is_ready and listener.informed), timeout).block()
        return bool(listener and listener.is_ready)

    def flush(self, timeout: float) -> bool:
        if self._closed or not self._started:
            return True
        deadline = time.monotonic() + timeout
        sent = self._sender.flush(timeout) & self._receipts.flush(deadline - time.monotonic())
        return sent and (self.recorder is None or self.recorder.flush(max(0.0, deadline - time.monotonic())))

    def close(self) -> None:
        """Flush for the last time. A recorder stays a little longer, unless the server is away."""
        was_open, self._closed, began = self._started and not self._closed, True, time.monotonic()
        atexit.unregister(self.close)
        if not was_open:
            return
        try:
            sent = self._sender.flush(EXIT_PATIENCE)
            self._receipts.flush(began + EXIT_PATIENCE - time.monotonic())
            if sent and self.recorder:
                self.recorder.finish(time.monotonic() - began)
        finally:
            self._outage.closing.set()
            for part in filter(None, (self._sender, self._receipts, self._spans, self._signals, self.recorder)):
                part.close()
