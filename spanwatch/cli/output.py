"""What commands print: for terminals, spreadsheets and programs. In all of it, text from spans stays text."""

import csv
import json
import sys
import unicodedata
from collections.abc import Collection, Iterable, Sequence

from spanwatch.common.figures import utc
from spanwatch.common.terminal import plain

_WIDEST = 60


def moment(time: float) -> str:
    return f"{utc(time)}Z"


def warn(message: str) -> None:
    print(f"spanwatch: {plain(message)}", file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[int] = (0,)) -> None:
    """The columns in `left` hold words, and the others numbers."""
    from rich.cells import cell_len

    lines = [[plain(cell) for cell in row] for row in (header, *rows)]
    widths = [min(_WIDEST, max(map(cell_len, column))) for column in zip(*lines, strict=True)]
    for line in lines:
        pads = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        print("  ".join(cell + pads[at] if at in left else pads[at] + cell for at, cell in enumerate(line)).rstrip())


def print_words(header: Sequence[str], rows: Sequence[Sequence[str]], if_none: str) -> None:
    """A table that has no numbers, and may have no rows."""
    if rows:
        print_table(header, rows, left=range(len(header)))
    else:
        print(if_none)


def print_csv(header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    # Text is always quoted, or a spreadsheet that splits on ";" could find a formula in the middle of it.
    writer = csv.writer(sys.stdout, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, header))
    writer.writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = plain(value)
    return f"'{text}" if unicodedata.normalize("NFKC", text).lstrip().startswith(("=", "+", "-", "@")) else text


def print_json(value: object, indent: bool = True) -> None:
    """In ASCII, so that no control character reaches a terminal."""
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2 if indent else None).replace("\x7f", "\\u007f"))
