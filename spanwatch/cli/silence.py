"""`spanwatch silence`."""

import getpass
from typing import Annotated, Any
from urllib.parse import quote

import typer

from spanwatch.cli._labels import Matchers, parse_match
from spanwatch.cli._listing import AsJson, print_list
from spanwatch.cli._options import DEFAULT_SERVER, Author, Server
from spanwatch.cli._values import moment, seconds
from spanwatch.common.terminal import plain

app = typer.Typer(name="silence", help="Mute alerts for a while. Kills go on.", no_args_is_help=True)


@app.command()
def add(
    match: Matchers,
    reason: Annotated[str, typer.Option("--reason", help="Why, for whoever wonders about the quiet.")],
    duration: Annotated[str, typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m, 2h or 7d.")] = "1h",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would match.")] = False,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Silence the alerts that match all of the labels, and print its id. Repeat a label to allow several values."""
    from spanwatch.cli._client import call

    body = {
        "author": author or getpass.getuser(),
        "reason": reason,
        "seconds": seconds(duration),
        "match": parse_match(match),
    }
    preview = call(server, "POST", "/api/silences/preview", {"match": body["match"]})
    typer.echo(plain(preview["summary"]), err=not dry_run)
    if dry_run:
        return
    silence = call(server, "POST", "/api/silences", body)
    typer.echo(silence["id"])
    typer.echo(f"Silenced until {moment(silence['until'])}.", err=True)


@app.command("list")
def list_silences(as_json: AsJson = False, server: Server = DEFAULT_SERVER) -> None:
    """List the silences in force."""
    from spanwatch.alerts.matching import spell

    def line(silence: dict[str, Any]) -> str:
        match = spell(silence["match"], " ")
        return f"{silence['id']}  {match}  until {moment(silence['until'])}  {silence['author']}: {silence['reason']}"

    print_list(server, "/api/silences", as_json, line, "No silence is in force.")


@app.command()
def end(
    silence_id: Annotated[str, typer.Argument(metavar="ID")],
    reason: Annotated[str, typer.Option("--reason", help="Why, for the audit log.")] = "",
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """End a silence now."""
    from spanwatch.cli._client import call

    body = {"author": author or getpass.getuser(), "reason": reason}
    call(server, "POST", f"/api/silences/{quote(silence_id, safe='')}/end", body)
    typer.echo(f"Ended {silence_id}.")
