"""The threads and connections of a link in one process: spans out, signals in, receipts out."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from spanwatch.agent.route import ServerRoute
from spanwatch.agent.run.open_runs import OpenRuns
from spanwatch.agent.transport.base import Listener
from spanwatch.agent.transport.encoding import Encoder
from spanwatch.agent.transport.holdings import Holdings
from spanwatch.agent.transport.http import HttpTransport
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.receipts import Receipts
from spanwatch.agent.transport.record_options import RecordOptions
from spanwatch.agent.transport.refusals import RefusalList
from spanwatch.agent.transport.sender import Sender, Stats

if TYPE_CHECKING:
    from spanwatch.agent.transport.recording import AgentRecorder
    from spanwatch.agent.transport.streaming import Streaming


class Wires:
    def __init__(self, route: ServerRoute, encoder: Encoder, stats: Stats, record: RecordOptions | None = None) -> None:
        self.listening = threading.Event()
        self.informed = threading.Event()  # the refusal list has come, or the first try to get it has failed
        self.informed_by = time.monotonic() + route.wait  # after that, no run waits for it
        self.caught_up_by = self.informed_by  # after that, no sub-agent waits for a topic's earlier signals
        self.refusals = RefusalList()
        self._wait = route.wait
        self._closing = threading.Event()
        self._outage = Outage(route.address)
        self._spans, self.signals = route.spans(), route.signals()
        self.streaming: Streaming | None = None
        self.holdings: Holdings | None = None  # a topic of signals cannot be told what we hold
        if isinstance(self.signals, HttpTransport):
            from spanwatch.agent.transport import streaming  # code that only catches RunKilled needs no WebSocket

            self.holdings = Holdings()
            self.streaming = streaming.Streaming(self.signals, self.holdings)
        self.sender = Sender(self._spans, self.streaming if route.direct else None, encoder, self._outage, stats)
        self.receipts = Receipts(self.signals, self.streaming, self._outage, self._closing)
        self.recorder: AgentRecorder | None = None
        if record:
            from spanwatch.agent.transport import recording  # an agent that does not record never loads it

            self.recorder = recording.AgentRecorder(record, route.signals(), self._outage, self.holdings)
            encoder.tap = self.recorder.take

    def start(self, services: Callable[[], Sequence[str]], runs: OpenRuns, hear: Callable[[bytes], None]) -> None:
        jobs: dict[str, Callable[[], None]] = {
            "spans": self.sender.serve,
            "receipts": self.receipts.serve,
            "signals": partial(self._listen, services, runs, hear),
        }
        if self.streaming:
            self.streaming.on_progress = self.sender.wake
            jobs["holdings"] = self.streaming.announce
        if self.recorder:
            jobs["recordings"] = self.recorder.serve
        for name, work in jobs.items():
            threading.Thread(target=work, name=f"spanwatch-{name}", daemon=True).start()

    def _listen(self, services: Callable[[], Sequence[str]], runs: OpenRuns, hear: Callable[[bytes], None]) -> None:
        def ready() -> None:
            self.listening.set()
            self._outage.worked("signals")

        def adopt(refusals: RefusalList) -> None:
            self.refusals = refusals
            self.informed.set()

        while not self._closing.is_set():
            try:
                (self.streaming or self.signals).listen(Listener(services, runs, ready, hear, adopt, self.recorder))
            except Exception as error:
                self.listening.clear()
                self.informed.set()
                if not self._closing.is_set():
                    self._closing.wait(self._outage.failed("signals", error))

    def look_back(self) -> None:
        """Have a topic's earlier signals read. A server needs no such word, since it is told what we hold."""
        if not self.streaming:
            self.listening.clear()
            self.caught_up_by = time.monotonic() + self._wait
            self.signals.refresh()

    def patience(self) -> float:
        """How much longer a run should wait for the first refusal list."""
        return 0.0 if self.informed.is_set() else max(0.0, self.informed_by - time.monotonic())

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        sent = self.sender.flush(timeout) & self.receipts.flush(deadline)
        return sent and (self.recorder is None or self.recorder.flush(deadline - time.monotonic()))

    def finish(self, timeout: float) -> None:
        """Flush for the last time. A recorder stays a little longer, unless the server is away."""
        began = time.monotonic()
        sent = self.sender.flush(timeout)
        self.receipts.flush(began + timeout)
        if sent and self.recorder:
            self.recorder.finish(time.monotonic() - began)

    def close(self) -> None:
        self._closing.set()
        for part in (self.sender, self.receipts, self.streaming, self._spans, self.signals, self.recorder):
            if part:
                part.close()
