"""The commands by which operators give orders, and review what was done."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations
from typing import Annotated, Any

import typer

from spanwatch.cli.client import get, post
from spanwatch.cli.options import DEFAULT_SERVER, Author, Reason, Server, TableFormat, seconds
from spanwatch.cli.output import moment, print_csv, print_json, print_words, warn
from spanwatch.common.errors import UserError
from spanwatch.common.figures import utc
from spanwatch.common.terminal import plain

app = typer.Typer()

Run = Annotated[str, typer.Option("--run", "--trace", metavar="TRACE_ID[/RUN_ID]", help="One run.")]
RunArgument = Annotated[str, typer.Argument(metavar="[TRACE_ID]", help="The same as --run.", show_default=False)]
Session = Annotated[str, typer.Option(metavar="ID", help="The runs of a session.")]
Agent = Annotated[str, typer.Option(metavar="NAME", help="The runs of an agent.")]
Limit = Annotated[int, typer.Option(min=1, help="The most lines.")]

_DONE = {True: "Marked {} right.", False: "Marked {} wrong.", None: "Took back the verdict on {}."}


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
    order = _send(server, author, "kill", reason, duration, trace or run, session=session, agent=agent)
    later = f", and those that begin until {moment(order['until'])}" if duration else ""
    print(f"Killing {_target(order)}{later}. `spanwatch audit` shows the signals and their receipts.")


@app.command()
def spare(
    reason: Reason,
    trace: RunArgument = "",
    run: Run = "",
    session: Session = "",
    agent: Agent = "",
    duration: Annotated[str | None, _for("For how long. Default: 24h.")] = None,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Keep detectors from steering or killing a run, a session or an agent. Alerts go on."""
    order = _send(server, author, "spare", reason, duration, trace or run, session=session, agent=agent)
    print(f"Sparing {_target(order)} until {moment(order['until'])}.")


@app.command()
def pause(
    reason: Reason,
    agent: Agent = "",
    duration: Annotated[str | None, _for("For how long. Default: 30d.")] = None,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Pause all automatic kills, budgets' too. Alerts go on."""
    order = _send(server, author, "pause", reason, duration, "", agent=agent)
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
    order = _send(server, author, "resume", reason, None, trace or run, session=session, agent=agent, order_id=order_id)
    if order is None:
        print(f"No order with the id {plain(order_id)} is in force.")
    else:
        print(f"Lifted {'one order' if order_id else 'the orders'} about {_target(order)}.")


@app.command()
def orders(server: Server = DEFAULT_SERVER) -> None:
    """List the pauses, spares and kills in force."""
    rows = [
        [order["verb"], _target(order), moment(order["until"]), order["author"], order["id"], order["reason"]]
        for order in get(server, "/api/commands")
    ]
    print_words(["order", "for", "until", "by", "id", "reason"], rows, "No order is in force.")


def _send(server: str, author: str | None, verb: str, reason: str, length: str | None, run: str, **target: str) -> Any:
    if run and not re.fullmatch("[0-9a-f]{32}(/[0-9a-f]{16})?", run.strip().lower()):
        raise UserError(f"{run!r} is not a trace id, of 32 hex digits; for a name, use --agent or --session")
    target["trace_id"], _, target["run_id"] = run.strip().partition("/")
    lasts = seconds(length) if length else None
    order = post(server, "/api/commands", author, verb=verb, reason=reason, seconds=lasts, **target)
    if verb != "resume" and (order["agent"] or order["session"] or order["trace_id"]):
        # An order may be for runs to come, so it stands. But a slip of the finger must not pass for a kill.
        where = order["session"] and f"session={order['session']}"
        with suppress(UserError):
            if not get(server, "/api/runs", agent=order["agent"], where=where, q=order["trace_id"], limit=1)["runs"]:
                warn(f"none of {_target(order)} has been seen so far. Check it: it must be exact, not a pattern")
    return order


def _target(order: dict[str, str]) -> str:
    if order["trace_id"]:
        return f"the run {order['trace_id']}" + (f"/{order['run_id']}" if order["run_id"] else "")
    named = " and ".join(f"{kind} {plain(order[kind])}" for kind in ("agent", "session") if order[kind])
    return f"the runs of {named}" if named else "all runs"


@app.command()
def audit(limit: Limit = 50, format: TableFormat = "text", server: Server = DEFAULT_SERVER) -> None:
    """List every signal, sent or withheld, and every order: who or what gave it, and why."""
    from spanwatch.history.views.audit import AuditEntry

    entries = _newest(server, "/api/audit", "entries", limit)
    text = ("time", "event", "by", "outcome", "target", "trace_id", "reason")
    _print(entries, format, AuditEntry.__struct_fields__, text, "The audit log is empty.")


@app.command()
def review(
    right: Annotated[list[str] | None, typer.Option(metavar="ID", help="Mark this kill or finding right.")] = None,
    wrong: Annotated[list[str] | None, typer.Option(metavar="ID", help="Mark this kill or finding wrong.")] = None,
    undo: Annotated[list[str] | None, typer.Option(metavar="ID", help="Take back the verdict on this one.")] = None,
    limit: Limit = 50,
    format: TableFormat = "text",
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """List the stopped runs that nobody has reviewed, or give a verdict on some."""
    from spanwatch.history.views.kills import KillLine

    marks = {True: set(right or ()), False: set(wrong or ()), None: set(undo or ())}
    if any(one & other for one, other in combinations(marks.values(), 2)):
        raise UserError("a finding cannot be both --right and --wrong, or marked and undone at once")
    for mark, ids in marks.items():
        for id in sorted(ids):
            post(server, "/api/verdicts", author, finding_id=id, right=mark)
            print(_DONE[mark].format(id))
    if not any(marks.values()):
        kills = _newest(server, "/api/review", "kills", limit)
        text = ("time", "id", "agent", "detector", "status", "trace_id", "reason")
        _print(kills, format, KillLine.__struct_fields__, text, "Nothing to review.")


def _newest(server: str, path: str, field: str, limit: int) -> list[Any]:
    page = get(server, path, limit=min(limit, 1000))
    found: list[Any] = page[field]
    while len(found) < limit and page["next"] is not None:
        page = get(server, path, limit=min(limit, 1000), before=page["next"])
        found += page[field]
    return found[:limit]


def _print(items: list[Any], format: str, columns: Sequence[str], text: Sequence[str], if_none: str) -> None:
    if format == "json":
        print_json(items)
    elif format == "csv":
        print_csv(columns, ([item[column] for column in columns] for item in items))
    else:
        rows = [[utc(item["time"]), *(item[column] for column in text[1:])] for item in items]
        print_words(["time (UTC)", *text[1:]], rows, if_none)
