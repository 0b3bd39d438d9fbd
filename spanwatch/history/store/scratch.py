"""A history that lasts for one command, so that reports on files are made as a server's are."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from spanwatch.control.records import FindingRecord
from spanwatch.detectors.run import Summary
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store.writer import History
from spanwatch.protocol.step import Step

_BATCH = 5000


class Scratch:
    """Takes a replay's input and output as they pass."""

    def __init__(self, history: History) -> None:
        self.history = history

    def steps(self, batches: Iterable[list[Step]]) -> Iterator[list[Step]]:
        held: list[Step] = []
        for batch in batches:
            yield batch
            held += batch
            if len(held) >= _BATCH:
                self.history.write(held)
                held = []
        self.history.write(held)

    def output(self, items: Iterable[FindingRecord | Summary]) -> Iterator[FindingRecord | Summary]:
        held: list[FindingRecord | Summary] = []
        for item in items:
            yield item
            held.append(item)
            if len(held) >= _BATCH:
                self._write(held)
                held = []
        self._write(held)

    def _write(self, items: list[FindingRecord | Summary]) -> None:
        summaries = [item for item in items if isinstance(item, Summary)]
        self.history.write((), summaries, [item for item in items if isinstance(item, FindingRecord)])


@contextmanager
def scratch() -> Iterator[Scratch]:
    with (
        TemporaryDirectory(prefix="spanwatch-") as folder,
        closing(History(Path(folder, "history.db"), HistorySettings())) as history,
    ):
        yield Scratch(history)
