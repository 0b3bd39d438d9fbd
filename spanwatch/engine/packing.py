"""Bounds the memory of open runs: those for which there is no room wait for their next step mostly as bytes."""

from spanwatch.engine.run import RunState

UNPACKED_SPANS = 150_000
GROWN_RUNS = 250  # packing more at once would hold up a kill, and meanwhile they would cost the garbage collector time


class Packing:
    def __init__(self, share: float) -> None:
        self.grown: dict[str, RunState] = {}  # the open runs that have been used since the last `make_room`
        self._share = share
        self._unpacked = 0

    def make_room(self) -> None:
        for run in self.grown.values():
            self.place(run)
        self.grown.clear()

    def keep_up(self) -> None:
        if len(self.grown) >= GROWN_RUNS:
            self.make_room()

    def place(self, run: RunState) -> None:
        self._unpacked -= run.counted
        run.counted = run.weight()
        if self._unpacked + run.counted > UNPACKED_SPANS * self._share:
            run.counted = 0
            run.pack()
        self._unpacked += run.counted

    def release(self, run: RunState) -> None:
        """The run is closing."""
        run.unpack()
        self.grown.pop(run.key, None)
        self._unpacked -= run.counted
        run.counted = 0
