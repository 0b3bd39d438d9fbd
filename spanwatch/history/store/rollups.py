"""Keeps the sums behind every report. They cover each closed run, whatever is sampled or pruned.

`usage` has a row for each hour, agent and name within a facet:

- "run": whole runs, under the name ""; "detector": the runs that a detector flagged
- "model", "embedding", "tool" and "retrieval": calls
- "step": calls by the number of model calls so far
- "result" and "cause": model calls, charged to each tool's results and to the other causes of their tokens
- each `savings.Change`: what that change would have saved

`shares` has whole runs for each value of each dimension, and for versions also what it takes to compare them. Old
hours are folded into days. `unpriced` counts the calls that the cost leaves out, for want of a price or of
token counts.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from spanwatch.detectors.outcome import failed, succeeded
from spanwatch.detectors.run import VERSIONS, Call, Summary
from spanwatch.history.store import histogram
from spanwatch.history.store.causes import Charge, charges, layers_of
from spanwatch.history.store.database import Database, execute_rows
from spanwatch.history.store.savings import savings
from spanwatch.history.store.schema import get_mark, label, raise_mark

HOUR, DAY = 3600, 86400
SUMS = (
    *("runs", "succeeded", "calls", "failed", "empty", "truncated"),
    *("input_tokens", "cached_input_tokens", "output_tokens", "cost", "priced", "unpriced"),
)
HISTOGRAMS = ("seconds", "first_token", "costs", "lengths")
VERSION_SUMS = ("crashes", "outcomes", "failed_outcomes", "cost_squares", "token_squares", "call_squares")
OWNERS = ("user", "tenant")
STEP_NAMES = ["1", *map(str, range(1, 21)), *["21-50"] * 30, "51+"]

_ADD = ", ".join(f"{column} = {column} + excluded.{column}" for column in SUMS)
_ADD_VERSION = ", ".join(f"{column} = {column} + excluded.{column}" for column in VERSION_SUMS)
_EARLIEST = "appeared = min(appeared, excluded.appeared)"
_MERGE = ", ".join(
    f"{column} = iif(excluded.{column} IS NULL, {column}, merge({column}, excluded.{column}))" for column in HISTOGRAMS
)
_SHARED = ", ".join(f"{column} = iif({column} = excluded.{column}, {column}, NULL)" for column in OWNERS)
_COLUMNS = {
    "usage": ", ".join(("facet", "period", "agent", "name", *SUMS, *HISTOGRAMS)),
    "shares": ", ".join(("dimension", "name", "period", "agent", *SUMS, *OWNERS, "appeared", *VERSION_SUMS)),
}
_ON_CONFLICT = {
    "usage": f"ON CONFLICT DO UPDATE SET {_ADD}, {_MERGE}",
    "shares": f"ON CONFLICT DO UPDATE SET {_ADD}, {_SHARED}, {_EARLIEST}, {_ADD_VERSION}",
}
_NO_HISTOGRAMS = (None,) * len(HISTOGRAMS)
_NO_VERSION = (None,) * (1 + len(VERSION_SUMS))

Sums = tuple[float, ...]
Row = tuple[Any, ...]


def period_of(time: float, folded: float) -> int:
    """The start of the hour, or of the UTC day where hours have been folded."""
    return int(time - time % (DAY if time < folded else HOUR))


def count(db: Database, runs: Iterable[Summary], sign: float = 1.0) -> None:
    """Add the closed runs among `runs`, or with a sign of -1 take them out again."""
    folded = get_mark(db, "folded")
    groups: dict[tuple[int, str], list[Summary]] = defaultdict(list)
    for run in runs:
        if run.status != "open":
            groups[period_of(run.last_arrival, folded), run.agent].append(run)
    usage: list[Row] = []
    shares: list[Row] = []
    for (period, agent), group in groups.items():
        sums = [_run_sums(run, sign) for run in group]
        usage += [(facet, period, agent, *rest) for facet, *rest in _run_rows(group, sums, sign)]
        usage += [(facet, period, agent, *rest) for facet, *rest in _call_rows(group, sign)]
        usage += [(facet, period, agent, *rest) for facet, *rest in _cause_rows(group, sign)]
        shares += _share_rows(group, sums, sign, period, agent)
    for table, rows in (("usage", usage), ("shares", shares)):
        execute_rows(db, f"INSERT INTO {table} ({_COLUMNS[table]}) VALUES {{}} {_ON_CONFLICT[table]}", rows)
    if sign < 0:
        db.executemany(
            "DELETE FROM shares WHERE (dimension, name, period, agent) = (?, ?, ?, ?) AND runs < 1",
            [row[:4] for row in shares],
        )


def fold(db: Database, now: float) -> None:
    """Fold the hours before yesterday into days."""
    since, until = get_mark(db, "folded"), now - now % DAY - DAY
    if until <= since:
        return
    hours = f"period >= {since} AND period < {until} AND period % {DAY}"
    for table, columns in _COLUMNS.items():
        days = f"SELECT {columns.replace('period', f'period - period % {DAY}')} FROM {table} WHERE {hours}"
        db.execute(f"INSERT INTO {table} ({columns}) {days} {_ON_CONFLICT[table]}")
        db.execute(f"DELETE FROM {table} WHERE {hours}")
    raise_mark(db, "folded", until)


def _run_sums(run: Summary, sign: float) -> Sums:
    totals = run.totals
    sums = (
        *(1.0, succeeded(run), totals.llm_calls + totals.tool_calls, totals.tool_errors),
        *(totals.empty_results, totals.truncated_calls),
        *(float(totals.input_tokens), float(totals.cached_input_tokens), float(totals.output_tokens)),
        *(totals.cost_usd or 0.0, totals.cost_usd is not None, totals.left_out_calls),
    )
    return sums if sign > 0 else tuple(-value for value in sums)


def _total(sums: list[Sums]) -> Sums:
    return sums[0] if len(sums) == 1 else tuple(map(sum, zip(*sums, strict=True)))


def _packed(values: list[float], sign: float) -> bytes | None:
    return histogram.pack(histogram.of(values) * int(sign)) if values else None


def _run_rows(runs: list[Summary], sums: list[Sums], sign: float) -> list[Row]:
    flagged: dict[str, list[Sums]] = defaultdict(list)
    for run, own in zip(runs, sums, strict=True):
        for detector in run.actions:
            flagged[detector].append(own)
    seconds = _packed([run.end - run.start for run in runs], sign)
    costs = _packed([run.totals.cost_usd for run in runs if run.totals.cost_usd is not None], sign)
    lengths = _packed([run.totals.steps for run in runs], sign)
    return [
        ("run", "", *_total(sums), seconds, None, costs, lengths),
        *(("detector", name, *_total(group), *_NO_HISTOGRAMS) for name, group in flagged.items()),
    ]


def _share_rows(runs: list[Summary], sums: list[Sums], sign: float, period: int, agent: str) -> list[Row]:
    groups: dict[tuple[str, str], list[tuple[Summary, Sums, int | None, int | None]]] = defaultdict(list)
    for run, own in zip(runs, sums, strict=True):
        if dimensions := run.dimensions:
            user, tenant = dimensions.get("user"), dimensions.get("tenant")
            member = (run, own, label("user", user) if user else None, label("tenant", tenant) if tenant else None)
            for pair in dimensions.items():
                groups[pair].append(member)
    rows: list[Row] = []
    for pair, members in groups.items():
        if len(members) == 1:
            _, own, *owners = members[0]
        else:
            _, parts, *columns = zip(*members, strict=True)
            own, owners = _total(list(parts)), [each[0] if len(set(each)) == 1 else None for each in columns]
        version = _version_columns([member[0] for member in members], sign) if pair[0] in VERSIONS else _NO_VERSION
        rows.append((*pair, period, agent, *own, *owners, *version))
    return rows


def _version_columns(runs: list[Summary], sign: float) -> Row:
    judged = [run for run in runs if "outcome" in run.dimensions and not run.failed]
    counts = sum(run.failed and not run.killed for run in runs), len(judged), sum(map(failed, judged))
    amounts = ((run.totals.cost_usd or 0.0, float(run.totals.tokens), float(run.totals.steps)) for run in runs)
    squares = (sum(amount * amount for amount in column) for column in zip(*amounts, strict=True))
    return min(run.last_arrival for run in runs), *(sign * value for value in (*counts, *squares))


def _call_rows(runs: list[Summary], sign: float) -> list[Row]:
    named: dict[tuple[str, str], list[Call]] = defaultdict(list)
    numbered: dict[str, list[Call]] = defaultdict(list)
    last = len(STEP_NAMES) - 1
    for run in runs:
        number = 0
        for call in run.calls if len(run.calls) < 50 else _tools_first(run.calls):
            kind = call.kind
            named[kind, call.name].append(call)
            if kind == "model":
                number += call.count
            numbered[STEP_NAMES[number if number < last else last]].append(call)
    rows: list[Row] = []
    for key, calls in named.items():
        seconds = [call.end - call.start for call in calls if call.count == 1 and not call.inferred]
        first_token = [call.first_token_seconds for call in calls if call.first_token_seconds is not None]
        for summed in (call for call in calls if call.count > 1):
            seconds += summed.durations()
            first_token += summed.first_token_times()
        rows.append((*key, *_call_sums(calls, sign), _packed(seconds, sign), _packed(first_token, sign), None, None))
    return rows + [("step", name, *_call_sums(calls, sign), *_NO_HISTOGRAMS) for name, calls in numbered.items()]


def _cause_rows(runs: list[Summary], sign: float) -> list[Row]:
    named: dict[tuple[str, str], list[Sums]] = defaultdict(list)
    for run in runs:
        contexts = layers_of(run)
        for key, charge in (*charges(contexts).items(), *savings(run, contexts).items()):
            named[key].append(_charge_sums(charge))
    return [(*key, *[sign * value for value in _total(sums)], *_NO_HISTOGRAMS) for key, sums in named.items()]


def _charge_sums(charge: Charge) -> Sums:
    tokens = charge.input_tokens, charge.cached_input_tokens, charge.output_tokens
    return (0, 0, charge.calls, 0, 0, 0, *tokens, charge.usd, charge.priced_calls, charge.unpriced_calls)


def _tools_first(calls: list[Call]) -> list[Call]:
    """The summed calls at the end of a long run have no order, so its tools count under the last step before them."""
    summed = next((at for at, call in enumerate(calls) if call.count > 1), len(calls))
    return calls[:summed] + sorted(calls[summed:], key=lambda call: call.kind == "model")


def _call_sums(calls: list[Call], weight: float) -> Sums:
    number = failures = empty = truncated = sent = cached = received = priced = unpriced = 0
    cost = 0.0
    for call in calls:
        number += call.count
        if call.failed or call.empty or call.truncated:
            failures += call.failed
            empty += call.empty
            truncated += call.truncated
        if call.input_tokens or call.output_tokens:
            sent += call.input_tokens
            cached += call.cached_input_tokens
            received += call.output_tokens
            if call.cost_usd is None:
                unpriced += call.count
        elif call.cost_usd is None and call.kind == "model":
            unpriced += call.count - call.failed
        if call.cost_usd is not None:
            cost += call.cost_usd
            priced += 1
    sums = (0, 0, number, failures, empty, truncated, sent, cached, received, cost, priced, unpriced)
    return tuple([weight * value for value in sums])
