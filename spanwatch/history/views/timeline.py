"""Lays a run's steps out as a waterfall."""

from collections import Counter, defaultdict
from collections.abc import Callable
from math import inf
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.content.results.repeats import same_call
from spanwatch.detectors.builtin.loop.table import LoopSettings
from spanwatch.detectors.run import Call
from spanwatch.history.views.loop_counts import LoopCount, loop_counts
from spanwatch.protocol.step import Kind, Step
from spanwatch.spans.running_sums import RunningSum, shares

Price = Callable[[Step], float | None]

_CALLS = ("model", "embedding", "tool", "retrieval")
_CANDIDATES = 1000
_SLACK = 0.002  # a step may seem to start this long before the one that it waited for has ended


class Row(Struct, gc=False):
    span_id: str
    kind: Kind
    name: str
    depth: int
    offset: float  # seconds since the run began
    seconds: float
    critical: bool  # the run would have been shorter if this step had been
    cost_usd: float | None
    input_tokens: int | None
    cached_input_tokens: int
    output_tokens: int | None
    first_token_seconds: float | None
    result_size: int | None
    error_type: str
    flags: list[str]  # failed, empty, truncated, paused, killed, inferred, duplicate
    repeats: int = 0  # earlier calls with the same name and arguments
    same_result: bool = False  # as one of those had
    loop: LoopCount | None = None  # on the last step of a turn


def timeline(
    steps: list[Step], calls: list[Call] | None, price: Price, start: float, loop: LoopSettings | None = None
) -> list[Row]:
    """Parents before their children. `calls` are the run's own, or None while it is open. `loop` marks turns."""
    steps = _with_own_tokens(steps, complete=calls is not None)
    children = _tree(steps)
    critical = _critical_path(children)
    ordered: list[tuple[Step, int]] = []
    duplicates: set[str] = set()
    pending = [(step, 0) for step in reversed(children[""])]
    while pending:
        step, depth = pending.pop()
        ordered.append((step, depth))
        if below := children.get(step.span_id):
            pending += [(child, depth + 1) for child in reversed(below)]
            duplicates.update(child.span_id for child in below if _told_twice(step, child))
    made = sorted((step for step, _ in ordered if step.kind in _CALLS), key=attrgetter("start"))
    # An open run has no calls yet, and a long one has them only up to where they are summed.
    summed = -inf if calls is None else min((call.start for call in calls if call.count > 1), default=inf)
    distinct = [step for step in made if step.span_id not in duplicates]
    estimated = {step.call_id or step.span_id: step for step in distinct if step.start >= summed}
    costs = {step.span_id: price(step) for step in estimated.values()} | _costs(made, calls or [])
    rows = {
        step.span_id: Row(
            span_id=step.span_id,
            kind=step.kind,
            name=step.name,
            depth=depth,
            offset=step.start - start,
            seconds=step.end - step.start,
            critical=step.span_id in critical,
            cost_usd=costs.get(step.span_id),
            input_tokens=step.input_tokens,
            cached_input_tokens=step.cached_input_tokens,
            output_tokens=step.output_tokens,
            first_token_seconds=step.first_token_seconds,
            result_size=step.result.size if step.result else None,
            error_type=step.error_type,
            flags=[
                flag
                for flag in ("failed", "empty", "truncated", "killed" if step.killed else "paused", "inferred")
                if getattr(step, flag)
            ],
        )
        for step, depth in ordered
    }
    for span_id in duplicates:
        rows[span_id].flags.append("duplicate")
    _mark_repeats(distinct, rows)
    if loop:
        for span_id, count in loop_counts([step for step, _ in ordered], duplicates, loop).items():
            rows[span_id].loop = count
    return list(rows.values())


def _with_own_tokens(steps: list[Step], complete: bool) -> list[Step]:
    by_parent: dict[str, set[RunningSum]] = defaultdict(set)
    for step in steps:
        if step.running_sum and step.input_tokens:
            by_parent[step.parent_id].add(RunningSum.of(step))
    own = {key: share for sums in by_parent.values() for key, share in shares(sorted(sums), complete).items()}
    return [
        replace(step, input_tokens=share[0], output_tokens=share[1]) if (share := own.get(step.span_id)) else step
        for step in steps
    ]


def _tree(steps: list[Step]) -> dict[str, list[Step]]:
    """Each step under its nearest ancestor that is shown, or under "". Spans that are only links are not shown."""
    by_id = {step.span_id: step for step in steps}
    anchors: dict[str, str] = {}  # for each span, what its children go under
    children: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        chain: list[Step] = []
        at = step.span_id
        while at in by_id and at not in anchors:
            anchors[at] = ""  # so that a cycle of parents ends at the top
            chain.append(by_id[at])
            at = by_id[at].parent_id
        anchor = anchors.get(at, "")
        for link in reversed(chain):
            if link.kind != "other" or not link.parent_id:
                children[anchor].append(link)
                anchor = link.span_id
            anchors[link.span_id] = anchor
    for siblings in children.values():
        siblings.sort(key=attrgetter("start", "end"))
    return children


def _critical_path(children: dict[str, list[Step]]) -> set[str]:
    """Back from the end of each span: the child that ended last, then the last to end before that one began."""
    path: set[str] = set()
    pending = [""]
    while pending:
        cursor = inf
        for child in sorted(children.get(pending.pop(), ()), key=attrgetter("end"), reverse=True):
            if child.end <= cursor + min(_SLACK, (child.end - child.start) / 10):
                path.add(child.span_id)
                pending.append(child.span_id)
                cursor = child.start
    return path


def _told_twice(parent: Step, child: Step) -> bool:
    return parent.kind == child.kind and (
        parent.kind == "model" or (parent.kind in _CALLS and parent.name == child.name)
    )


def _costs(steps: list[Step], calls: list[Call]) -> dict[str, float | None]:
    """Gives each call's cost to the step of its kind that fits its times best. There are few whole calls."""
    priced = [call for call in calls if call.count == 1 and call.cost_usd is not None]
    latest = max((call.end for call in priced), default=-inf)
    unclaimed = [step for step in steps if step.start <= latest]
    costs: dict[str, float | None] = {}
    for call in priced:
        misfits = [
            (abs(step.start - call.start) + abs(step.end - call.end), step.name != call.name, at)
            for at, step in enumerate(unclaimed[:_CANDIDATES])
            if step.kind == call.kind and step.start <= call.end and call.start <= step.end
        ]
        if misfits:
            costs[unclaimed.pop(min(misfits)[-1]).span_id] = call.cost_usd
    return costs


def _mark_repeats(steps: list[Step], rows: dict[str, Row]) -> None:
    firsts: dict[tuple[str, int], Step] = {}  # under each fingerprint of its arguments
    counts: Counter[str] = Counter()  # by the first call's span
    results: set[tuple[str, int]] = set()
    for step in steps:
        if step.arguments and step.kind != "model":
            keys = [(step.name, fingerprint) for fingerprint in (step.arguments.gist, step.arguments.exact)]
            first = next((firsts[key] for key in keys if key in firsts and same_call(firsts[key], step)), step)
            firsts.update(dict.fromkeys(keys, first))
            row = rows[step.span_id]
            row.repeats = counts[first.span_id]
            counts[first.span_id] += 1
            if step.result:
                row.same_result = (first.span_id, step.result.masked) in results
                results.add((first.span_id, step.result.masked))
