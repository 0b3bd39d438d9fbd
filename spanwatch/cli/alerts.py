"""`spanwatch alerts`."""

import getpass
from typing import Annotated, Any

import typer

from spanwatch.cli._labels import HELP, parse_labels
from spanwatch.cli._listing import AsJson, print_list
from spanwatch.cli._options import DEFAULT_SERVER, Author, Config, Server, Slacks, Webhooks
from spanwatch.cli._values import moment
from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain

app = typer.Typer(name="alerts", help="Try out destinations, and send failed alerts again.", no_args_is_help=True)


@app.command()
def test(
    labels: Annotated[list[str] | None, typer.Argument(metavar="[LABEL=VALUE]...", help=HELP)] = None,
    to: Annotated[
        list[str] | None, typer.Option("--to", metavar="NAME", help="Send here, whatever the routes say.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show where it would go.")] = False,
    config: Config = None,
    webhooks: Webhooks = None,
    slacks: Slacks = None,
) -> None:
    """Show where a finding with these labels would go, and send a sample there. Needs no server."""
    import asyncio

    from spanwatch.alerts.matching import labels_of
    from spanwatch.alerts.sample import sample, send_sample
    from spanwatch.common.problems import suggestion
    from spanwatch.settings import load_settings

    settings = load_settings(config)
    alerts = settings.alerts.with_urls(webhooks, slacks)
    if not (known := list(alerts.all_destinations())):
        raise UserError("there is no destination: give --slack, --webhook, or --config with [alerts.destinations]")
    for name in set(to or ()).difference(known):
        raise UserError(f"no destination is named {name!r}{suggestion(name, known)}")
    found = sample(parse_labels(labels or ()))
    chosen = list(dict.fromkeys(to)) if to else alerts.route(labels_of(found))
    typer.echo(plain(" ".join(f"{label}={value}" for label, value in labels_of(found).items() if value)))

    console_url = settings.server.public_url or f"http://{settings.server.http}"
    errors = {} if dry_run else asyncio.run(send_sample(found, chosen, alerts, console_url))
    for name in known:
        if name not in chosen:
            result = "not chosen" if to else "not routed here"
        else:
            result = "would be sent" if dry_run else f"FAILED: {errors[name]}" if errors[name] else "sent"
        typer.echo(plain(f"  {name:<{max(map(len, known))}}  {result}"))
    if not chosen:
        typer.echo("No route takes this finding, so nobody would hear of it.")
    if any(errors.values()):
        raise typer.Exit(1)


@app.command()
def failed(as_json: AsJson = False, server: Server = DEFAULT_SERVER) -> None:
    """List the notifications that could not be delivered, and whether they are still being tried."""
    print_list(server, "/api/alerts/failed", as_json, _undelivered, "No notification has failed.")


def _undelivered(item: dict[str, Any]) -> str:
    failure = f"{item['destination']}: {item['error']}"
    return f"{item['id']}  {moment(item['time'])}  {failure}  {item['title']}  ({item['status']})"


@app.command()
def resend(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that have failed, in their order.")] = False,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Send failed notifications again, under the same ids. Exits with 1 if one fails again at once."""
    answer = _ask(server, "/api/alerts/resend", ids, everything, author)
    typer.echo(f"Queued again: {len(answer['ids'])}.")
    for item in answer["undelivered"]:
        typer.echo(plain(f"Not delivered: {_undelivered(item)}"), err=True)
    if any(item["status"] != "queued" for item in answer["undelivered"]):
        raise typer.Exit(1)


@app.command()
def dismiss(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...")] = None,
    everything: Annotated[bool, typer.Option("--all", help="All that have failed.")] = False,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Drop failed notifications, which are then never sent."""
    typer.echo(f"Dismissed: {len(_ask(server, '/api/alerts/dismiss', ids, everything, author)['ids'])}.")


def _ask(server: str, path: str, ids: list[str] | None, everything: bool, author: str | None) -> Any:
    from spanwatch.cli._client import call

    if bool(ids) == everything:
        raise UserError("give either ids from `spanwatch alerts failed`, or --all")
    return call(server, "POST", path, {"ids": ids or [], "all": everything, "author": author or getpass.getuser()})


@app.command()
def schema() -> None:
    """Print the JSON Schema of a webhook's body."""
    from importlib.resources import files

    typer.echo(files("spanwatch.alerts").joinpath("message.v1.schema.json").read_text("utf-8"), nl=False)
