"""Reads the examples out of the manual, so that tests can run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def blocks(page: str | Path, language: str) -> list[str]:
    """The fenced blocks in that language. `page` is a path from the project's root, or a name under docs/."""
    path = ROOT / page if (ROOT / page).is_file() else ROOT / "docs" / page
    return re.findall(rf"^```{language}\n(.*?)^```$", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)
