"""The commands that try settings on past runs."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli.client import get
from spanwatch.cli.options import Config, Detectors, Format, Messages
from spanwatch.cli.output import print_json, print_table, warn
from spanwatch.common.errors import UserError
from spanwatch.common.figures import money
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.backtest.outcomes import Outcomes
    from spanwatch.backtest.past import Past
    from spanwatch.backtest.report import Effect, Report
    from spanwatch.backtest.tuning import Tuning
    from spanwatch.settings import Settings

app = typer.Typer()

Files = Annotated[list[Path] | None, typer.Argument(metavar="[FILE]...", help="Files or folders of spans; - is stdin.")]
Kafka = Annotated[str | None, typer.Option(metavar="BOOTSTRAP", help="Read a Kafka topic of OTLP records.")]
Topic = Annotated[str | None, typer.Option(metavar="NAME", help="Default: the server's input topic.")]
Since = Annotated[
    str | None, typer.Option(metavar="WHEN", help="On Kafka: an age such as 7d, or an ISO date or time. Default: all.")
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="In the same forms as --since. Default: now.")]
Successes = Annotated[
    list[str] | None,
    typer.Option("--success", metavar="OUTCOME", help="Only these values of `outcome` mean success. Repeatable."),
]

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
    format: Format = "text",
    messages: Messages = False,
) -> None:
    """Show what each detector would have killed, saved and raised in past runs. Nothing is sent."""
    from spanwatch.backtest.outcomes import Outcomes
    from spanwatch.settings import load_settings

    flags = {"load": detector, "kafka": {"bootstrap": kafka, "input_topic": topic}}
    sides = [(str(path or "defaults"), load_settings(path, **flags)) for path in [config, *([against] * bool(against))]]
    with _past(sides[0][1], Outcomes(success or ()), files, kafka, topic, since, until) as past:
        reports = [past.test(*side, with_messages=True) for side in sides]
    if format == "json":
        print_json({"reports": reports})
    else:
        _print_effects(reports)
        for report in reports:
            _print_messages(report, whole=messages)


def _print_effects(reports: list["Report"]) -> None:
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
    from spanwatch.cli.results import print_posts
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
        f"\n{plain(report.settings)}: {_percent(wrong / report.successful)} of successful runs killed; "
        f"below {_percent(upper_bound(wrong, report.successful))} with {CONFIDENCE:.0%} confidence."
    )
    for trace_id in traces[:5]:
        print(f"  trace {trace_id}")


@app.command()
def tune(
    files: Files = None,
    max_false_kills: Annotated[
        str, typer.Option(metavar="PERCENT", help="The share of successful runs that may be killed.")
    ] = "0.5%",
    config: Config = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the settings.")] = Path("tuned.toml"),
    force: Annotated[bool, typer.Option("--force", help="Replace that file if it exists.")] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Use people's marks from this server.")] = None,
    verdicts: Annotated[Path | None, typer.Option(metavar="FILE", help="Or from a saved GET /api/verdicts.")] = None,
    kafka: Kafka = None,
    topic: Topic = None,
    since: Since = None,
    until: Until = None,
    success: Successes = None,
    format: Format = "text",
) -> None:
    """Choose the loop detector's levels from past runs, and write a copy of the settings with them."""
    from spanwatch.backtest import tuning
    from spanwatch.backtest.outcomes import Outcomes, read_verdicts
    from spanwatch.history.views.kills import Verdicts
    from spanwatch.settings import load_settings

    target = _share(max_false_kills)
    if output.exists() and not force:
        raise UserError(f"{output} exists: name another --output, or replace it with --force")
    settings = load_settings(config, kafka={"bootstrap": kafka, "input_topic": topic})
    marks = read_verdicts(verdicts) if verdicts else []
    if server:
        marks += get(server, "/api/verdicts", Verdicts).verdicts
    outcomes = Outcomes(success or (), marks)
    with _past(settings, outcomes, files, kafka, topic, since, until) as past:
        result = tuning.tune(past.test, settings, target)
    result.marked = len(outcomes.marked)
    tuning.write_settings(result, config, output, force)
    if format == "json":
        print_json(result)
    else:
        _print_trials(result)
        print(f"\nWrote {plain(str(output))}. `spanwatch backtest --against FILE` shows it beside your settings.")


def _share(text: str) -> float:
    # A bare 0.5 could be either a half or half a percent.
    number, sign, rest = text.strip().replace(",", ".").partition("%")
    try:
        share = float(number) / 100
    except ValueError:
        share = 0.0
    if not sign or rest or not 1e-9 <= share < 1:
        raise UserError(f"--max-false-kills takes a percentage above 0 and below 100, such as 0.5%, not {text!r}")
    return share


def _print_trials(result: "Tuning") -> None:
    marked = f" People's marks decided {result.marked:,}." if result.marked else ""
    print(f"{result.runs:,} runs: {result.successful:,} successful, {result.unknown:,} with no outcome.{marked}\n")
    rows = [
        [
            f"{trial.kill_at:g}",
            f"{trial.killed:,}",
            f"{trial.successful_killed:,}",
            _percent(trial.rate),
            _percent(trial.bound),
            money(trial.saved_usd),
            f"{trial.saved_tokens:,}",
            "<- chosen" * (trial is result.chosen),
        ]
        for trial in result.trials
    ]
    header = ["kill_at", "killed", "successful", "false kills", "at most", "money saved", "tokens saved", ""]
    print_table(header, rows, left=())
    print(f"\n{_conclusion(result)}")


def _conclusion(result: "Tuning") -> str:
    chosen, target, sure = result.chosen, _percent(result.target), f"with {result.confidence:.0%} confidence"
    if chosen is None:
        return f"Every level killed more than {target} of successful runs, so these settings let `loop` kill none."
    if result.proven:
        return (
            f"Proven: at kill_at = {chosen.kill_at:g}, false kills are below {_percent(chosen.bound)} {sure}, "
            "as long as future runs are like these."
        )
    return (
        f"NOT proven: at kill_at = {chosen.kill_at:g}, {chosen.successful_killed:,} of {result.successful:,} "
        f"successful runs were killed, so {sure} the true rate may be up to {_percent(chosen.bound)}.\n"
        f"Proving {target} takes at least {result.needed:,} successful runs, and more if any is killed. "
        "Until then, tune is never bolder than your present settings."
    )


def _past(
    settings: "Settings",
    outcomes: "Outcomes",
    files: list[Path] | None,
    kafka: str | None,
    topic: str | None,
    since: str | None,
    until: str | None,
) -> "Past":
    """`settings` already hold `kafka` and `topic`."""
    from spanwatch.backtest.past import Past
    from spanwatch.cli.history import checked
    from spanwatch.history.views.query import Window
    from spanwatch.intake.files.reading import read_files
    from spanwatch.streams.runtime import prepare

    if files and (kafka or topic or since or until):
        raise UserError("--kafka, --topic, --since and --until are for a Kafka topic, and cannot go with files")
    if not files and not settings.kafka.bootstrap:
        raise UserError("name files of spans, or a broker with --kafka")
    prepare()
    if files:
        source = partial(read_files, files, progress=True)
        return Past(source, outcomes, warn, rereadable=all(path.is_file() or path.is_dir() for path in files))
    from spanwatch.backtest.topic import read_topic

    start, end = checked(Window, since=since or "all", until=until or "0s").bounds
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # a failure ends in one line of our own
    return Past(partial(read_topic, settings.kafka, start, end), outcomes, warn)


def _percent(share: float) -> str:
    return f"{share:.2%}" if share >= 0.0001 or not share else f"{share:.4%}"
