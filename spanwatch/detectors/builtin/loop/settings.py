"""The `[detectors.loop]` table."""

from typing import Annotated, Literal

from pydantic import Field

from spanwatch.detectors.base import BaseDetector
from spanwatch.spans.patterns import fits

Treatment = Literal["proof", "never"]


class LoopSettings(BaseDetector):
    notify_at: float = 3.0  # the points at which a run notifies
    steer_at: float = 4.0  # the points at which it gets a hint
    kill_at: Annotated[float, Field(gt=0)] = 15.0  # the stuck turns at which it is killed
    patience: Annotated[int, Field(ge=1)] = 500  # the repeats of any kind at which it is killed
    max_waste_usd: Annotated[float, Field(gt=0)] = 10.0  # repeats that cost this, and half of the run, kill
    habit_runs: Annotated[int, Field(ge=1)] = 50  # how many runs must use a tool before its habit counts
    polls: int = 30  # the checks at which a wait notifies
    wait_seconds: float = 1800.0  # the least time for which a run may wait
    tools: dict[str, Treatment] = {}  # by pattern: whether any repeat is a loop, or none is

    @classmethod
    def check_settings(cls) -> None:
        if not 0 < cls.notify_at <= cls.steer_at:
            raise ValueError("notify_at and steer_at must be above 0, and in that order")
        if cls.polls < 1 or cls.wait_seconds < 0:
            raise ValueError("polls must be at least 1, and wait_seconds at least 0")

    def treatment(self, tool: str) -> Treatment | None:
        """The tool's own entry in `tools`, or else that of the first pattern that it matches."""
        if tool in self.tools:
            return self.tools[tool]
        return next((treatment for pattern, treatment in self.tools.items() if fits(tool, pattern)), None)
