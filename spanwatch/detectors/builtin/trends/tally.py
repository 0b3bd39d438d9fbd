"""Sums over samples, and a bounded series of such sums."""

from collections.abc import Iterable
from itertools import pairwise
from math import inf

from msgspec import Struct
from msgspec.structs import astuple

BLOCK = 10  # the samples in each of a series' newest blocks
MOST_BLOCKS = 40
SHARE_OF_LATER = 0.3  # a block may hold this share of the samples that follow it


class Tally(Struct, array_like=True, gc=False):
    """People are shown a sample's amount, such as dollars. The tests use its value, such as their logarithm."""

    start: float
    samples: int = 0
    amount: float = 0.0
    # In the rest, a sample that says little new has less weight.
    weight: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    times: float = 0.0

    def add(self, now: float, value: float, amount: float, weight: float) -> None:
        self.samples += 1
        self.weight += weight
        self.times += weight * now
        self.amount += amount
        if value:
            self.total += weight * value
            self.squares += weight * value * value

    def plus(self, other: "Tally", sign: int = 1) -> "Tally":
        return Tally(
            self.start,
            self.samples + sign * other.samples,
            self.amount + sign * other.amount,
            self.weight + sign * other.weight,
            self.total + sign * other.total,
            self.squares + sign * other.squares,
            self.times + sign * other.times,
        )

    @property
    def average(self) -> float:
        """Of the amounts."""
        return self.amount / self.samples if self.samples else 0.0

    @property
    def mean(self) -> float:
        """Of the values."""
        return self.total / self.weight if self.weight > 0 else 0.0

    @property
    def variance(self) -> float:
        return max(self.squares - self.total * self.mean, 0.0) / (self.weight - 1) if self.weight > 1 else 0.0

    @property
    def middle(self) -> float:
        """The samples' mean time."""
        return self.times / self.weight if self.weight > 0 else self.start


def summed(blocks: Iterable[Tally]) -> Tally:
    starts, *columns = zip(*map(astuple, (Tally(inf), *blocks)), strict=True)
    return Tally(min(starts), *map(sum, columns))


def thinned(blocks: list[Tally]) -> list[Tally]:
    """The same samples in fewer blocks. Blocks grow with their age, so the latest moments stay sharp."""
    share = SHARE_OF_LATER
    while len(blocks) > MOST_BLOCKS * 3 // 4:
        kept, later = [blocks[-1]], 0
        for block in reversed(blocks[:-1]):
            if block.samples + kept[-1].samples <= share * later:
                kept[-1] = block.plus(kept[-1])
            else:
                later += kept[-1].samples
                kept.append(block)
        blocks, share = kept[::-1], share * 1.5
    return blocks


def ended_by(blocks: list[Tally], moment: float) -> list[Tally]:
    return [block for block, following in pairwise(blocks) if following.start <= moment]
