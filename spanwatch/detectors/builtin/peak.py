"""The highest count that recent runs have reached."""

from msgspec import Struct

BLOCK_RUNS = 500


class Peak(Struct, array_like=True, gc=False):
    """It covers this block of runs and the one before, so that an old extreme fades."""

    runs: int = 0
    in_block: int = 0
    in_last_block: int = 0

    def add(self, count: int) -> None:
        if self.runs % BLOCK_RUNS == 0:
            self.in_last_block, self.in_block = self.in_block, 0
        self.runs += 1
        self.in_block = max(self.in_block, count)

    @property
    def highest(self) -> int:
        return max(self.in_block, self.in_last_block)
