"""Gives commands the same views of files as of a running server."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from pydantic import BaseModel, ValidationError

from spanwatch.cli.client import get
from spanwatch.cli.output import warn
from spanwatch.common.errors import UserError
from spanwatch.common.problems import explain, suggestion
from spanwatch.common.terminal import plain
from spanwatch.history.store.database import Database
from spanwatch.history.store.scratch import scratch
from spanwatch.history.views.costs import BUILT_IN, PREFIX, groupings
from spanwatch.history.views.listing import RunLine, find_runs
from spanwatch.history.views.query import RunQuery, Window

if TYPE_CHECKING:
    from spanwatch.recording.recorder import Recorder

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

USUAL_DIMENSIONS = ("session", "user", "tenant", "task_type", "outcome", "prompt_version")


def checked(model: type[M], /, **values: Any) -> M:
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


class Source(NamedTuple):
    """The history that files have made, or else a server's."""

    server: str
    db: Database | None = None
    recorder: "Recorder | None" = None  # it has the files' content

    def ask(self, path: str, view: Callable[..., T], query: BaseModel | None = None) -> T:
        """What `view` gives for `query`. A server has it at `path`."""
        if self.db:
            return view(self.db, query) if query else view(self.db)
        return cast(T, get(self.server, path, view.__annotations__["return"], **dict(query or ())))

    def dimensions(self) -> list[str]:
        """Those of closed runs."""
        return [name.removeprefix(PREFIX) for name in self.ask("/api/costs/groupings", groupings).by[len(BUILT_IN) :]]

    def check_dimensions(self, pairs: list[str]) -> None:
        """Refuses a DIMENSION=VALUE whose name is plainly a slip, which would else match no run and say nothing."""
        for pair in pairs:
            name = pair.partition("=")[0]
            if name in USUAL_DIMENSIONS or self.ask("/api/runs", find_runs, RunQuery(where=[pair], limit=1)).runs:
                continue
            known = [*self.dimensions(), *USUAL_DIMENSIONS]
            if name not in known and ((hint := suggestion(name, known)) or name in BUILT_IN):
                hint = hint or "; dimensions are such as user and tenant"
                raise UserError(plain(f"no run has the dimension {name!r}{hint}"))

    def all_runs(self, query: RunQuery) -> Iterator[RunLine]:
        query = query.model_copy(update={"limit": 1000, "order": "stored"})
        while True:
            page = self.ask("/api/runs", find_runs, query)
            yield from page.runs
            if page.next is None:
                return
            query = query.model_copy(update={"before": page.next})


@contextmanager
def open_source(
    files: Sequence[Path] | None, server: str, config: Path | None, load: list[str] | None, content: bool = False
) -> Iterator[Source]:
    if not files:
        yield Source(server)
        return
    from spanwatch.settings import load_settings
    from spanwatch.streams.replay import Replay
    from spanwatch.streams.runtime import prepare

    replay = Replay(load_settings(config, load=load))
    if content:
        replay.keep_content()
    prepare()
    with scratch() as store:
        batches = replay.read(files, warn, progress=True)
        for _ in store.output(replay.run(store.steps(batches) if content else batches)):
            pass
        with store.history.read() as db:
            yield Source(server, db, replay.recorder)
