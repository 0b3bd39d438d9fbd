"""`spanwatch kill`, `spare`, `pause`, `resume` and `orders`."""

import getpass
import re
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from spanwatch.cli._options import DEFAULT_SERVER, Author, Server
from spanwatch.cli._values import moment, seconds
from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain

app = typer.Typer()

Run = Annotated[str, typer.Option("--run", "--trace", metavar="TRACE_ID[/RUN_ID]", help="One run.")]
RunArgument = Annotated[str, typer.Argument(metavar="[TRACE_ID]", help="The same as --run.", show_default=False)]
Session = Annotated[str, typer.Option(metavar="ID", help="The runs of a session.")]
Agent = Annotated[str, typer.Option(metavar="NAME", help="The runs of an agent.")]
Reason = Annotated[str, typer.Option(help="Why, for the audit log.")]


def _for(help: str) -> Any:
    return typer.Option("--for", metavar="DURATION", help=help)


@app.command()
def kill(
    reason: Reason,
    trace: RunArgument = "",
    run: Run = "",
    session: Session = "",
    agent: Agent = "",
    duration: Annotated[str | None, _for("Also kill the runs that begin in this time, such as 30m.")] = None,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Stop a run, or the runs of a session or an agent that are going."""
    order = _send("kill", server, author, reason, duration, trace or run, session, agent)
    later = f", and those that begin until {moment(order['until'])}" if duration else ""
    print(f"Killing {_target(order)}{later}. `spanwatch audit` shows the signals and their receipts.")


@app.command()
def spare(
    reason: Reason,
    trace: RunArgument = "",
    run: Run = "",
    session: Session = "",
    agent: Agent = "",
    duration: Annotated[str | None, _for("Default: 24h.")] = None,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Keep detectors from steering or killing a run, a session or an agent. Alerts go on."""
    order = _send("spare", server, author, reason, duration, trace or run, session, agent)
    print(f"Sparing {_target(order)} until {moment(order['until'])}.")


@app.command()
def pause(
    reason: Reason,
    agent: Agent = "",
    duration: Annotated[str | None, _for("Default: 30d.")] = None,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Pause all automatic kills, budgets' too. Alerts go on."""
    order = _send("pause", server, author, reason, duration, "", "", agent)
    lift = f"spanwatch resume --id {order['id']}"
    print(f"Automatic kills of {_target(order)} are paused until {moment(order['until'])}, or `{lift}`.")


@app.command()
def resume(
    trace: RunArgument = "",
    reason: Reason = "resumed",
    run: Run = "",
    session: Session = "",
    agent: Agent = "",
    order_id: Annotated[str, typer.Option("--id", metavar="ID", help="Only this one of `spanwatch orders`.")] = "",
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Lift one order, the pauses of all agents, or the orders about a run, a session or an agent."""
    order = _send("resume", server, author, reason, None, trace or run, session, agent, order_id)
    if order is None:
        print(f"No order with the id {plain(order_id)} is in force.")
    else:
        print(f"Lifted {'one order' if order_id else 'the orders'} about {_target(order)}.")


@app.command()
def orders(server: Server = DEFAULT_SERVER) -> None:
    """List the pauses, spares and kills in force."""
    from spanwatch.cli._client import call
    from spanwatch.cli._tables import print_table

    rows = [
        [order["verb"], _target(order), moment(order["until"]), order["author"], order["id"], order["reason"]]
        for order in call(server, "GET", "/api/commands")
    ]
    if rows:
        print_table(["order", "for", "until", "by", "id", "reason"], rows, left=range(6))
    else:
        print("No order is in force.")


def _send(
    verb: str,
    server: str,
    author: str | None,
    reason: str,
    duration: str | None,
    run: str,
    session: str,
    agent: str,
    order_id: str = "",
) -> Any:
    from spanwatch.cli._client import call

    if run and not re.fullmatch("[0-9a-f]{32}(/[0-9a-f]{16})?", run.strip().lower()):
        raise UserError(f"{run!r} is not a trace id, of 32 hex digits; for a name, use --agent or --session")
    trace_id, _, run_id = run.strip().partition("/")
    order = {"verb": verb, "author": author or getpass.getuser(), "reason": reason} | (
        {"order_id": order_id} if order_id else {}
    )
    target = {"trace_id": trace_id, "run_id": run_id, "session": session, "agent": agent}
    sent = call(server, "POST", "/api/commands", order | target | {"seconds": seconds(duration) if duration else None})
    if verb != "resume" and (sent["agent"] or sent["session"]):
        _warn_if_unknown(server, sent)
    return sent


def _warn_if_unknown(server: str, order: dict[str, str]) -> None:
    """An order may be for runs to come, so it stands. But a slip of the finger must not pass for a kill."""
    from spanwatch.cli._client import call
    from spanwatch.cli._printing import warn

    query = {"agent": order["agent"], "where": order["session"] and f"session={order['session']}", "limit": "1"}
    with suppress(UserError):
        if not call(server, "GET", f"/api/runs?{urlencode({key: each for key, each in query.items() if each})}")[
            "runs"
        ]:
            warn(f"none of {_target(order)} has been seen so far. Check the name: it must be exact, not a pattern")


def _target(order: dict[str, str]) -> str:
    if order["trace_id"]:
        return f"the run {order['trace_id']}" + (f"/{order['run_id']}" if order["run_id"] else "")
    named = " and ".join(f"{kind} {plain(order[kind])}" for kind in ("agent", "session") if order[kind])
    return f"the runs of {named}" if named else "all runs"
