"""Sets up a process that runs the engine."""

import gc
import importlib
import logging
import sys
from contextlib import suppress

from spanwatch.common.terminal import plain
from spanwatch.streams.watchdog import Watchdog

# Asked for in turn where the hard limit says "unlimited". macOS refuses the first.
MOST_FILES = (2**20, 10_240)


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))


def _raise_file_limit() -> None:
    """Each agent takes an open file. The usual soft limit of 1,024 is only there for programs that use select()."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in MOST_FILES if hard == resource.RLIM_INFINITY else (hard,):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return


def prepare(server: bool = False) -> Watchdog:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s" if server else "spanwatch: %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("spanwatch").setLevel(logging.INFO if server else logging.WARNING)
    if server:
        _raise_file_limit()
        sys.setswitchinterval(0.001)  # a kill crosses threads, and waits this long at each if another is busy
        importlib.import_module("river.stats")  # or the first cost baseline would hold up kills while it loads
    # Runs hold no cycles, and walking 100,000 of them would hold up a kill. Collect seldom.
    gc.freeze()
    gc.set_threshold(50_000, 50, 100)
    watchdog = Watchdog()
    watchdog.start()
    return watchdog
