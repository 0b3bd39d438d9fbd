"""What a replay gives, as text and as lines of JSON."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

import msgspec

from spanwatch.cli.output import moment, print_table
from spanwatch.common.figures import money
from spanwatch.common.terminal import plain
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.run import Summary
from spanwatch.detectors.wording import count

if TYPE_CHECKING:
    from spanwatch.streams.rehearsal import Post


def print_lines(results: Iterable["FindingRecord | Summary | Post"]) -> None:
    encode, write = msgspec.json.Encoder().encode, sys.stdout.buffer.write
    for result in results:
        write(encode(_run_line(result) if isinstance(result, Summary) else result) + b"\n")


def _run_line(run: Summary) -> dict[str, object]:
    return {
        "type": "run",
        "trace_id": run.trace_id,
        "run_id": run.run_id,
        "agent": run.agent,
        **msgspec.structs.asdict(run.totals),
        "cost_usd": None if run.totals.cost_usd is None else round(run.totals.cost_usd, 12),
        "status": run.status,
        "start": run.start,
        "end": run.end,
        "spans": run.spans,
        "dropped_attributes": run.dropped_attributes,
        "dimensions": run.dimensions,
    }


def print_text(results: Iterable[FindingRecord | Summary]) -> None:
    agents: defaultdict[str, Counter[str]] = defaultdict(Counter)
    costs: dict[str, float] = {}
    recorded: Counter[str] = Counter()
    for result in results:
        if isinstance(result, Summary):
            totals = result.totals
            agents[result.agent].update(
                runs=1,
                flagged=any(action != "record" for action in result.actions.values()),
                models=totals.llm_calls,
                tools=totals.tool_calls,
                errors=totals.tool_errors,
                tokens=totals.tokens,
                unpriced=totals.unpriced_calls,
                uncounted=totals.uncounted_calls,
                dropped=result.dropped_attributes,
            )
            if totals.cost_usd is not None:
                costs[result.agent] = costs.get(result.agent, 0.0) + totals.cost_usd
        elif result.action == "record" and not result.resolved:
            recorded[result.detector] += 1
        else:
            _print_finding(result)
    if not agents:
        print("No runs: no trace has a model, tool or agent span. `spanwatch doctor FILE` says why.")
        return
    _print_agents(agents, costs)
    if recorded:
        counts = ", ".join(f"{times:,} {name}" for name, times in recorded.most_common())
        print(f"\nRecorded without an alert: {counts}. --format jsonl lists them.")
    if unpriced := sum(counts["unpriced"] for counts in agents.values()):
        print(f"\nCosts leave out {unpriced:,} calls to unpriced models. `spanwatch doctor FILE` names them.")
    if uncounted := sum(counts["uncounted"] for counts in agents.values()):
        print(f"\nCosts leave out {uncounted:,} model calls with no token counts. `spanwatch doctor FILE` says why.")
    if dropped := sum(counts["dropped"] for counts in agents.values()):
        print(f"\nThe SDK dropped {dropped:,} attributes, so totals may be low. `spanwatch doctor FILE` has the cure.")


def print_posts(posts: Iterable["Post"], label: str = "") -> None:
    received = list(posts)
    print(f"\n{label}Slack would have received {count(len(received), 'message')}.")
    for post in received:
        title, *lines = post.text.split("\n")
        print(f"\n{moment(post.time)}  {plain(title)}", *(f"    {plain(line)}" for line in lines), sep="\n")


def _print_finding(finding: FindingRecord) -> None:
    action = "resolved" if finding.resolved else finding.action
    trace = f"  trace {finding.trace_id}" if finding.scope == "run" else ""
    print(f"{moment(finding.time)}  {action.upper():7} {finding.detector}  {plain(finding.agent)}{trace}")
    texts = (finding.title, finding.summary, finding.advice)
    print(*(f"    {plain(text)}" for text in texts if text), sep="\n", end="\n\n")


def _print_agents(agents: dict[str, Counter[str]], costs: dict[str, float]) -> None:
    rows = []
    for agent, counts in sorted(agents.items()):
        numbers = (f"{counts[key]:,}" for key in ("runs", "flagged", "models", "tools", "errors", "tokens"))
        rows.append([agent, *numbers, money(costs[agent]) if agent in costs else "unpriced"])
    print_table(["agent", "runs", "flagged", "model calls", "tool calls", "tool errors", "tokens", "cost"], rows)
