"""Learns what an agent's runs usually do, too slowly to take an outage for a habit."""

from msgspec import Struct

from spanwatch.detectors import Fleet, FleetDetector, Run, state
from spanwatch.detectors.base import DAY

FEW, ENOUGH = 3, 20  # runs, after which a share is published. From then on it changes once a day
MOST_NAMES = 256
BLOCK_RUNS = 500


class Tally(Struct, array_like=True, gc=False):
    runs: float = 0
    hits: float = 0
    settled_at: float = 0.0


class Usual(FleetDetector):
    """One instance for each agent. A run reports a dict, which says of each name whether it happened."""

    tallies: dict[str, Tally] = state({})
    shares: dict[str, tuple[float, bool]] = state({})  # each with whether it rests on enough runs

    @classmethod
    def share(cls, run: Run, name: str, early: bool = False) -> float:
        """The share of runs in which it happened, or 0 if that is not known yet. `early` makes do with a few runs."""
        share, settled = (run.published(cls) or {}).get(name, (0.0, False))
        return share if settled or early else 0.0

    def on_report(self, fleet: Fleet, value: dict[str, bool]) -> None:
        for name, hit in value.items():
            if (tally := self.tallies.get(name)) is None:
                tally = self._add(name)
            tally.runs += 1
            tally.hits += hit
            settles = tally.runs >= ENOUGH and fleet.now >= tally.settled_at + DAY
            if settles or (tally.runs == FEW and not tally.settled_at):
                self.shares[name] = round(tally.hits / tally.runs, 2), settles
                fleet.publish(dict(self.shares))
            if settles:
                self.tallies[name] = Tally(tally.runs / 2, tally.hits / 2, fleet.now)  # so that old days fade

    def _add(self, name: str) -> Tally:
        if len(self.tallies) >= MOST_NAMES:
            rarest = min(self.tallies, key=lambda known: self.tallies[known].runs)
            del self.tallies[rarest]
            self.shares.pop(rarest, None)
        return self.tallies.setdefault(name, Tally())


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
