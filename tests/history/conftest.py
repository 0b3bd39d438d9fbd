from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from tests.history.making import NOW


@pytest.fixture
def new_history(tmp_path: Path) -> Iterator[Callable[..., History]]:
    """Makes empty histories with the given settings, whose clock stands at NOW."""
    made: list[History] = []

    def make(**settings: float) -> History:
        made.append(History(tmp_path / f"history-{len(made)}.db", HistorySettings(**settings), lambda: NOW))
        return made[-1]

    yield make
    for history in made:
        history.close()
