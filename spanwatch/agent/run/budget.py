"""The most that one run may use."""

import math
from dataclasses import dataclass

from spanwatch.protocol.stamps import BUDGET, Stamps


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The server kills the run once it passes any of these. A step is a model call or a tool call."""

    usd: float | None = None
    tokens: int | None = None
    steps: int | None = None
    seconds: float | None = None

    def __post_init__(self) -> None:
        for name, limit in vars(self).items():
            number = isinstance(limit, int | float) and not isinstance(limit, bool)
            if limit is not None and not (number and 0 < limit < math.inf):
                raise ValueError(f"a budget's {name} must be a positive number, not {limit!r}")

    def stamps(self) -> Stamps:
        return {BUDGET[name]: limit for name, limit in vars(self).items() if limit is not None}
