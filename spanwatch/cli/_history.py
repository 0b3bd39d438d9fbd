"""Gives commands the same views of files as of a running server."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar
from urllib.parse import urlencode

import typer

from spanwatch.common.errors import UserError
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from pydantic import BaseModel

    from spanwatch.history.views.listing import RunLine
    from spanwatch.history.views.query import RunQuery
    from spanwatch.streams.replay import Replay

T = TypeVar("T")
M = TypeVar("M", bound="BaseModel")

USUAL_DIMENSIONS = ("session", "user", "tenant", "task_type", "outcome", "prompt_version")

Files = Annotated[
    list[Path] | None, typer.Argument(metavar="[FILE]...", help="Files or folders of spans. Default: ask the server.")
]
Since = Annotated[str, typer.Option(metavar="WHEN", help='An age such as 24h or 7d, an ISO date or time, or "all".')]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="In the same forms as --since.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent.")]
Flagged = Annotated[bool, typer.Option("--flagged", help="Only runs with a finding.")]
Failed = Annotated[bool, typer.Option("--failed", help="Only runs that failed.")]
Killed = Annotated[bool, typer.Option("--killed", help="Only runs that were killed.")]
Finding = Annotated[str | None, typer.Option(metavar="DETECTOR", help="Only runs that it flagged.")]
Where = Annotated[list[str] | None, typer.Option(metavar="DIMENSION=VALUE", help="Repeatable.")]


class Source(Protocol):
    def __call__(self, path: str, view: Callable[..., T], query: "BaseModel | None" = None) -> T:
        """What `view` gives for `query`. A server has it at `path`."""


def checked(model: type[M], /, **values: Any) -> M:
    from pydantic import ValidationError

    from spanwatch.common.problems import explain
    from spanwatch.history.views.query import Window

    try:
        query = model.model_validate(values)
    except ValidationError as error:
        problem = explain(error, model)
        for name in model.model_fields:
            problem = re.sub(rf"(^|; ){name}(?=[:\[])", rf"\1--{name.replace('_', '-')}", problem)
        raise UserError(problem) from None
    if isinstance(query, Window) and query.bounds[0] >= query.bounds[1]:
        raise UserError("--since must be before --until")
    return query


def check_dimension(ask: Source, pair: str) -> None:
    """Refuses a DIMENSION=VALUE whose name is plainly a slip, which would otherwise match no run and say nothing."""
    from spanwatch.common.problems import suggestion
    from spanwatch.history.views.costs import BUILT_IN, PREFIX, groupings
    from spanwatch.history.views.listing import find_runs
    from spanwatch.history.views.query import RunQuery

    name = pair.partition("=")[0]
    # The groupings know only of closed runs.
    if name in USUAL_DIMENSIONS or ask("/api/runs", find_runs, RunQuery(where=[pair], limit=1)).runs:
        return
    stored = [each.removeprefix(PREFIX) for each in ask("/api/costs/groupings", groupings).by[len(BUILT_IN) :]]
    known = dict.fromkeys([*stored, *USUAL_DIMENSIONS])
    if name not in known and ((hint := suggestion(name, known)) or name in BUILT_IN):
        raise UserError(plain(f"no run has the dimension {name!r}{hint or '; dimensions are such as user and tenant'}"))


def server_source(server: str) -> Source:
    import msgspec

    from spanwatch.cli._client import call

    def ask(path: str, view: Callable[..., T], query: "BaseModel | None" = None) -> T:
        parameters = urlencode(query.model_dump(exclude_none=True) if query else {}, doseq=True)
        try:
            answer: T = msgspec.convert(call(server, "GET", f"{path}?{parameters}"), view.__annotations__["return"])
        except msgspec.ValidationError:
            raise UserError(f"{server} did not answer as this version of spanwatch does") from None
        return answer

    return ask


@contextmanager
def source(files: Sequence[Path] | None, server: str, config: Path | None, load: list[str] | None) -> Iterator[Source]:
    if not files:
        yield server_source(server)
        return
    from spanwatch.settings import load_settings
    from spanwatch.streams.replay import Replay

    with file_source(files, Replay(load_settings(config, load=load))) as ask:
        yield ask


@contextmanager
def file_source(files: Sequence[Path], replay: "Replay") -> Iterator[Source]:
    from spanwatch.cli._printing import warn
    from spanwatch.history.store.scratch import scratch
    from spanwatch.streams.runtime import prepare

    prepare()
    with scratch() as store:
        batches = replay.read(files, warn, progress=sys.stderr.isatty())
        for _ in store.output(replay.run(store.steps(batches) if replay.recorder else batches)):
            pass
        with store.history.read() as db:

            def ask(path: str, view: Callable[..., T], query: "BaseModel | None" = None) -> T:
                return view(db, query) if query else view(db)

            yield ask


def all_runs(ask: Source, query: "RunQuery") -> Iterator["RunLine"]:
    from spanwatch.history.views.listing import find_runs

    query = query.model_copy(update={"limit": 1000, "order": "stored"})
    while True:
        page = ask("/api/runs", find_runs, query)
        yield from page.runs
        if page.next is None:
            return
        query = query.model_copy(update={"before": page.next})
