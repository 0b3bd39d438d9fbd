"""Stops automatic kills for an agent when most of its runs draw one: then the detector is as suspect as the agent."""

from spanwatch.detectors import Fleet, FleetDetector, state


class Fuse(FleetDetector):
    """Hears of each run once, when it draws a kill or else when it closes, and publishes whether it has blown.

    Kills are heard of sooner than healthy runs, so it counts the runs that are still going as healthy too.
    """

    share: float = 0.5
    min_runs: int = 20
    max_runs: int = 100

    history: bytes = state(b"")  # a byte for each of the latest runs, 1 for a kill
    surplus: float = state(0.0)  # the kills beyond `share`, over the latest stretch of runs that has the most of them
    blown: bool = state(False)

    def on_report(self, fleet: Fleet, going: int) -> None:
        """`going` is 0 from a healthy run. One that draws a kill counts its agent's open runs, with itself."""
        killed = going > 0
        self.history = (self.history + bytes([killed]))[-self.max_runs :]
        recent_surplus = self.history.count(1) - self.share * len(self.history)
        self.surplus = max(self.surplus + killed - self.share, recent_surplus, 0.0)
        if len(self.history) < self.min_runs or recent_surplus <= 0:
            self._set(fleet, blown=False)
        elif killed and self.surplus > self.share * (going - 1):
            self._set(fleet, blown=True)

    def _set(self, fleet: Fleet, blown: bool) -> None:
        if blown != self.blown:
            self.blown, self.surplus = blown, 0.0
            fleet.publish(blown)
