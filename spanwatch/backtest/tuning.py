"""Chooses how patient the loop detector is, from past runs."""

from collections.abc import Callable
from itertools import takewhile
from math import ceil, log
from pathlib import Path
from typing import Any

import tomlkit
from msgspec import Struct

from spanwatch.backtest.report import Report
from spanwatch.common.errors import UserError
from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.detectors.loading import load_detectors
from spanwatch.settings import Settings

CONFIDENCE = 0.95
LEVELS = (30.0, 20.0, 15.0, 10.0, 8.0, 6.0, 5.0, 4.0, 3.0)  # the most patient first


class Trial(Struct):
    kill_at: float
    killed: int
    successful_killed: int
    rate: float  # of successful runs
    bound: float  # the true rate is below this, with CONFIDENCE
    saved_tokens: int
    saved_usd: float | None


class Tuning(Struct):
    target: float
    confidence: float
    runs: int
    successful: int
    unknown: int
    needed: int  # successful runs, none of them killed, that would prove the target
    trials: list[Trial]
    chosen: Trial | None  # None when every level kills too many
    proven: bool
    loop: dict[str, Any]  # for [detectors.loop]
    marked: int = 0  # runs whose outcome came from a person's mark


def upper_bound(events: int, trials: int) -> float:
    """The exact (Clopper-Pearson) one-sided bound on a rate."""
    from scipy.special import betaincinv

    return 1.0 if events >= trials else float(betaincinv(events + 1, trials - events, CONFIDENCE))


def tune(test: Callable[[str, Settings], Report], settings: Settings, target: float) -> Tuning:
    plugins = load_detectors(settings.load, settings.detectors)
    current = next((plugin.cls for plugin in plugins if plugin.key == Loop.name), None)
    if current is None:
        raise UserError("the loop detector is switched off in these settings, so there is nothing to tune")
    # Only the loop's own kills are on trial, as they would be once the user lets it kill.
    others = {plugin.name: settings.detectors.get(plugin.name, {}) | {"enabled": False} for plugin in plugins}
    policy = [rule for rule in settings.policy if not rule.raise_to]
    trials = []
    for level in sorted({*LEVELS, current.kill_at}, reverse=True):
        table = settings.detectors.get(Loop.name, {}) | {"kill_at": level, "max_action": "kill"}
        detectors = settings.detectors | others | {Loop.name: table}
        report = test("", settings.model_copy(update={"detectors": detectors, "policy": policy}))
        if not report.successful:
            raise UserError(
                f"none of the {report.runs:,} runs is known to have succeeded: "
                "give runs an `outcome` dimension, or mark findings in the console"
            )
        trials.append(_trial(level, report))
    chosen, proven = _choose(trials, target, current.kill_at)
    return Tuning(
        target=target,
        confidence=CONFIDENCE,
        runs=report.runs,
        successful=report.successful,
        unknown=report.unknown,
        needed=ceil(log(1 - CONFIDENCE) / log(1 - target)),
        trials=trials,
        chosen=chosen,
        proven=proven,
        loop={"kill_at": chosen.kill_at} if chosen else {"max_action": _no_kill(settings)},
    )


def _no_kill(settings: Settings) -> str:
    ceiling: str = settings.detectors.get(Loop.name, {}).get("max_action", "kill")
    return "steer" if ceiling == "kill" else ceiling


def _trial(level: float, report: Report) -> Trial:
    effect, good = report.total, report.successful
    wrong = effect.successful_killed
    return Trial(
        level, effect.killed, wrong, wrong / good, upper_bound(wrong, good), effect.saved_tokens, effect.saved_usd
    )


def _choose(trials: list[Trial], target: float, current: float) -> tuple[Trial | None, bool]:
    """Testing in a fixed order and stopping at the first miss keeps the bound true, although many levels are tried."""
    proven = list(takewhile(lambda trial: trial.bound <= target, trials))
    # With too few runs to prove anything, there are no grounds to be bolder than now.
    fair = proven or list(takewhile(lambda trial: trial.rate <= target and trial.kill_at >= current, trials))
    best = max(fair, key=lambda trial: (trial.saved_tokens, -abs(trial.kill_at - current)), default=None)
    return best, bool(proven)


def write_settings(tuning: Tuning, config: Path | None, output: Path, replace: bool) -> None:
    """A copy of `config`, comments and all, with the chosen values. Only its owner may read it: it may hold secrets."""
    document = tomlkit.parse(config.read_text("utf-8-sig") if config else "")
    detectors = document.setdefault("detectors", tomlkit.table(is_super_table=True))
    if Loop.name in detectors:
        detectors[Loop.name].update(tuning.loop)
    else:
        detectors[Loop.name] = tuning.loop
    try:
        output.touch(0o600, exist_ok=replace)
        output.write_text(tomlkit.dumps(document), "utf-8")
    except OSError as error:
        raise UserError(f"cannot write {output}: {error.strerror}") from None
