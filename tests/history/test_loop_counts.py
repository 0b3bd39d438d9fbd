"""A run's page tells each turn's row and count."""

import re
import subprocess

from spanwatch.detectors.builtin.loop.table import LoopSettings
from spanwatch.history.views.loop_counts import loop_counts
from spanwatch.testing import Simulation, Trace
from tests.detectors.loop.making import MOVE, SEARCH, conversation, run
from tests.history import making
from tests.support.server import SPANWATCH


def told(trace: Trace, settings: LoopSettings | None = None) -> list[str]:
    counts = loop_counts(Simulation().steps(trace), set(), settings or LoopSettings())
    return [f"{each.row} {each.count}" for span in trace.spans if (each := counts.get(span.span_id))]


def test_each_row_has_its_own_count() -> None:
    reread, poll = ("get", {}, "one"), ("job", {}, {"status": "running"})
    assert told(run(SEARCH, reread, MOVE, SEARCH, SEARCH, reread, reread, MOVE, poll, poll)) == [
        *["new 0"] * 3,
        *("uncounted 0", "stuck 1", "uncounted 0", "probably stuck 2", "any repeat 3", "new 0", "waiting 1"),
    ]


def test_a_turn_is_marked_once_by_its_best_call() -> None:
    assert told(run(SEARCH, SEARCH, SEARCH).tool(*MOVE)) == ["new 0", "stuck 1", "new 0"]


def test_calls_that_only_prompts_tell_of_are_marked_too() -> None:
    assert told(conversation([SEARCH] * 4)) == ["new 0", "stuck 1", "stuck 2"]


def test_the_settings_for_a_tool_hold() -> None:
    settings = LoopSettings()
    settings.tools = {"search": "never", "move": "proof"}
    assert told(run(SEARCH, SEARCH, MOVE, MOVE), settings) == [*["new 0"] * 3, "forbidden 1"]


def test_a_run_whose_steps_are_gone_has_no_rows(new_history) -> None:
    history, summary = new_history(), making.run(1, turns=3)
    history.write([], [summary])
    assert [row.loop for row in making.detail(history, 1).steps] == [None] * 6
    history.write(making.steps_of(summary))
    assert any(row.loop for row in making.detail(history, 1).steps)


def test_the_page_of_a_replay_goes_by_the_settings(tmp_path) -> None:
    (tmp_path / "spans.json").write_bytes(run(SEARCH, SEARCH, SEARCH).json())
    (tmp_path / "never.toml").write_text("[detectors.loop.tools]\nsearch = 'never'\n")

    def marks(*options: str) -> list[str]:
        subprocess.run([*SPANWATCH, "replay", "spans.json", "--html", "page.html", *options], cwd=tmp_path, check=True)
        return re.findall(r'class="tag loop[^>]*>([^<]*)', (tmp_path / "page.html").read_text("utf-8"))

    assert any("stuck" in mark for mark in marks())
    assert marks("--config", "never.toml") == []
