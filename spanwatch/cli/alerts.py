"""The commands that test destinations, deal with alerts that failed, and quieten others."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any
from urllib.parse import quote

import typer

from spanwatch.cli.client import call, get, post
from spanwatch.cli.options import DEFAULT_SERVER, Author, Config, Reason, Server, Slacks, Webhooks, seconds
from spanwatch.cli.output import moment, print_json
from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain

app = typer.Typer()
alerts = typer.Typer(name="alerts", help="Try out destinations, and send failed alerts again.", no_args_is_help=True)
silence = typer.Typer(name="silence", help="Mute alerts for a while. Kills go on.", no_args_is_help=True)
app.add_typer(alerts)
app.add_typer(silence)

_LABELS = "Labels are agent, detector, subject, tool, scope, severity, action and dimension.NAME."

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="From `spanwatch alerts failed`.")]
All = Annotated[bool, typer.Option("--all", help="All that have failed, in their order.")]


@alerts.command()
def test(
    labels: Annotated[list[str] | None, typer.Argument(metavar="[LABEL=VALUE]...", help=_LABELS)] = None,
    to: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Send here, whatever the routes say.")] = None,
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
    if not (known := list(alerts.destinations)):
        raise UserError("there is no destination: give --slack, --webhook, or --config with [alerts.destinations]")
    for name in set(to or ()).difference(known):
        raise UserError(f"no destination is named {name!r}{suggestion(name, known)}")
    match = _parse_match(labels or ())
    for label in (label for label, values in match.items() if len(values) > 1):
        raise UserError(f"{label!r} is given twice, and a finding has only one")
    found = sample({label: value for label, (value,) in match.items()})
    chosen = list(dict.fromkeys(to)) if to else alerts.route(labels_of(found))
    typer.echo(plain(" ".join(f"{label}={value}" for label, value in labels_of(found).items() if value)))

    console_url = settings.server.public_url or f"http://{settings.server.http}"
    errors = {} if dry_run else asyncio.run(send_sample(found, chosen, alerts, console_url))
    for name in known:
        if name not in chosen:
            result = "not chosen" if to else "not routed here"
        elif errors.get(name):
            result = f"FAILED: {errors[name]}"
        else:
            result = "would be sent" if dry_run else "sent"
        typer.echo(plain(f"  {name:<{max(map(len, known))}}  {result}"))
    if not chosen:
        typer.echo("No route takes this finding, so nobody would hear of it.")
    if any(errors.values()):
        raise typer.Exit(1)


@alerts.command()
def failed(as_json: AsJson = False, server: Server = DEFAULT_SERVER) -> None:
    """List the notifications that could not be delivered, and whether they are still being tried."""
    _print_list(get(server, "/api/alerts/failed"), as_json, _undelivered, "No notification has failed.")


def _undelivered(item: dict[str, Any]) -> str:
    failure = f"{item['destination']}: {item['error']}"
    return f"{item['id']}  {moment(item['time'])}  {failure}  {item['title']}  ({item['status']})"


@alerts.command()
def resend(ids: Ids = None, everything: All = False, author: Author = None, server: Server = DEFAULT_SERVER) -> None:
    """Send failed notifications again, under the same ids. Exits with 1 if one fails again at once."""
    answer = _ask(server, "/api/alerts/resend", ids, everything, author)
    typer.echo(f"Queued again: {len(answer['ids'])}.")
    for item in answer["undelivered"]:
        typer.echo(plain(f"Not delivered: {_undelivered(item)}"), err=True)
    if any(item["status"] != "queued" for item in answer["undelivered"]):
        raise typer.Exit(1)


@alerts.command()
def dismiss(ids: Ids = None, everything: All = False, author: Author = None, server: Server = DEFAULT_SERVER) -> None:
    """Drop failed notifications, which are then never sent."""
    typer.echo(f"Dismissed: {len(_ask(server, '/api/alerts/dismiss', ids, everything, author)['ids'])}.")


def _ask(server: str, path: str, ids: list[str] | None, everything: bool, author: str | None) -> Any:
    if bool(ids) == everything:
        raise UserError("give either ids from `spanwatch alerts failed`, or --all")
    return post(server, path, author, ids=ids or [], all=everything)


@alerts.command()
def schema() -> None:
    """Print the JSON Schema of a webhook's body."""
    from importlib.resources import files

    typer.echo(files("spanwatch.alerts").joinpath("message.v1.schema.json").read_text("utf-8"), nl=False)


@silence.command()
def add(
    labels: Annotated[list[str], typer.Argument(metavar="LABEL=VALUE...", help=f"{_LABELS} Values may hold * and ?.")],
    reason: Annotated[str, typer.Option(help="Why, for whoever wonders about the quiet.")],
    duration: Annotated[str, typer.Option("--for", metavar="DURATION", help="Such as 90s, 30m, 2h or 7d.")] = "1h",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what it would match.")] = False,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Silence the alerts that match all of the labels, and print its id. Repeat a label to allow several values."""
    lasts, match = seconds(duration), _parse_match(labels)
    preview = call(server, "POST", "/api/silences/preview", {"match": match})
    typer.echo(plain(preview["summary"]), err=not dry_run)
    if not dry_run:
        added = post(server, "/api/silences", author, reason=reason, seconds=lasts, match=match)
        typer.echo(added["id"])
        typer.echo(f"Silenced until {moment(added['until'])}.", err=True)


@silence.command("list")
def list_silences(as_json: AsJson = False, server: Server = DEFAULT_SERVER) -> None:
    """List the silences in force."""
    from spanwatch.alerts.matching import spell

    def line(silence: dict[str, Any]) -> str:
        match = spell(silence["match"], " ")
        return f"{silence['id']}  {match}  until {moment(silence['until'])}  {silence['author']}: {silence['reason']}"

    _print_list(get(server, "/api/silences"), as_json, line, "No silence is in force.")


@silence.command()
def end(
    silence_id: Annotated[str, typer.Argument(metavar="ID", help="From `spanwatch silence list`.")],
    reason: Reason = "",
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """End a silence now."""
    post(server, f"/api/silences/{quote(silence_id, safe='')}/end", author, reason=reason)
    typer.echo(f"Ended {silence_id}.")


@app.command()
def accept(
    incident: Annotated[str, typer.Argument(help="Its id, or the link in its message.")],
    reason: Reason = "",
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Accept the change that an incident tells of as the new normal. That ends the incident."""
    incident_id = quote(incident.rstrip("/").rpartition("/")[2], safe="")
    accepted = post(server, f"/api/incidents/{incident_id}/accept", author, reason=reason)
    typer.echo(plain(accepted["account"]) if accepted["new_normal"] else "Accepted. The incident has not ended yet.")


def _parse_match(arguments: Sequence[str]) -> dict[str, list[str]]:
    """A label that is given twice has both of its values."""
    from spanwatch.alerts.matching import check_match

    match: dict[str, list[str]] = {}
    for argument in arguments:
        label, equals, value = (part.strip() for part in argument.partition("="))
        if not equals:
            raise UserError(f"{argument!r} should be LABEL=VALUE, such as agent=shop-agent")
        match.setdefault(label, []).append(value)
    try:
        check_match(match)
    except ValueError as error:
        raise UserError(str(error)) from None
    return match


def _print_list(items: list[Any], as_json: bool, line: Callable[[dict[str, Any]], str], if_empty: str) -> None:
    if as_json:
        print_json(items, indent=False)
    elif items:
        typer.echo("\n".join(plain(line(item)) for item in items))
    else:
        typer.echo(if_empty, err=True)
