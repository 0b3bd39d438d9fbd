"""What is measured in each run or call, what such a sample belongs to, and sums over samples."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from math import inf
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from spanwatch.detectors.finding import Unit
from spanwatch.detectors.run import VERSIONS
from spanwatch.protocol.refusals import digest

Labels = dict[str, str]  # such as {"model": "gpt-4o"}

_WORDS = {"prompt_version": "prompt version", "agent_version": "version"}
LONGEST_NAME = 80  # characters, in a message
BLOCK = 10  # the samples in each of a series' newest blocks
MOST_BLOCKS = 40
SHARE_OF_LATER = 0.3  # a block may hold this share of the samples that follow it


@dataclass(frozen=True, slots=True, eq=False)
class Sign:
    name: str
    label: str  # what is measured, as a heading
    title: str  # what is wrong. It may hold {agent}, {subject}, and {grown}, as in "has doubled"
    advice: str = ""
    subject: str = ""  # signs with the same subject are a family: they move together, and make one finding
    unit: Unit = "share"  # a share's samples are 0 or 1, and its value is its amount
    # The least rise that matters: for a share, in the part that was good; for a score, in standard deviations; for all
    # else, in the logarithm.
    least: float = 0.05
    wander: float = 0.0  # how far it is taken to move by itself in some hours, until that is learned
    hours: float = 0.0  # how long a doubling must last, unless a release brought it
    sudden: bool = False  # it is compared with its latest samples, from which it has had no time to wander
    suspects: tuple[str, ...] = VERSIONS  # the labels that may be its cause, if not new
    fewest: int = 0  # bad samples, before it is worse
    warm_up: int = 20  # samples, before it has a usual level
    tested: bool = True  # if not, it only describes its family's change
    sample: str = "run"
    outage: bool = False  # the fleet's subject is a tool or a model, and is at fault


Reading = tuple[Sign, float, float]  # with the value that is tested, and the amount that is shown


@lru_cache(4096)
def key_of(dimension: str, value: str) -> int:
    return key_from(digest(dimension, value))


def key_from(digest: str) -> int:
    """It is the start of an erasure's digest, so that the erasure finds it."""
    return int(digest[:8], 16)


def has_key(labels: Labels, keys: set[int]) -> bool:
    return any(key_of(name, value) in keys for name, value in labels.items())


def drop_keys(keys: set[int], *tables: dict[int, Any]) -> bool:
    """Returns whether any was there."""
    return bool([table.pop(key) for table in tables for key in keys & table.keys()])


def named(labels: Labels) -> str:
    """Such as "prompt version p13 and version 2.0"."""
    return " and ".join(f"{_WORDS.get(name, name)} {value[:LONGEST_NAME]}" for name, value in labels.items())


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
    """The same samples, with room for more blocks. Blocks grow with their age, so the latest moments stay sharp."""
    if len(blocks) < MOST_BLOCKS:
        return blocks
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
