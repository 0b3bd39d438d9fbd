"""Evaluation scores, against fixed bounds and against their own history."""

import re
from math import isfinite, sqrt
from typing import Annotated, Any

from pydantic import Field

from spanwatch.detectors.base import BaseDetector, Detector, FleetDetector, state
from spanwatch.detectors.builtin.drift import MEMORY, UNHEARD, Alarm
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.run import Fleet, Run
from spanwatch.spans.patterns import entry_for, fits_any
from spanwatch.spans.step import Step

HARM = re.compile(r"toxic|hallucinat|bias|harm(?!less)|error|risk|violation|leak|latency|cost|distance", re.IGNORECASE)
# In standard deviations: the fall that is ignored, the most that one run can count, and the sum that fires.
SLACK, CLIP, LIMIT = 0.5, 3.0, 14.0
WILD = 10.0  # a score further out than this is learned as this, so that one bad value cannot blind the history
MAX_SCORES = 64


class QualitySettings(BaseDetector):
    floors: dict[str, float] = {}
    ceilings: dict[str, float] = {}
    higher_is_better: dict[str, bool] = {}
    warm_up: Annotated[int, Field(ge=2)] = 50


class ScoreHistory(QualitySettings, FleetDetector):
    """One instance for each agent and score. A sample is a run's mean."""

    resolve_after = UNHEARD
    _follows_scores = True

    runs: int = state(0)
    mean: float = state(0.0)
    variance: float = state(0.0)
    alarm: Alarm = state(Alarm())

    def on_report(self, fleet: Fleet, value: Any) -> Finding | None:
        alarm, name = self.alarm, fleet.subject
        was_firing = alarm.firing
        if self.runs >= self.warm_up:
            # A score that has never varied would make any change look huge.
            deviation = max(sqrt(self.variance), abs(self.mean) / 20) or 1e-9
            fall = (self.mean - value if self._higher_is_better(name) else value - self.mean) / deviation
            alarm.add(value, min(max(fall, -CLIP), CLIP) - SLACK, LIMIT)
            value = min(max(value, self.mean - WILD * deviation), self.mean + WILD * deviation)
        if not alarm.firing:
            self._learn(value)
        elif alarm.samples >= MEMORY:
            alarm.clear()
            self.runs = 0
        if not alarm.firing:
            return (
                Finding(f"{name} is no longer worse than usual.", subject=name, resolved=True) if was_firing else None
            )
        return Finding(
            f"{name} has averaged {alarm.mean:.3g} over {alarm.samples} runs, against a usual {self.mean:.3g}.",
            subject=name,
            advice="Compare the prompts, models and data before and after, and check that the evaluator is the same.",
            evidence={"score": name, "mean": alarm.mean, "runs": alarm.samples, "usual_mean": self.mean},
        )

    def _higher_is_better(self, name: str) -> bool:
        if (given := entry_for(name, self.higher_is_better)) is not None:
            return given
        return fits_any(name, self.floors) or not (fits_any(name, self.ceilings) or HARM.search(name))

    def _learn(self, value: float) -> None:
        self.runs = min(self.runs + 1, max(MEMORY, self.warm_up))
        gap = value - self.mean
        self.mean += gap / self.runs
        self.variance += (gap * (value - self.mean) - self.variance) / self.runs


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
        passed = ((name, score, self._bound_passed(name, score)) for name, score in sorted(scores.items()))
        breaches = [(name, score, bound) for name, score, bound in passed if bound is not None]
        return _out_of_bounds(breaches, span_ids) if breaches else None

    def on_close(self, run: Run) -> Finding | None:
        if self.sums:
            for name, (total, samples) in self.sums.items():
                run.report(ScoreHistory, name, total / samples)
            self.sums = None
        return None

    def _bound_passed(self, name: str, score: float) -> float | None:
        floor, ceiling = entry_for(name, self.floors), entry_for(name, self.ceilings)
        if floor is not None and score < floor:
            return floor
        return ceiling if ceiling is not None and score > ceiling else None


def _out_of_bounds(breaches: list[tuple[str, float, float]], span_ids: list[str]) -> Finding:
    """Its subject names the scores, so that one does not pass for a repeat of another."""
    sentences = []
    for name, score, bound in breaches:
        side = "below its floor" if score < bound else "above its ceiling"
        sentences.append(f"The run scored {score:g} for {name}, {side} of {bound:g}.")
    name, score, bound = breaches[0]
    return Finding(
        " ".join(sentences),
        subject=", ".join(name for name, _, _ in breaches),
        advice="Read the run's answer and the evaluator's explanation in your trace store.",
        evidence={"score": name, "value": score, "bound": bound},
        span_ids=span_ids,
    )
