"""The server's time of day. It runs on the monotonic clock, so that a step of the system clock kills no run, deletes
nothing and holds no alert.

It is compared with a reference: the system clock, or on Kafka the broker's, which all workers share. Only a difference
that lasts is followed, as after a virtual machine was paused, or when the server started on a wrong clock.
"""

import logging
import sys
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path

import msgspec

log = logging.getLogger(__name__)

TOLERANCE_SECONDS = 1.0
LASTING_SECONDS = 300.0
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

# Unlike time.monotonic, these go on while a laptop sleeps.
if sys.platform == "linux":
    uptime = partial(time.clock_gettime, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    uptime = partial(time.clock_gettime, time.CLOCK_MONOTONIC)
else:
    uptime = time.monotonic


class SteadyClock:
    """Each clock is known by its origin: what it would have shown when `uptime` was 0."""

    def __init__(self) -> None:
        self._origin = time.time() - uptime()
        self._brokers_origin: float | None = None
        self._broker_heard = 0.0  # an idle worker may not hear it for hours
        self._difference = 0.0  # of the reference, while there is one
        self._differs_since = 0.0
        self._file: Path | None = None

    def now(self) -> float:
        return self._origin + uptime()

    def hear_broker(self, stamp: float, asked: float) -> None:
        """The broker's clock showed `stamp` at some moment since the uptime `asked`. The first is taken at once."""
        origin = min(max(self._origin, stamp - uptime()), stamp - asked)
        if self._brokers_origin is None and abs(difference := origin - self._origin) > TOLERANCE_SECONDS:
            log.warning("Kafka's clock is %s this machine's. Workers go by Kafka's", _in_words(difference))
            self._origin = origin
        self._brokers_origin, self._broker_heard = origin, asked

    def review(self) -> bool:
        """Call it every few seconds. True if the clock has just been set."""
        if self._brokers_origin is None:
            reference, difference, seen = "the system clock", time.time() - self.now(), uptime()
        else:
            reference, difference, seen = "Kafka's clock", self._brokers_origin - self._origin, self._broker_heard
        if abs(difference) <= TOLERANCE_SECONDS:
            self._difference = 0.0
        elif abs(difference - self._difference) > TOLERANCE_SECONDS:
            self._difference, self._differs_since = difference, uptime()
            log.warning(
                "%s has jumped, and is %s ours. It is followed if that lasts for %g s",
                *(reference, _in_words(difference), LASTING_SECONDS),
            )
        elif seen >= self._differs_since + LASTING_SECONDS:
            log.warning("%s has stayed %s ours, and is followed from now on", reference, _in_words(difference))
            self._origin += difference
            self._difference = 0.0
            self.save()
            return True
        return False

    def save(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.write_bytes(msgspec.json.encode({_BOOT_ID.read_text().strip(): self._origin}))

    def resume(self, path: Path) -> None:
        """So that a restart during a jump goes on with the same time. Only Linux says which boot an uptime is of."""
        self._file = path
        with suppress(OSError, msgspec.DecodeError, KeyError):
            saved = msgspec.json.decode(path.read_bytes(), type=dict[str, float])[_BOOT_ID.read_text().strip()]
            if abs(saved - self._origin) > TOLERANCE_SECONDS:
                self._origin = saved


def _in_words(difference: float) -> str:
    return f"{timedelta(seconds=round(abs(difference)))} {'ahead of' if difference > 0 else 'behind'}"


steady = SteadyClock()
now = steady.now
