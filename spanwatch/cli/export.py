"""`spanwatch export`."""

from enum import StrEnum
from itertools import islice
from typing import Annotated, Any

import typer

from spanwatch.cli._history import Agent, Files, Since, Until, all_runs, check_dimension, checked, source
from spanwatch.cli._options import DEFAULT_SERVER, Config, Detectors, Server
from spanwatch.cli._tables import print_csv, print_json

app = typer.Typer()


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


@app.command()
def export(
    files: Files = None,
    flagged: Annotated[bool, typer.Option("--flagged", help="Only runs with a finding.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="Only runs that failed.")] = False,
    killed: Annotated[bool, typer.Option("--killed", help="Only runs that were killed.")] = False,
    finding: Annotated[str | None, typer.Option(metavar="DETECTOR", help="Only runs that it flagged.")] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="DIMENSION=VALUE", help="Repeatable.")] = None,
    agent: Agent = None,
    since: Since = "all",
    until: Until = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most runs. Default: all.")] = None,
    format: ExportFormat = ExportFormat.JSONL,
    server: Server = DEFAULT_SERVER,
    config: Config = None,
    detector: Detectors = None,
) -> None:
    """Write out runs, newest first: a line each, with totals, dimensions, findings and people's verdicts."""
    import msgspec

    from spanwatch.history.views.costs import BUILT_IN, PREFIX, groupings
    from spanwatch.history.views.kills import verdicts
    from spanwatch.history.views.listing import RunLine
    from spanwatch.history.views.query import RunQuery

    only = [word for word, wanted in (("flagged", flagged), ("failed", failed), ("killed", killed)) if wanted]
    query = checked(RunQuery, only=only, detector=finding, where=where or [], agent=agent, since=since, until=until)
    with source(files, server, config, detector) as ask:
        for pair in query.where:
            check_dimension(ask, pair)
        judged: dict[str, dict[str, str]] = {}
        for verdict in ask("/api/verdicts", verdicts).verdicts:
            judged.setdefault(verdict.trace_id, {})[verdict.detector] = "right" if verdict.right else "wrong"
        lines = (
            msgspec.structs.asdict(run) | {"verdicts": judged.get(run.trace_id, {})}
            for run in islice(all_runs(ask, query), limit)
        )
        if format is ExportFormat.JSONL:
            for line in lines:
                print_json(line, indent=False)
            return
        dimensions = [name.removeprefix(PREFIX) for name in ask("/api/costs/groupings", groupings).by[len(BUILT_IN) :]]
        columns = [name for name in (*RunLine.__struct_fields__, "verdicts") if name != "dimensions"]
        print_csv(
            [*columns, *(PREFIX + name for name in dimensions)],
            ([*(_flat(line[name]) for name in columns), *map(line["dimensions"].get, dimensions)] for line in lines),
        )


def _flat(value: Any) -> Any:
    return " ".join(f"{key}:{each}" for key, each in value.items()) if isinstance(value, dict) else value
