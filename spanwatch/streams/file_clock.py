"""Arrival times for spans from files."""

from spanwatch.protocol.step import Step

FAR_SECONDS = 180 * 86400
MOST_VOTES = 1000


class FileClock:
    """A span arrives as it ends, unless its clock is years from that of the spans around it. Then it arrives with
    them, or it would close every run and age every baseline. When such spans outnumber the rest, time has moved."""

    def __init__(self) -> None:
        self._now = 0.0
        self._votes = 0

    def stamp(self, steps: list[Step]) -> None:
        """`steps` are in order of their end."""
        if steps and self._now - FAR_SECONDS < steps[0].arrival and steps[-1].arrival < self._now + FAR_SECONDS:
            self._now, self._votes = steps[-1].arrival, min(self._votes + len(steps), MOST_VOTES)
            return
        if len(steps) > self._votes:
            self._now, self._votes = steps[len(steps) // 2].arrival, len(steps)
        for step in steps:
            if abs(step.arrival - self._now) < FAR_SECONDS:
                self._now, self._votes = step.arrival, min(self._votes + 1, MOST_VOTES)
            elif self._votes:
                step.arrival, self._votes = self._now, self._votes - 1
            else:
                self._now = step.arrival
