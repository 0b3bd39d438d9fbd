"""`spanwatch dead-letters`."""

import typer

from spanwatch.cli._options import DEFAULT_SERVER, Server
from spanwatch.cli._values import moment

app = typer.Typer()


@app.command()
def dead_letters(server: Server = DEFAULT_SERVER) -> None:
    """List the latest requests, records and spans that could not be read."""
    from spanwatch.cli._client import call
    from spanwatch.cli._tables import print_table

    letters = call(server, "GET", "/api/dead-letters")
    if letters:
        rows = [[moment(each["time"]), each["source"], each["position"], each["reason"]] for each in letters]
        print_table(["time", "source", "where", "why"], rows, left=range(4))
    else:
        print("Nothing has been set aside.")
