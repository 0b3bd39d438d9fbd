"""The `[detectors.loop]` table."""

from typing import Annotated, Literal

from pydantic import Field

from spanwatch.detectors.base import BaseDetector
from spanwatch.spans.patterns import fits

Treatment = Literal["proof", "never"]


class LoopSettings(BaseDetector):
    notify_at: float = 3.0
    steer_at: float = 4.0
    kill_at: Annotated[float, Field(gt=0)] = 15.0
    patience: Annotated[int, Field(ge=1)] = 500
    max_waste_usd: Annotated[float, Field(gt=0)] = 10.0
    habit_runs: Annotated[int, Field(ge=1)] = 50
    polls: int = 30
    wait_seconds: float = 1800.0
    tools: dict[str, Treatment] = {}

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
