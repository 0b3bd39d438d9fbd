"""Stops automatic kills for an agent when most of its runs draw one: then the detector is as suspect as the agent."""

from spanwatch.detectors import Fleet, FleetDetector, state


class Fuse(FleetDetector):
    """Hears of each run once, when it draws a kill or else when it closes, and publishes whether it has blown."""

    share: float = 0.5
    min_runs: int = 20
    max_runs: int = 100

    history: bytes = state(b"")  # a byte a run, 1 for a kill
    blown: bool = state(False)

    def on_report(self, fleet: Fleet, value: bool) -> None:
        self.history = (self.history + (b"\1" if value else b"\0"))[-self.max_runs :]
        runs = len(self.history)
        blown = runs >= self.min_runs and self.history.count(1) > self.share * runs
        if blown != self.blown:
            self.blown = blown
            fleet.publish(blown)
