"""Says once that the server is out of reach, and paces the attempts to get it back."""

import logging
import random
import threading

from spanwatch.agent.transport.base import Cargo, Outlet, Rejected

log = logging.getLogger("spanwatch")

FIRST_WAIT = 0.05
LONGEST_WAIT = 2.0
LONGEST_RETRY_AFTER = 60.0

jitter = random.SystemRandom().uniform  # the global generator belongs to the user, who may have seeded it


class Outage:
    """Shared by the threads of one link, each under the name of its job."""

    def __init__(self, address: str) -> None:
        self.closing = threading.Event()
        self.failing: dict[str, float] = {}  # each job's latest wait
        self._address = address
        self._lock = threading.Lock()

    def deliver(self, outlet: Outlet, cargo: Cargo, body: bytes, trace_id: str) -> None:
        """Try until the server has taken it or rejected it, or the link closes."""
        while not self.closing.is_set():
            try:
                outlet.send(cargo, body, trace_id)
            except Rejected as error:
                log.warning("spanwatch refused a request with %s: %s", cargo, error)
            except Exception as error:
                self.closing.wait(self.failed(cargo, error))
                continue
            self.worked(cargo)
            return

    def failed(self, job: str, error: Exception) -> float:
        """Note a failure, and return the seconds to wait before the next try."""
        with self._lock:
            first = not self.failing
            wait = self.failing[job] = min(self.failing.get(job, FIRST_WAIT / 2) * 2, LONGEST_WAIT)
        if first and not self.closing.is_set():
            cause = str(error) or type(error).__name__
            log.warning(
                "spanwatch at %s is unavailable (%s); the agent goes on, and we keep trying", self._address, cause
            )
        return max(wait * jitter(0.5, 1), min(getattr(error, "retry_after", 0.0), LONGEST_RETRY_AFTER))

    def worked(self, job: str) -> None:
        with self._lock:
            over = self.failing.pop(job, None) and not self.failing
        if over:
            log.info("spanwatch at %s is back", self._address)
