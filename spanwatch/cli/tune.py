"""`spanwatch tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spanwatch.cli._options import Config
from spanwatch.cli._past import Files, Kafka, OutputFormat, Since, Successes, Topic, Until, percent, recording
from spanwatch.cli._tables import print_json, print_table
from spanwatch.common.errors import UserError
from spanwatch.common.figures import money
from spanwatch.common.terminal import plain

if TYPE_CHECKING:
    from spanwatch.backtest.tuning import Tuning

app = typer.Typer()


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
    format: OutputFormat = OutputFormat.TEXT,
) -> None:
    """Choose the loop detector's levels from past runs, and write a copy of the settings with them."""
    from spanwatch.backtest import tuning
    from spanwatch.backtest.outcomes import Outcomes, parse_verdicts, read_verdicts
    from spanwatch.cli._client import call
    from spanwatch.settings import load_settings

    target = _share(max_false_kills)
    if output.exists() and not force:
        raise UserError(f"{output} exists: name another --output, or replace it with --force")
    settings = load_settings(config, kafka={"bootstrap": kafka, "input_topic": topic})
    marks = read_verdicts(verdicts) if verdicts else []
    if server:
        marks += parse_verdicts(call(server, "GET", "/api/verdicts"), f"the answer of {server}")
    outcomes = Outcomes(success or (), marks)
    with recording(settings, outcomes, files, kafka, topic, since, until) as past:
        result = tuning.tune(past.test, settings, target)
    result.marked = len(outcomes.marked)
    tuning.write_settings(result, config, output, force)
    if format is OutputFormat.JSON:
        print_json(result)
    else:
        _print(result)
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


def _print(result: "Tuning") -> None:
    marked = f" People's marks decided {result.marked:,}." if result.marked else ""
    print(f"{result.runs:,} runs: {result.successful:,} successful, {result.unknown:,} with no outcome.{marked}\n")
    rows = [
        [
            f"{trial.kill_at:g}",
            f"{trial.killed:,}",
            f"{trial.successful_killed:,}",
            percent(trial.rate),
            percent(trial.bound),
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
    chosen, target, sure = result.chosen, percent(result.target), f"with {result.confidence:.0%} confidence"
    if chosen is None:
        return f"Every level killed more than {target} of successful runs, so these settings let `loop` kill none."
    if result.proven:
        return (
            f"Proven: at kill_at = {chosen.kill_at:g}, false kills are below {percent(chosen.bound)} {sure}, "
            "as long as future runs are like these."
        )
    return (
        f"NOT proven: at kill_at = {chosen.kill_at:g}, {chosen.successful_killed:,} of {result.successful:,} "
        f"successful runs were killed, so {sure} the true rate may be up to {percent(chosen.bound)}.\n"
        f"Proving {target} takes at least {result.needed:,} successful runs, and more if any is killed. "
        "Until then, tune is never bolder than your present settings."
    )
