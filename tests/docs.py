"""Reads the examples out of the manual, so that tests can run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A fenced block is matched too, so that a comment in it is not taken for a heading.
_HEADING = re.compile(r"^```.*?^```$|^(#+) ([^\n]*)", re.DOTALL | re.MULTILINE)


def sections(page: str) -> dict[str, str]:
    """The text under each heading, with its subsections, by the heading's anchor."""
    headings = [found for found in _HEADING.finditer(page) if found[1]]
    by_anchor: dict[str, str] = {}
    for number, heading in enumerate(headings):
        ends = (later.start() for later in headings[number + 1 :] if len(later[1]) <= len(heading[1]))
        anchor = re.sub(r"[^\w -]", "", heading[2]).lower().replace(" ", "-")
        by_anchor.setdefault(anchor, page[heading.end() : next(ends, None)])
    return by_anchor


def page_text(page: str) -> str:
    """`page` is a path from the project's root or from docs/. With `#anchor`, it is only that section."""
    name, _, anchor = page.partition("#")
    whole = (ROOT / name if (ROOT / name).is_file() else ROOT / "docs" / name).read_text("utf-8")
    return sections(whole)[anchor] if anchor else whole


def blocks(page: str, language: str) -> list[str]:
    """The fenced blocks in that language."""
    return re.findall(rf"^```{language}\n(.*?)^```$", page_text(page), re.DOTALL | re.MULTILINE)
