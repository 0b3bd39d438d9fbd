"""How an agent records its runs."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from spanwatch.recording.masking import Masking


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """For `connect(record=...)`, where `True` stands for the defaults.

    `function` runs after all else. By default, `exit_wait` is as long as the server needs.
    """

    patterns: Sequence[str | re.Pattern[str]] = ()  # regular expressions for more things to mask
    function: Callable[[str], str] | None = None  # takes a text, and returns it masked
    megabytes: float = 32  # the memory for the content of all runs in the process
    exit_wait: float | None = None  # the seconds for which an exiting program waits for flags

    def __post_init__(self) -> None:
        self.masking()
        if not 4 <= self.megabytes < math.inf:
            raise ValueError(f"megabytes must be 4 or more, not {self.megabytes!r}")
        if self.exit_wait is not None and not 0 <= self.exit_wait < math.inf:
            raise ValueError(f"exit_wait is a number of seconds, not {self.exit_wait!r}")

    def masking(self) -> "Masking":
        from spanwatch.recording.masking import Masking  # an agent that does not record never loads it

        return Masking(self.patterns, self.function)
