"""Evaluation scores, against fixed bounds and against their own history."""

import re
from dataclasses import replace
from math import isfinite, sqrt
from typing import Annotated

from pydantic import Field

from spanwatch.detectors import Detector, Finding, Fleet, Run, Step, state
from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.trends import Change, Details, Sign, TrendDetector
from spanwatch.spans.patterns import entry_for, fits_any

HARM = re.compile(r"toxic|hallucinat|bias|harm(?!less)|error|risk|violation|leak|latency|cost|distance", re.IGNORECASE)
WILD = 20.0  # standard deviations: a score further out counts as this, so that one bad value cannot blind the history
MAX_SCORES = 64
SCORE = Sign(
    name="score",
    label="The {subject} score",
    title="The {subject} score has got worse in {agent}",
    advice="Compare the prompts, models and data before and after, and check that the evaluator is the same.",
    unit="score",
    least=1.0,
)


class QualitySettings(BaseDetector):
    floors: dict[str, float] = {}  # the lowest good value of each score
    ceilings: dict[str, float] = {}  # the highest good value of each score
    higher_is_better: dict[str, bool] = {}  # by score, where its name or its ceiling does not tell
    warm_up: Annotated[int, Field(ge=2)] = 50  # the runs that it must see before it compares a score with its history


class ScoreHistory(TrendDetector, QualitySettings):
    """One instance for each agent and score. A sample is a run's mean."""

    version = 2
    _follows_scores = True
    _subject_evidence = "score"

    direction: int = state(1)  # -1 if higher is better, since it is a rise that is watched for

    @classmethod
    def check_settings(cls) -> None:
        cls.signs = {SCORE.name: replace(SCORE, warm_up=cls.warm_up)}

    def on_report(self, fleet: Fleet, score: float) -> list[Finding] | None:
        sign, direction = self.signs[SCORE.name], -1 if self._higher_is_better(fleet.subject) else 1
        if direction != self.direction:
            self.direction = direction
            self.monitor.turn_over()
        if (trend := self.monitor.trends.get(sign.name)) and trend.usual:
            reach = WILD * sqrt(trend.variance)
            score = min(max(score, trend.usual.average - reach), trend.usual.average + reach)
        return self.watch(fleet, [(sign, direction * score, score)], fleet.versions)

    def _higher_is_better(self, name: str) -> bool:
        if (given := entry_for(name, self.higher_is_better)) is not None:
            return given
        return fits_any(name, self.floors) or not (fits_any(name, self.ceilings) or HARM.search(name))

    def details(self, fleet: Fleet, change: Change) -> Details:
        before, after = change.averages(SCORE)
        return Details({"score": fleet.subject, "mean": after, "runs": change.samples, "usual_mean": before})


class Quality(QualitySettings, Detector):
    """Checks each score against its bounds at once, and hands the run's means to their histories at its end."""

    companions = (ScoreHistory,)
    _dormant = True

    sums: dict[str, tuple[float, int]] | None = state(None)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if not step.scores:
            return None
        sums = self.sums = self.sums or {}
        scores = {name: score for name, score in step.scores.items() if isfinite(score * score)}
        for name, score in scores.items():
            if name in sums or len(sums) < MAX_SCORES:
                total, samples = sums.get(name, (0.0, 0))
                sums[name] = (total + score, samples + 1)
        return self.check_bounds(scores, [step.span_id])

    def check_bounds(self, scores: dict[str, float], span_ids: list[str]) -> Finding | None:
        """Its subject names the scores, so that one does not pass for a repeat of another."""
        bounds = {name: self._bound_passed(name, scores[name]) for name in sorted(scores)}
        if not (passed := {name: bound for name, bound in bounds.items() if bound is not None}):
            return None
        first = min(passed)
        return Finding(
            " ".join(_out_of_bounds(name, scores[name], bound) for name, bound in passed.items()),
            subject=", ".join(passed),
            advice="Read the run's answer and the evaluator's explanation in your trace store.",
            evidence={"score": first, "value": scores[first], "bound": passed[first]},
            span_ids=span_ids,
        )

    def on_close(self, run: Run) -> None:
        if self.sums:
            for name, (total, samples) in self.sums.items():
                run.report(ScoreHistory, name, total / samples)
            self.sums = None

    def _bound_passed(self, name: str, score: float) -> float | None:
        floor, ceiling = entry_for(name, self.floors), entry_for(name, self.ceilings)
        if floor is not None and score < floor:
            return floor
        return ceiling if ceiling is not None and score > ceiling else None


def _out_of_bounds(name: str, score: float, bound: float) -> str:
    side = "below its floor" if score < bound else "above its ceiling"
    return f"The run scored {score:g} for {name}, {side} of {bound:g}."
