"""How often to do a chore whose size grows with the input."""

import time


class Cadence:
    """Seldom under light load, which saves round trips. Often under heavy load, so that no kill waits for a big one."""

    def __init__(self, shortest: float, longest: float, steps: int) -> None:
        """Between those bounds in seconds, it aims at one chore for so many steps."""
        self._shortest, self._longest, self._steps = shortest, longest, steps
        self._asked = time.monotonic()

    def pause(self, steps: int) -> float:
        """The seconds until the next chore, given the steps that have come since the last call."""
        before, self._asked = self._asked, time.monotonic()
        if not steps:
            return self._longest
        return min(max((self._asked - before) * self._steps / steps, self._shortest), self._longest)
