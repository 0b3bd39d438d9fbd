"""Steps a process's system clock while it runs, with libfaketime."""

from pathlib import Path

from tests.support.programs import require


class SystemClock:
    def __init__(self, folder: Path) -> None:
        require("faketime")
        self._file = folder / "clock-offset"
        self.step("+0")
        self.env = {
            "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",  # a real step leaves that clock alone too
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        }

    def step(self, offset: str) -> None:
        """From the true time, such as "+20m" or "-40d"."""
        self._file.with_suffix(".new").write_text(offset)
        self._file.with_suffix(".new").rename(self._file)
