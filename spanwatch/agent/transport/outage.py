"""Says once that the server is out of reach, and paces the attempts to get it back."""

import logging
import random
import threading

log = logging.getLogger("spanwatch")

FIRST_WAIT = 0.05
LONGEST_WAIT = 2.0
LONGEST_RETRY_AFTER = 60.0


class Outage:
    """Shared by the threads of one link, each under the name of its job."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._waits: dict[str, float] = {}
        self._lock = threading.Lock()
        self._jitter = random.Random()  # the global one belongs to the user, who may have seeded it

    def failed(self, job: str, error: Exception) -> float:
        """Note a failure, and return the seconds to wait before the next try."""
        with self._lock:
            first = not self._waits
            wait = self._waits[job] = min(self._waits.get(job, FIRST_WAIT / 2) * 2, LONGEST_WAIT)
        if first:
            cause = str(error) or type(error).__name__
            log.warning(
                "spanwatch at %s is unavailable (%s); the agent goes on, and we keep trying", self._address, cause
            )
        return max(wait * self._jitter.uniform(0.5, 1), min(getattr(error, "retry_after", 0.0), LONGEST_RETRY_AFTER))

    def worked(self, job: str) -> None:
        with self._lock:
            over = self._waits.pop(job, None) and not self._waits
        if over:
            log.info("spanwatch at %s is back", self._address)
