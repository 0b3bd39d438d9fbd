"""`spanwatch erase`."""

import sys
from typing import Annotated

import typer

from spanwatch.cli._history import check_dimension, server_source
from spanwatch.cli._options import DEFAULT_SERVER, Author, Server
from spanwatch.common.errors import UserError

app = typer.Typer()


@app.command()
def erase(
    target: Annotated[str, typer.Argument(metavar="DIMENSION=VALUE", help="Such as user=alice or tenant=acme.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Delete what is stored of a user's or a tenant's runs. Their cost stays in the totals, under no name."""
    from getpass import getuser

    from spanwatch.cli._client import call
    from spanwatch.common.terminal import plain

    dimension, _, value = (part.strip() for part in target.partition("="))
    if not (dimension and value):
        raise UserError(f"{target!r} should be DIMENSION=VALUE, such as user=alice")
    check_dimension(server_source(server), f"{dimension}={value}")
    if not yes and sys.stdin.isatty():
        typer.confirm(plain(f"Erase every run of {dimension} {value}? This cannot be undone."), abort=True)
    body = {"dimension": dimension, "value": value, "author": author or getuser()}
    answer = call(server, "POST", "/api/erasures", body)
    if not answer["done"]:
        print("The order is saved. History is behind, and will carry it out when it catches up.")
    elif answer["runs"]:
        print(f"Erased {answer['runs']:,} {'run' if answer['runs'] == 1 else 'runs'}.")
    else:
        print(
            plain(f"No stored run had that {dimension}. The order still applies to silences, budgets and late spans.")
        )
