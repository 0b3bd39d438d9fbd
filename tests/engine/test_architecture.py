"""The architecture page names only what exists."""

import re
from typing import get_args

from spanwatch.control.kills import Reason, transition
from tests.docs import ROOT, blocks

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")


def rows(after: str) -> list[list[str]]:
    """The cells of the table whose heading starts like this."""
    table = PAGE[PAGE.index(after) :].partition("\n\n")[0]
    return [line.strip("|").split("|") for line in table.splitlines()[2:]]


def test_its_host_runs():
    [example] = blocks("architecture.md", "python")
    exec(example, {})


def test_its_paths_exist():
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", PAGE)
    assert len(paths) > 20
    assert [path for path in paths if not ((ROOT / "spanwatch" / path).exists() or (ROOT / path).exists())] == []


def test_its_table_of_reasons_is_the_transition_function():
    table = [
        (each, status.strip(" `")) for reasons, status, _ in rows("| Reason |") for each in re.findall(r"\w+", reasons)
    ]
    assert {reason for reason, _ in table} == set(get_args(Reason)) - {""}
    for number, (reason, status) in enumerate(table):
        assert transition(reason, *(earlier for earlier, _ in table[:number])) == (status, reason)
