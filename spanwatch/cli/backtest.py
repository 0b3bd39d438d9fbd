"""`spanwatch backtest`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli._options import Config, Detectors, Messages
from spanwatch.cli._past import Files, Kafka, OutputFormat, Since, Successes, Topic, Until, percent, recording
from spanwatch.cli._tables import print_json, print_table
from spanwatch.common.figures import money
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.backtest.report import Effect, Report

app = typer.Typer()

_TITLES = 10
_ROWS: dict[str, Callable[["Effect"], str]] = {
    "runs killed": lambda effect: f"{effect.killed:,}",
    "  successful": lambda effect: f"{effect.successful_killed:,}",
    "  with no outcome": lambda effect: f"{effect.unknown_killed:,}",
    "money saved": lambda effect: money(effect.saved_usd),
    "tokens saved": lambda effect: f"{effect.saved_tokens:,}",
}
_ALERT_ROWS: dict[str, Callable[["Effect"], str]] = {
    "alerts": lambda effect: f"{effect.alerts:,}",
    "  on successful runs": lambda effect: f"{effect.successful_alerted:,}",
    "  a day": lambda effect: "-" if effect.alerts_a_day is None else f"{effect.alerts_a_day:,.1f}",
}


@app.command()
def backtest(
    files: Files = None,
    config: Config = None,
    against: Annotated[Path | None, typer.Option(metavar="FILE", help="Other settings, to show beside.")] = None,
    detector: Detectors = None,
    kafka: Kafka = None,
    topic: Topic = None,
    since: Since = None,
    until: Until = None,
    success: Successes = None,
    format: OutputFormat = OutputFormat.TEXT,
    messages: Messages = False,
) -> None:
    """Show what each detector would have killed, saved and raised in past runs. Nothing is sent."""
    from spanwatch.backtest.outcomes import Outcomes
    from spanwatch.settings import load_settings

    flags = {"load": detector, "kafka": {"bootstrap": kafka, "input_topic": topic}}
    sides = [(str(path or "defaults"), load_settings(path, **flags)) for path in [config, *([against] * bool(against))]]
    with recording(sides[0][1], Outcomes(success or ()), files, kafka, topic, since, until) as past:
        reports = [past.test(*side, with_messages=True) for side in sides]
    if format is OutputFormat.JSON:
        print_json({"reports": reports})
    else:
        _print(reports)
        for report in reports:
            _print_messages(report, whole=messages)


def _print(reports: list["Report"]) -> None:
    from spanwatch.backtest.report import Effect
    from spanwatch.detectors.wording import count

    first = reports[0]
    length = f"{first.days:,.1f} days" if first.days >= 1 else f"{first.days * 24:.1f} hours"
    cost = "" if first.cost_usd is None else f" and {money(first.cost_usd)}"
    print(
        f"{count(first.runs, 'run')} over {length}: {first.successful:,} successful, {first.failed:,} failed, "
        f"{first.unknown:,} with no outcome. They spent {first.tokens:,} tokens{cost}.\n"
    )
    groups = {"all detectors": [report.total for report in reports]}
    for name in sorted({name for report in reports for name in report.detectors}):
        groups[name] = [report.detectors.get(name) or Effect() for report in reports]
    lines = []
    for place, (name, effects) in enumerate(groups.items()):
        rows = (_ROWS if not place or any(effect.killed for effect in effects) else {}) | _ALERT_ROWS
        lines += [[name * (not at), label, *map(cell, effects)] for at, (label, cell) in enumerate(rows.items())]
    print_table(["", "", *(report.settings for report in reports)], lines, left=(0, 1))
    for report in reports:
        _print_wrong_kills(report)
    if first.unpriced_calls:
        print(f"\nMoney leaves out {count(first.unpriced_calls, 'call')} to unpriced models.")
    if not first.successful:
        print("\nNo run is known to have succeeded, so wrong kills cannot be counted. Give runs an `outcome`.")


def _print_messages(report: "Report", whole: bool) -> None:
    from spanwatch.cli._printing import print_posts
    from spanwatch.detectors.wording import count

    if whole:
        print_posts(report.messages, f"{plain(report.settings)}: ")
        return
    print(f"\n{plain(report.settings)}: Slack would have received {count(len(report.messages), 'message')}.")
    titles = Counter(post.text.partition("\n")[0] for post in report.messages)
    for title, times in titles.most_common(_TITLES):
        print(f"  {times:>4,}  {plain(title)}")
    if len(titles) > _TITLES:
        print("  --messages prints them all.")


def _print_wrong_kills(report: "Report") -> None:
    from spanwatch.backtest.tuning import CONFIDENCE, upper_bound

    if not report.successful:
        return
    wrong, traces = report.total.successful_killed, report.total.successful_killed_traces
    print(
        f"\n{plain(report.settings)}: {percent(wrong / report.successful)} of successful runs killed; "
        f"below {percent(upper_bound(wrong, report.successful))} with {CONFIDENCE:.0%} confidence."
    )
    for trace_id in traces[:5]:
        print(f"  trace {trace_id}")
