"""The runs and traces that this process holds, which are those whose signals and flags the server should send it."""

import queue
import threading
import time
from collections import Counter, OrderedDict, deque

from spanwatch.protocol.stream import AgentMessage, is_id

LINGER_SECONDS = 3600.0  # as long as the recorder keeps content
MOST_LINGERING = 20_000  # ids
GATHER_SECONDS = 0.05  # in which a short run may end, or a span may take the news along
CONFIRM_SECONDS = 0.1  # how long a sub-agent waits to hear whether its run has been killed
TIDY_SECONDS = 60.0


def ids_of(trace_id: str, run_id: str) -> tuple[str, ...]:
    """A signal may be for a run or for its whole trace. Baggage can bring anything as a run's id."""
    return (trace_id, run_id) if is_id(run_id) else (trace_id,)


class Holdings:
    """The agent's threads only append, and take no lock that a signal handler could find held.

    An id is held while a block of its run is open. One that is seen with no such block lingers for a while.
    """

    def __init__(self) -> None:
        self._events: deque[tuple[tuple[str, ...], int]] = deque()  # with the change in blocks
        self._wake: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether someone waits
        self._lock = threading.Lock()
        self._blocks: Counter[str] = Counter()
        self._lingering: OrderedDict[str, float] = OrderedDict()  # until when
        self._changed: set[str] = set()
        self._told: set[str] = set()  # what the server takes us to hold

    def enter(self, ids: tuple[str, ...]) -> None:
        self._events.append((ids, 1))
        self._wake.put(False)

    def leave(self, ids: tuple[str, ...]) -> None:
        """The server hears of it with our next message."""
        self._events.append((ids, -1))

    def linger(self, ids: tuple[str, ...]) -> bool:
        """Returns whether that is news. Ids are renewed only now and then, which spares most spans any work."""
        due = time.monotonic() + LINGER_SECONDS - TIDY_SECONDS
        if news := any(self._lingering.get(id, 0.0) < due for id in ids):
            self._events.append((ids, 0))
            self._wake.put(False)
        return news

    def hurry(self) -> None:
        self._wake.put(True)

    def wait(self) -> None:
        """Until it is time to look for changes."""
        deadline = time.monotonic() + TIDY_SECONDS
        try:
            while not self._wake.get(timeout=max(0.0, deadline - time.monotonic())):
                deadline = min(deadline, time.monotonic() + GATHER_SECONDS)
        except queue.Empty:
            pass
        with self._lock:
            self._apply_events()

    def start_over(self) -> None:
        """On a new connection the server knows of nothing."""
        with self._lock:
            self._changed, self._told = {*self._blocks, *self._lingering}, set()

    def changes(self) -> AgentMessage:
        """What the server has yet to be told. The caller must tell it."""
        message = AgentMessage()
        with self._lock:
            self._apply_events()
            for id in self._changed:
                (message.release if id in self._told else message.hold).append(id)
            self._told ^= self._changed
            self._changed = set()
        return message

    def _apply_events(self) -> None:
        now = time.monotonic()
        for _ in range(len(self._events)):
            ids, change = self._events.popleft()
            for id in ids:
                self._count(id, change, now)
        lingering = self._lingering
        while lingering and (len(lingering) > MOST_LINGERING or next(iter(lingering.values())) < now):
            self._compare(lingering.popitem(last=False)[0])

    def _count(self, id: str, change: int, now: float) -> None:
        if change:
            self._blocks[id] += change
            if self._blocks[id] <= 0:
                del self._blocks[id]
        else:
            self._lingering[id] = now + LINGER_SECONDS
            self._lingering.move_to_end(id)
        self._compare(id)

    def _compare(self, id: str) -> None:
        if (id in self._blocks or id in self._lingering) == (id in self._told):
            self._changed.discard(id)
        else:
            self._changed.add(id)
