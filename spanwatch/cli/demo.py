"""`spanwatch demo`."""

from typing import Annotated

import typer

app = typer.Typer()


@app.command()
def demo(
    stay: Annotated[bool, typer.Option("--stay", help="Stay up afterwards, with traffic for the console.")] = False,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the server listens. Default: a free loopback port.")
    ] = None,
) -> None:
    """Watch scripted agents go wrong, and see the alerts and a kill. It needs no key, broker or network."""
    from spanwatch.demo.show import present

    present(stay, http)
