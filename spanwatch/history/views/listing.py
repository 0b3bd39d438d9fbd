"""Lists of runs."""

from msgspec import Struct

from spanwatch.detectors.finding import Action
from spanwatch.detectors.outcome import failed, succeeded
from spanwatch.detectors.run import Status, Summary
from spanwatch.history.store import runs
from spanwatch.history.store.catalog import MICROSECONDS
from spanwatch.history.store.database import Database, among
from spanwatch.history.store.schema import label
from spanwatch.history.views.paging import page_of
from spanwatch.history.views.query import RunQuery


class RunLine(Struct):
    trace_id: str
    run_id: str
    agent: str
    name: str
    status: Status
    start: float
    seconds: float
    succeeded: bool | None  # None while it is open
    failed: bool
    killed: bool
    llm_calls: int
    tool_calls: int
    tool_errors: int
    empty_results: int
    truncated_calls: int
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    cost_usd: float | None
    unpriced_calls: int
    uncounted_calls: int
    findings: dict[str, Action]  # each detector's strongest
    dimensions: dict[str, str]
    kill_state: str = ""  # "stopped" once the agent has confirmed a kill, and until then "signalled" or "ignored"

    @property
    def kill_words(self) -> str:
        """Empty unless it counts as killed."""
        words = {"ignored": "kill ignored", "signalled": "kill unconfirmed"}.get(self.kill_state, "killed")
        return words if self.killed else ""


class RunList(Struct):
    runs: list[RunLine]
    next: int | None
    previous: int | None = None
    # In the order `stored`, only the first page is counted, so that reading all pages takes one pass.
    total: int | None = None  # the runs that match, on all pages
    offset: int | None = None  # how many of them precede this page


class SessionTotal(Struct):
    cost_usd: float | None
    seconds: float
    llm_calls: int
    tool_calls: int
    flagged: int
    left_out_calls: int  # of the cost


def line_of(run: Summary) -> RunLine:
    return RunLine(
        trace_id=run.trace_id,
        run_id=run.run_id,
        agent=run.agent,
        name=run.name,
        status=run.status,
        start=run.start,
        seconds=round(run.end - run.start, 6),
        succeeded=None if run.status == "open" else succeeded(run),
        failed=failed(run),
        killed=run.killed,
        kill_state=run.kill_state,
        findings=run.actions,
        dimensions=run.dimensions,
        **{name: getattr(run.totals, name) for name in run.totals.__struct_fields__},
    )


def find_runs(db: Database, query: RunQuery) -> RunList:
    """Raises UserError if the run that the page starts from is gone."""
    page = page_of(db, query)
    stored = {run.id: run.summary for run in runs.load(db, f"id IN {among(page.ids)}")}
    return RunList(
        runs=[line_of(stored[id]) for id in page.ids],
        next=page.ids[-1] if page.ids and page.more else None,
        previous=page.ids[0] if page.ids and page.offset != 0 else None,
        total=page.total,
        offset=page.offset,
    )


def session_total(db: Database, session: str) -> SessionTotal:
    """Of all its stored runs. It reads the summaries only of those that are open."""
    its = f"SELECT run FROM labels WHERE label = {label('session', session)}"
    flagged = f"EXISTS (SELECT 1 FROM labels WHERE label = {label(':is', 'flagged')} AND labels.run = id)"
    cost, seconds, *counts = db.execute(
        f"SELECT sum(runs.cost), total(duration) / {MICROSECONDS}, total(llm_calls), total(steps - llm_calls),"
        f" total({flagged}) FROM runs JOIN catalog USING (id) WHERE id IN ({its})"
    ).fetchone()
    closed = "SELECT total(unpriced) FROM shares WHERE dimension = 'session' AND name = ?"
    (left_out,) = db.execute(closed, (session,)).fetchone()
    left_out += sum(run.summary.totals.left_out_calls for run in runs.load(db, f"open AND id IN ({its})"))
    return SessionTotal(cost, seconds, *map(round, [*counts, left_out]))
