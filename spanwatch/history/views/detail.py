"""One run in full."""

from collections.abc import Iterable

from msgspec import Struct

from spanwatch.control.records import AnyRecord, Command, FindingRecord, Signal, Verdict
from spanwatch.detectors.builtin.loop.table import LoopSettings
from spanwatch.detectors.finding import STRENGTH
from spanwatch.detectors.plugin import Plugin
from spanwatch.history.store import judgements, records, runs, steps
from spanwatch.history.store.database import Database
from spanwatch.history.store.schema import key_of
from spanwatch.history.views.growth import ContextGrowth, growth
from spanwatch.history.views.kills import KillLine, describe, of_type, verdicts_among
from spanwatch.history.views.listing import RunLine, line_of
from spanwatch.history.views.query import StepQuery
from spanwatch.history.views.timeline import Price, Row, timeline
from spanwatch.protocol.step import Step


class RunDetail(Struct):
    run: RunLine
    other_runs: list[RunLine]  # of the same trace
    findings: list[FindingRecord]
    verdicts: dict[str, bool]  # by finding
    kills: list[KillLine]
    steers: list[Signal]
    commands: list[Command]
    steps: list[Row]
    offset: int
    step_count: int
    steps_kept: bool  # if not, `steps` are made from the summary's calls, and have no span ids
    judge_scores: dict[str, float] = {}
    context: ContextGrowth | None = None  # None while the run is open
    orders: list[Command] = []  # those in force that cover it
    verdict_authors: dict[str, str] = {}  # by finding


def _concerns(record: AnyRecord, other_runs: set[str]) -> bool:
    if isinstance(record, FindingRecord):
        # A fleet's notes to itself, such as on warming up, say nothing of the run that set them off.
        return record.run_id not in other_runs if record.scope == "run" else record.action != "record"
    return not (run_id := getattr(record, "run_id", "")) or run_id not in other_runs


def _offset(rows: list[Row], findings: list[FindingRecord], query: StepQuery) -> int:
    """Where the page of steps starts. Unless one is asked for, it holds the step of the strongest finding."""
    places = {row.span_id: at for at, row in enumerate(rows)}
    if query.span in places:
        return places[query.span] - places[query.span] % query.limit
    if query.offset is not None:
        return query.offset
    strongest = sorted(findings, key=lambda finding: -STRENGTH[finding.action])
    place = next((places[finding.span_id] for finding in strongest if finding.span_id in places), 0)
    # What led up to the finding matters more than what followed it.
    return 0 if place < query.limit else min(place + 1 + query.limit // 10, len(rows)) - query.limit


def run_detail(
    db: Database, trace_id: str, query: StepQuery, price: Price, plugins: Iterable[Plugin] = ()
) -> RunDetail | None:
    trace = key_of(trace_id)
    summaries = runs.of_traces(db, trace_id)
    run = next((each for each in reversed(summaries) if query.run in (None, each.run_id)), None)
    if run is None:
        return None
    others = [each for each in summaries if each is not run]
    foreign = {each.run_id for each in others} - {run.run_id}
    own = [step for step in steps.load(db, [trace]) if step.run_id == run.run_id or step.run_id not in foreign]
    # Calls stand in for steps that are no longer kept, and for tools that never had a span.
    parents = {step.start: step.parent_id for step in own if step.kind == "model"}
    stand_ins = [
        Step(
            *(trace_id, f"call-{number}", parents.get(call.start, ""), run.agent),
            kind=call.kind,
            name=call.name,
            start=call.start,
            end=call.end,
            arrival=call.end,
            failed=call.failed > 0,
            empty=call.empty > 0,
            truncated=call.truncated > 0,
            input_tokens=call.input_tokens or None,
            output_tokens=call.output_tokens or None,
            cached_input_tokens=call.cached_input_tokens,
            first_token_seconds=call.first_token_seconds,
            inferred=call.inferred,
        )
        for number, call in enumerate(run.calls)
        if call.inferred or not own
    ]
    loop = next((plugin.new() for plugin in plugins if plugin.key == "loop"), LoopSettings())
    calls = None if run.status == "open" else run.calls
    # Stand-ins have no content, so to the loop rule each would pass for new.
    rows = timeline(own + stand_ins, calls, price, run.start, loop if own else None)
    related = [
        record for record in records.load(db, "trace = ? ORDER BY time, seq", (trace,)) if _concerns(record, foreign)
    ]
    findings = list({each.id: each for each in of_type(FindingRecord, related) if not each.resolved}.values())
    offset = _offset(rows, findings, query)
    return RunDetail(
        run=line_of(run),
        other_runs=[line_of(each) for each in others[:50]],
        findings=findings,
        verdicts=verdicts_among(related),
        kills=describe(db, related),
        steers=[signal for signal in of_type(Signal, related) if signal.action == "steer"],
        commands=of_type(Command, related),
        steps=rows[offset : offset + query.limit],
        offset=offset,
        step_count=len(rows),
        steps_kept=bool(own),
        judge_scores=next((one.scores for one in judgements.of_run(db, trace_id, run.run_id) if one.scores), {}),
        context=growth(run),
        verdict_authors={verdict.finding_id: verdict.author for verdict in of_type(Verdict, related)},
    )
