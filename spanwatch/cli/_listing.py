"""Prints a list that a server keeps."""

import json
from collections.abc import Callable
from typing import Annotated, Any

import typer

from spanwatch.common.terminal import plain

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_list(server: str, path: str, as_json: bool, line: Callable[[dict[str, Any]], str], if_empty: str) -> None:
    from spanwatch.cli._client import call

    items = call(server, "GET", path)
    if as_json:
        typer.echo(json.dumps(items))
    elif items:
        typer.echo("\n".join(plain(line(item)) for item in items))
    else:
        typer.echo(if_empty, err=True)
