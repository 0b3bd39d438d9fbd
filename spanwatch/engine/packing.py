"""Bounds the memory of open runs: those for which there is no room wait for their next step mostly as bytes."""

from spanwatch.engine.run import RunState
from spanwatch.protocol.step import Step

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

    def last_steps(self, batch: list[Step]) -> dict[str, Step]:
        """By trace, the steps after which to `settle` a run, if the batch has so many that `keep_up` would place them.

        Packed then, a run is still in the CPU's cache, and the next one reuses its memory.
        """
        last = {step.trace_id: step for step in batch}
        return last if len(last) >= GROWN_RUNS else {}

    def settle(self, run: RunState) -> None:
        self.grown.pop(run.key, None)
        self.place(run)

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
