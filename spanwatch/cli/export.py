"""`spanwatch export`."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spanwatch.cli._history import (
    Agent,
    Failed,
    Files,
    Finding,
    Flagged,
    Killed,
    Since,
    Source,
    Until,
    Where,
    all_runs,
    check_dimension,
    checked,
    source,
)
from spanwatch.cli._options import DEFAULT_SERVER, Config, Detectors, Server
from spanwatch.cli._tables import print_csv, print_json

if TYPE_CHECKING:
    from spanwatch.history.views.listing import RunLine
    from spanwatch.history.views.query import RunQuery

app = typer.Typer()


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"
    CASES = "cases"
    OTLP = "otlp"


@app.command()
def export(
    files: Files = None,
    flagged: Flagged = False,
    failed: Failed = False,
    killed: Killed = False,
    finding: Finding = None,
    where: Where = None,
    agent: Agent = None,
    since: Since = "all",
    until: Until = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most runs. Default: all.")] = None,
    format: Annotated[
        ExportFormat, typer.Option(help="cases and otlp give recorded runs, with their content, masked.")
    ] = ExportFormat.JSONL,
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
    if format in (ExportFormat.CASES, ExportFormat.OTLP):
        from spanwatch.cli._recorded import RecordedExport, recorded_source

        with recorded_source(files, server, config, detector) as (ask, recorder):
            recorded = RecordedExport(ask, recorder, _chosen_runs(ask, query), limit)
            (recorded.write_cases if format is ExportFormat.CASES else recorded.write_otlp)()
        return
    with source(files, server, config, detector) as ask:
        runs = _chosen_runs(ask, query)
        judged: dict[str, dict[str, str]] = {}
        for verdict in ask("/api/verdicts", verdicts).verdicts:
            judged.setdefault(verdict.trace_id, {})[verdict.detector] = "right" if verdict.right else "wrong"
        lines = (
            msgspec.structs.asdict(run) | {"verdicts": judged.get(run.trace_id, {})} for run in islice(runs, limit)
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


def _chosen_runs(ask: Source, query: "RunQuery") -> Iterator["RunLine"]:
    for pair in query.where:
        check_dimension(ask, pair)
    return all_runs(ask, query)


def _flat(value: Any) -> Any:
    return " ".join(f"{key}:{each}" for key, each in value.items()) if isinstance(value, dict) else value
