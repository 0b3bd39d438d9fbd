"""`spanwatch compare`."""

from glob import glob
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli.options import DEFAULT_SERVER, Agent, Config, Format, Server, Since
from spanwatch.cli.output import print_json, print_table
from spanwatch.common.errors import UserError
from spanwatch.common.figures import UNKNOWN, money, percent

if TYPE_CHECKING:
    from spanwatch.history.views.comparison import Comparison

app = typer.Typer()


@app.command()
def compare(
    baseline: Annotated[str, typer.Argument(help="A file, a folder or a quoted pattern; with --by, a value.")],
    candidate: Annotated[str, typer.Argument(help="The same, for the new version.")],
    by: Annotated[str | None, typer.Option(metavar="NAME", help="A dimension, or agent.")] = None,
    file: Annotated[list[Path] | None, typer.Option(help="With --by: read these, not the server. Repeatable.")] = None,
    agent: Agent = None,
    since: Since = "all",
    confidence: Annotated[float, typer.Option(min=0.5, max=0.9999, help="That all the intervals hold.")] = 0.95,
    tolerance: Annotated[float, typer.Option(min=0, help="The share by which steps and cost may rise.")] = 0.05,
    format: Format = "text",
    server: Server = DEFAULT_SERVER,
    config: Config = None,
) -> None:
    """Compare two versions or two sets of files. Exits 1 if the candidate is clearly worse."""
    from spanwatch.cli.history import checked, open_source
    from spanwatch.history.views import comparison
    from spanwatch.history.views.query import RunQuery

    if file and not by:
        raise UserError("--file needs --by, to tell the two versions apart")
    if not isfinite(confidence + tolerance):
        raise UserError("--confidence and --tolerance must be numbers")
    query = checked(RunQuery, agent=agent, since=since)
    sides = []
    if by:
        with open_source(file, server, config, None) as source:
            for value in (baseline, candidate):
                choice = {"agent": value} if by == "agent" else {"where": [f"{by}={value}"]}
                sides.append(list(source.all_runs(checked(RunQuery, **query.model_dump() | choice))))
    else:
        for pattern in (baseline, candidate):
            matches = [] if Path(pattern).exists() else sorted(glob(pattern, recursive=True))  # noqa: PTH207
            with open_source([Path(path) for path in matches or [pattern]], server, config, None) as source:
                sides.append(list(source.all_runs(query)))
    before, after = ([run for run in side if run.status != "open"] for side in sides)
    result = comparison.compare(before, after, confidence, tolerance)
    (print_json if format == "json" else _print_comparison)(result)
    raise typer.Exit(result.worse)


def _print_comparison(result: "Comparison") -> None:
    def steps(value: float | None) -> str:
        return UNKNOWN if value is None else f"{value:.1f}"

    rows = [["runs", f"{result.runs_before:,}", f"{result.runs_after:,}", "", ""]]
    shapes = (("success", percent), ("steps a run", steps), ("cost a run", money), ("tool failures", percent))
    for each, (name, show) in zip(result.differences, shapes, strict=True):
        ends = [("-" if end < 0 else "+") + show(abs(end)) for end in (each.low, each.high) if end is not None]
        rows.append([name, show(each.before), show(each.after), " to ".join(ends) or UNKNOWN, each.verdict])
    print_table(["", "baseline", "candidate", f"change ({percent(result.confidence)} interval)", ""], rows, (0, 4))
    print("\nThe candidate is worse." if result.worse else "\nThe candidate is not clearly worse.")
