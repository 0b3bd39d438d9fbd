"""Cumulative-sum tests: they find a lasting change in few samples, and tell when it is over."""

from math import log, sqrt

from msgspec import Struct

ODDS = 10.0  # the log of the odds for a rise at which its alarm fires
WARM_UP = 20  # samples, before which there is no usual rate to rise from
UNHEARD = 86400.0  # seconds until an alarm with no new samples resolves: what nobody calls has not recovered
MEMORY = 2000  # samples: older ones fade, and a change that lasts this long is the new normal


class Alarm(Struct, array_like=True, gc=False):
    """Adds up evidence. It fires when the sum reaches the limit, and stops only when the sum is back at zero."""

    level: float = 0.0
    firing: bool = False
    samples: int = 0  # since the level was last zero
    total: float = 0.0  # of their values

    def add(self, value: float, evidence: float, limit: float) -> None:
        if not self.level:
            self.samples, self.total = 0, 0.0
        self.samples += 1
        self.total += value
        self.level = min(max(self.level + evidence, 0.0), limit)
        self.firing = self.level == limit or (self.firing and self.level > 0)

    @property
    def mean(self) -> float:
        return self.total / self.samples

    def clear(self) -> None:
        self.level, self.firing = 0.0, False


class Proportion(Struct, array_like=True):
    """Learns how often something goes wrong, and fires when it goes wrong much more often."""

    alarm: Alarm
    samples: float = 0.0
    hits: float = 0.0
    repeats: float = 0.0  # hits in a run that had one before
    new_repeats: int = 0  # among the alarm's samples

    @property
    def usual(self) -> float:
        return self.hits / self.samples if self.samples else 0.0

    def add(self, hit: bool, repeat: bool = False) -> None:
        alarm = self.alarm
        if not alarm.level:
            if not hit or self.samples < WARM_UP:
                self.samples += 1
                self.hits += hit
                self.repeats += repeat
                return
            self.new_repeats = 0
        self.new_repeats += repeat
        # A short history may have been lucky, so test against a rate on the high side of it.
        low = min(max((self.hits + 2 + sqrt(self.hits) / 2) / (self.samples + 4), 0.01), 0.99)
        high = low + 0.28 * (1 - low)
        evidence = log(high / low) if hit else log((1 - high) / (1 - low))
        was_firing = alarm.firing
        alarm.add(hit, evidence * self._independence() if repeat else evidence, ODDS)
        if alarm.samples >= MEMORY:
            self.samples, self.hits, self.repeats = alarm.samples, alarm.total, self.new_repeats
            alarm.clear()
        elif not alarm.level and not was_firing:
            # Samples are learned only once they prove ordinary, so that a rise cannot hide itself.
            kept = min(1.0, MEMORY / (self.samples + alarm.samples))
            self.samples = (self.samples + alarm.samples) * kept
            self.hits = (self.hits + alarm.total) * kept
            self.repeats = (self.repeats + self.new_repeats) * kept

    def _independence(self) -> float:
        """A run's further hits are news only as far as history shows that hits do not cluster inside runs."""
        return max(0.0, 1 - 3 * self.repeats / (self.hits + 1)) * min(1.0, self.samples / 200)
