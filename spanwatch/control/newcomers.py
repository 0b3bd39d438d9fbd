"""Tells agents that have had few runs from the rest. No rate says much of them, so people hear of single runs."""

from spanwatch.detectors import Fleet, FleetDetector, Run, Summary, state

RUNS = 100
WEEK = 7 * 86400.0
_SLACK_SECONDS = 3600.0  # by which the published time may lag, so that it is seldom sent


class RecentRuns(FleetDetector):
    """Publishes the time until which the agent will have had `RUNS` runs in the past week."""

    forget_after = WEEK

    times: list[int] = state([])  # of the latest runs
    until: float = state(0.0)

    @classmethod
    def run_subject(cls, run: Run) -> str | None:
        """A busy agent need not tell of every run."""
        return "" if (run.published(cls) or 0.0) < run.now + WEEK - _SLACK_SECONDS else None

    def on_close(self, fleet: Fleet, run: Summary) -> None:
        self.times = [*self.times[1 - RUNS :], int(fleet.now)]
        until = self.times[0] + WEEK
        if len(self.times) == RUNS and (until >= self.until + _SLACK_SECONDS or self.until <= fleet.now < until):
            self.until = until
            fleet.publish(until)


def is_newcomer(run: Run) -> bool:
    return bool((run.published(RecentRuns) or 0.0) <= run.now)
