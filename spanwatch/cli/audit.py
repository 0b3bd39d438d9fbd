"""`spanwatch audit` and `spanwatch review`."""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Annotated, Any

import typer

from spanwatch.cli._history import server_source
from spanwatch.cli._options import DEFAULT_SERVER, Author, Server
from spanwatch.cli._tables import TableFormat, print_csv, print_json, print_table
from spanwatch.common.errors import UserError

app = typer.Typer()

_DONE = {True: "Marked {} right.", False: "Marked {} wrong.", None: "Took back the verdict on {}."}

Limit = Annotated[int, typer.Option(min=1, help="The most lines.")]


@app.command()
def audit(limit: Limit = 50, format: TableFormat = TableFormat.TEXT, server: Server = DEFAULT_SERVER) -> None:
    """List every signal, sent or withheld, and every order: who or what gave it, and why."""
    from spanwatch.history.views import audit as views

    entries = _newest(server, "/api/audit", views.audit, "entries", limit)
    text = ("time", "event", "by", "outcome", "target", "trace_id", "reason")
    _print(entries, format, views.AuditEntry.__struct_fields__, text, "The audit log is empty.")


@app.command()
def review(
    right: Annotated[list[str] | None, typer.Option(metavar="ID", help="Mark this kill or finding right.")] = None,
    wrong: Annotated[list[str] | None, typer.Option(metavar="ID", help="Mark this kill or finding wrong.")] = None,
    undo: Annotated[list[str] | None, typer.Option(metavar="ID", help="Take back the verdict on this one.")] = None,
    limit: Limit = 50,
    format: TableFormat = TableFormat.TEXT,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """List the stopped runs that nobody has reviewed, or give a verdict on some."""
    from getpass import getuser

    from spanwatch.cli._client import call
    from spanwatch.history.views.kills import KillLine, recent_kills

    marks = {True: set(right or ()), False: set(wrong or ()), None: set(undo or ())}
    if any(one & other for one, other in combinations(marks.values(), 2)):
        raise UserError("a finding cannot be both --right and --wrong, or marked and undone at once")
    for mark, ids in marks.items():
        for id in sorted(ids):
            call(server, "POST", "/api/verdicts", {"finding_id": id, "right": mark, "author": author or getuser()})
            print(_DONE[mark].format(id))
    if not any(marks.values()):
        kills = _newest(server, "/api/review", recent_kills, "kills", limit)
        text = ("time", "id", "agent", "detector", "status", "trace_id", "reason")
        _print(kills, format, KillLine.__struct_fields__, text, "Nothing to review.")


def _newest(server: str, path: str, view: Callable[..., Any], field: str, limit: int) -> list[Any]:
    from spanwatch.history.views.query import Page

    ask, before = server_source(server), None
    found: list[Any] = []
    while len(found) < limit:
        page = ask(path, view, Page(before=before, limit=min(limit, 1000)))
        found += getattr(page, field)
        if (before := page.next) is None:
            break
    return found[:limit]


def _print(items: list[Any], format: TableFormat, columns: Sequence[str], text: Sequence[str], if_none: str) -> None:
    from spanwatch.common.figures import utc

    if format is TableFormat.JSON:
        print_json(items)
    elif format is TableFormat.CSV:
        print_csv(columns, ([getattr(item, column) for column in columns] for item in items))
    elif items:
        rows = ([utc(item.time), *(getattr(item, column) for column in text[1:])] for item in items)
        print_table(["time (UTC)", *text[1:]], rows, range(len(text)))
    else:
        print(if_none)
