"""Interrupts a detector that hangs, and ends a process that is wedged."""

import logging
import os
import signal
import threading
from types import FrameType

from spanwatch.detectors.plugin import HUNG_SECONDS, HookCall, Hung, running

log = logging.getLogger(__name__)

EXIT_WEDGED = 70


class Watchdog(threading.Thread):
    """Each part that must keep moving calls `beat`. Time counts in this thread's own ticks, so a process that was
    paused as a whole is not taken for a wedged one."""

    def __init__(self) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.limit = 30.0
        self._silent: dict[str, int] = {}
        self._main = threading.get_ident()
        self._hook: HookCall | None = None
        if hasattr(signal, "SIGUSR2"):
            signal.signal(signal.SIGUSR2, self._interrupt)

    def beat(self, part: str) -> None:
        self._silent[part] = 0

    @property
    def stuck(self) -> str | None:
        """A part that is half way to the limit, for the liveness probe."""
        return next((part for part, seconds in list(self._silent.items()) if seconds > self.limit / 2), None)

    def run(self) -> None:
        in_hook, never = 0, threading.Event()
        while not never.wait(1):  # time.sleep fails where libfaketime steps the clock
            hook = running()
            plugin = hook[0] if hook else None
            in_hook = in_hook + 1 if hook and hook is self._hook else 0
            self._hook = hook
            if plugin and in_hook == plugin.hung_seconds and hasattr(signal, "SIGUSR2"):
                signal.pthread_kill(self._main, signal.SIGUSR2)
            if plugin and in_hook > max(self.limit, 2 * HUNG_SECONDS):
                self._exit(f"detector {plugin.name} hangs and cannot be interrupted")
            for part in list(self._silent):
                seconds = self._silent[part] = self._silent.get(part, 0) + 1
                if seconds > self.limit and not hook:
                    self._exit(f"{part} has made no progress for {seconds} s")

    def _interrupt(self, _number: int, _frame: FrameType | None) -> None:
        if (hook := running()) and hook is self._hook:
            plugin, _ = hook
            raise Hung(f"watchdog: it has hung for {plugin.hung_seconds} s")

    def _exit(self, cause: str) -> None:
        log.critical("watchdog: %s; exiting", cause)
        os._exit(EXIT_WEDGED)
