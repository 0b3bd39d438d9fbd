"""`spanwatch accept`."""

import getpass
from typing import Annotated
from urllib.parse import quote

import typer

from spanwatch.cli._options import DEFAULT_SERVER, Author, Server
from spanwatch.common.terminal import plain

app = typer.Typer()


@app.command()
def accept(
    incident: Annotated[str, typer.Argument(help="Its id, or the link in its message.")],
    reason: Annotated[str, typer.Option("--reason", help="Why, for the audit log.")] = "",
    author: Author = None,
    server: Server = DEFAULT_SERVER,
) -> None:
    """Accept the change that an incident tells of as the new normal. That ends the incident."""
    from spanwatch.cli._client import call

    incident_id = quote(incident.rstrip("/").rpartition("/")[2], safe="")
    body = {"author": author or getpass.getuser(), "reason": reason}
    accepted = call(server, "POST", f"/api/incidents/{incident_id}/accept", body)
    typer.echo(plain(accepted["account"]) if accepted["new_normal"] else "Accepted. The incident has not ended yet.")
