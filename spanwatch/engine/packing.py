"""Bounds the memory of open runs: those for which there is no room wait for their next step as bytes."""

from spanwatch.engine.run import RunState

UNPACKED_SPANS = 150_000
# Each step of a packed run pays for all of its spans, so long runs are packed only in a far greater crowd.
LONG_RUN_SPANS = 32
LONG_RUNS_ROOM = 5  # times that of the others
RUNS_IN_USE = 100  # so few that they are still in the CPU's cache when they are packed, and that no kill waits for it


class Packing:
    def __init__(self, share: float) -> None:
        self.in_use: dict[str, RunState] = {}  # the open runs that have been unpacked since the last `make_room`
        self._share = share
        self._unpacked = 0

    def use(self, run: RunState) -> None:
        """It stays unpacked at least until the next call."""
        if len(self.in_use) >= RUNS_IN_USE:
            self.make_room()
        run.unpack()
        self.in_use[run.key] = run

    def make_room(self) -> None:
        for run in self.in_use.values():
            self._unpacked -= run.counted
            run.counted = run.weight()
            room = UNPACKED_SPANS * self._share * (LONG_RUNS_ROOM if run.counted > LONG_RUN_SPANS else 1)
            if self._unpacked + run.counted > room:
                run.counted = 0
                run.pack()
            self._unpacked += run.counted
        self.in_use.clear()

    def release(self, run: RunState) -> None:
        """The run is closing."""
        run.unpack()
        self.in_use.pop(run.key, None)
        self._unpacked -= run.counted
        run.counted = 0
