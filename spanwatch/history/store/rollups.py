"""Keeps the sums behind every report. They cover each closed run, whatever is sampled or pruned.

`usage` has a row for each hour, agent and name within a facet:

- "run": whole runs, under the name ""; "detector": the runs that a detector flagged
- "model", "embedding", "tool" and "retrieval": calls
- "step": calls by the number of model calls so far
- "result" and "cause": model calls, charged to each tool's results and to the other causes of their tokens
- each `savings.Change`: what that change would have saved

`shares` has whole runs for each value of each dimension, and for versions also what it takes to compare them. Old
hours are folded into days.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from typing import Any

from msgspec.structs import astuple

from spanwatch.detectors.outcome import failed, succeeded
from spanwatch.detectors.run import VERSIONS, Call, Summary
from spanwatch.history.store import histogram
from spanwatch.history.store.causes import charges, layers_of
from spanwatch.history.store.database import Database, execute_rows
from spanwatch.history.store.savings import savings
from spanwatch.history.store.schema import Sums, get_mark, label, raise_mark, total

HOUR, DAY = 3600, 86400
HISTOGRAMS = ("seconds", "first_token", "costs", "lengths")
VERSION_SUMS = ("crashes", "outcomes", "failed_outcomes", "cost_squares", "token_squares", "call_squares")
OWNERS = ("user", "tenant")
STEP_NAMES = ["1", *map(str, range(1, 21)), *["21-50"] * 30, "51+"]

_SUMS = Sums.__struct_fields__
_COLUMNS = {
    "usage": ("period", "agent", "facet", "name", *_SUMS, *HISTOGRAMS),
    "shares": ("period", "agent", "dimension", "name", *_SUMS, *OWNERS, "appeared", *VERSION_SUMS),
}
# How each column takes in that of a new row with the same key.
_MERGED = {
    **dict.fromkeys((*_SUMS, *VERSION_SUMS), "{0} = {0} + excluded.{0}"),
    **dict.fromkeys(HISTOGRAMS, "{0} = iif(excluded.{0} IS NULL, {0}, merge({0}, excluded.{0}))"),
    **dict.fromkeys(OWNERS, "{0} = iif({0} = excluded.{0}, {0}, NULL)"),
    "appeared": "{0} = min({0}, excluded.{0})",
}

Row = tuple[Any, ...]  # it may end early: to bind a None takes longer than a number
Counted = list[tuple[Summary, Sums]]


def period_of(time: float, folded: float) -> int:
    """The start of the hour, or of the UTC day where hours have been folded."""
    return int(time - time % (DAY if time < folded else HOUR))


def count(db: Database, runs: Iterable[Summary], sign: float = 1.0) -> None:
    """Add the closed runs among `runs`, or with a sign of -1 take them out again."""
    folded = get_mark(db, "folded")
    groups: dict[tuple[int, str], Counted] = defaultdict(list)
    for run in runs:
        if run.status != "open":
            groups[period_of(run.last_arrival, folded), run.agent].append((run, _run_sums(run)))
    for table, rows_of in (("usage", _usage_rows), ("shares", _share_rows)):
        rows = [key + row for key, group in groups.items() for row in rows_of(group, sign)]
        for width, alike in groupby(sorted(rows, key=len), len):
            execute_rows(db, _adding(table, _COLUMNS[table][:width], "VALUES {}"), list(alike))
        if table == "shares" and sign < 0:
            emptied = "DELETE FROM shares WHERE (period, agent, dimension, name) = (?, ?, ?, ?) AND runs < 1"
            db.executemany(emptied, [row[:4] for row in rows])


def fold(db: Database, now: float) -> None:
    """Fold the hours before yesterday into days."""
    since, until = get_mark(db, "folded"), now - now % DAY - DAY
    if until <= since:
        return
    hours = f"period >= {since} AND period < {until} AND period % {DAY}"
    for table, columns in _COLUMNS.items():
        days = f"SELECT period - period % {DAY}, {', '.join(columns[1:])} FROM {table} WHERE {hours}"
        db.execute(_adding(table, columns, days))
        db.execute(f"DELETE FROM {table} WHERE {hours}")
    raise_mark(db, "folded", until)


@cache
def _adding(table: str, columns: tuple[str, ...], rows: str) -> str:
    merges = ", ".join(_MERGED[column].format(column) for column in columns if column in _MERGED)
    return f"INSERT INTO {table} ({', '.join(columns)}) {rows} ON CONFLICT DO UPDATE SET {merges}"


def _signed(parts: list[Sums], sign: float) -> list[float]:
    return [sign * value for value in astuple(parts[0] if len(parts) == 1 else total(parts))]


def _usage_rows(runs: Counted, sign: float) -> Iterator[Row]:
    parts: dict[tuple[str, str], list[Sums]] = defaultdict(list)  # by facet and name
    named: dict[tuple[str, str], list[Call]] = defaultdict(list)
    numbered: dict[str, list[Call]] = defaultdict(list)
    last = len(STEP_NAMES) - 1
    for run, sums in runs:
        for detector in run.actions:
            parts["detector", detector].append(sums)
        contexts = layers_of(run)
        for origin, charge in (*charges(contexts).items(), *savings(run, contexts).items()):
            parts[origin].append(charge)
        number = 0
        for call in run.calls if len(run.calls) < last else _tools_first(run.calls):
            named[call.kind, call.name].append(call)
            if call.kind == "model":
                number += call.count
            numbered[STEP_NAMES[number if number < last else last]].append(call)
    parts |= {("step", name): [_call_sums(calls)] for name, calls in numbered.items()}
    for key, some in parts.items():
        yield *key, *_signed(some, sign)
    for key, calls in named.items():
        seconds = _packed([each for call in calls for each in call.durations()], sign)
        first_token = _packed([each for call in calls for each in call.first_token_times()], sign)
        yield *key, *_signed([_call_sums(calls)], sign), seconds, first_token
    seconds = _packed([run.end - run.start for run, _ in runs], sign)
    costs = _packed([sums.cost for _, sums in runs if sums.priced], sign)
    lengths = _packed([sums.calls for _, sums in runs], sign)
    yield "run", "", *_signed([sums for _, sums in runs], sign), seconds, None, costs, lengths


def _packed(values: list[float], sign: float) -> bytes | None:
    return histogram.pack(histogram.of(values) * int(sign)) if values else None


def _tools_first(calls: list[Call]) -> list[Call]:
    """The summed calls at the end of a long run have no order, so its tools count under the last step before them."""
    summed = next((at for at, call in enumerate(calls) if call.count > 1), len(calls))
    return calls[:summed] + sorted(calls[summed:], key=lambda call: call.kind == "model")


def _share_rows(runs: Counted, sign: float) -> Iterator[Row]:
    groups: dict[tuple[str, str], Counted] = defaultdict(list)
    for counted in runs:
        for pair in counted[0].dimensions.items():
            groups[pair].append(counted)
    for pair, members in groups.items():
        version = _version_columns(members, sign) if pair[0] in VERSIONS else ()
        owners = _owner("user", members), _owner("tenant", members)
        yield *pair, *_signed([sums for _, sums in members], sign), *owners, *version


def _owner(dimension: str, runs: Counted) -> int | None:
    """The label of the value that all these runs share, if they do."""
    value = runs[0][0].dimensions.get(dimension)
    for run, _ in runs:
        if run.dimensions.get(dimension) != value:
            return None
    return label(dimension, value) if value else None


def _version_columns(runs: Counted, sign: float) -> Row:
    judged = [run for run, _ in runs if "outcome" in run.dimensions and not run.failed]
    counts = sum(run.failed and not run.killed for run, _ in runs), len(judged), sum(map(failed, judged))
    amounts = ((sums.cost, float(sums.input_tokens + sums.output_tokens), sums.calls) for _, sums in runs)
    squares = (sum(amount * amount for amount in column) for column in zip(*amounts, strict=True))
    return min(run.last_arrival for run, _ in runs), *(sign * value for value in (*counts, *squares))


def _run_sums(run: Summary) -> Sums:
    totals = run.totals
    amounts = totals.input_tokens, totals.cached_input_tokens, totals.cost_usd or 0.0, totals.output_tokens
    calls = totals.steps, totals.tool_errors, totals.empty_results, totals.truncated_calls
    return Sums(*amounts, *calls, totals.cost_usd is not None, totals.left_out_calls, 1, succeeded(run))


def _call_sums(calls: list[Call]) -> Sums:
    number = failures = empty = truncated = sent = cached = received = priced = unpriced = 0
    cost = 0.0
    for call in calls:
        number += call.count
        if call.failed or call.empty or call.truncated:
            failures += call.failed
            empty += call.empty
            truncated += call.truncated
        if has_tokens := call.input_tokens or call.output_tokens:
            sent += call.input_tokens
            cached += call.cached_input_tokens
            received += call.output_tokens
        if call.cost_usd is not None:
            cost += call.cost_usd
            priced += 1
        elif has_tokens or call.kind == "model":
            unpriced += call.count if has_tokens else call.count - call.failed
    return Sums(sent, cached, cost, received, number, failures, empty, truncated, priced, unpriced)
