"""A run that costs far more than the rolling P99 of its agent's runs."""

from math import isfinite
from typing import Annotated, Any

from msgspec import Struct
from prometheus_client import Gauge
from pydantic import Field

from spanwatch.detectors import Detector, Finding, Fleet, FleetDetector, Run, Step, Summary, Totals, state
from spanwatch.detectors.base import BaseDetector
from spanwatch.detectors.wording import amount, count

LASTING = 30  # spikes within one window
OUTLIER = 10  # times the P97 of the warm-up
CALM = 200  # runs far below the P99, after which it is out of date
ANNOUNCE_AT = 10  # runs: an agent that is only being tried out needs no word about warming up
NOTICEABLE = 0.02  # a smaller move of the P99 is not published
CHARACTERS_PER_TOKEN = 4
LARGE_RESULT = 2000  # characters: smaller ones drive no spike
MAX_SERIES = 200
LARGEST_WINDOW = 14_000  # two windows of 9 bytes a run must fit in a detector's saved state

WARMTH = Gauge(
    "spanwatch_cost_baseline_warmth",
    "Share of its warm-up that a cost baseline has done; cost_spike judges runs from 1",
    ["agent", "task_type"],
)
_series: set[tuple[str, str]] = set()


class CostSettings(BaseDetector):
    multiple: Annotated[float, Field(ge=1)] = 3.0  # it notifies above this many times the P99
    warm_up: Annotated[int, Field(ge=2)] = 100  # how many runs must end before it judges any
    window: Annotated[int, Field(ge=2, le=LARGEST_WINDOW)] = 1000  # the latest runs that the P99 covers

    @classmethod
    def check_settings(cls) -> None:
        if cls.warm_up > cls.window:
            raise ValueError("warm_up must not be above window")


class RecentCosts(Struct, array_like=True):
    """The latest runs, in one unit."""

    values: list[float] = []
    spikes: list[tuple[int, float]] = []  # held out, each with the number of its run
    runs: int = 0
    calm: int = 0  # runs since the last that came near the P99
    p99: float | None = None  # as last published


class CostBaseline(CostSettings, FleetDetector):
    """One instance for each agent and task type. It publishes the P99 in dollars and in tokens."""

    __slots__ = ("_quantiles",)  # not state: river's is opaque, so estimators are rebuilt from the saved values

    dimension = "task_type"
    resolve_after = FleetDetector.forget_after

    usd: RecentCosts = state(RecentCosts())
    tokens: RecentCosts = state(RecentCosts())

    def __init__(self) -> None:
        super().__init__()
        self._quantiles: dict[tuple[str, int], Any] = {}

    @classmethod
    def run_subject(cls, run: Run) -> str | None:
        if run.killed or not (run.totals.tokens or run.totals.cost_usd):
            return None
        return run.dimensions.get("task_type", "")

    def on_close(self, fleet: Fleet, run: Summary) -> Finding | None:
        was_warm = self._warm()
        moved = self._learn("usd", self.usd, run.totals.cost_usd)
        if self._learn("tokens", self.tokens, run.totals.tokens) or moved:
            fleet.publish({"usd": self.usd.p99, "tokens": self.tokens.p99})
        labels, runs = (fleet.agent, fleet.subject), max(self.usd.runs, self.tokens.runs)
        if (labels in _series and not was_warm) or (labels not in _series and len(_series) < MAX_SERIES):
            _series.add(labels)
            WARMTH.labels(*labels).set(min(1.0, runs / self.warm_up))
        if was_warm or runs < ANNOUNCE_AT:
            return None
        whose = f"{fleet.subject} runs" if fleet.subject else "runs"
        return Finding(
            f"Costs of {whose} are now judged against their P99."
            if self._warm()
            else f"Warming up: costs of {whose} are judged once {self.warm_up} have ended.",
            "record",
            subject=f"warm-up {fleet.subject}".strip(),
            advice="Set a budget if you need a limit before then.",
            evidence={"runs": runs, "warm_up": self.warm_up},
            resolved=self._warm(),
        )

    def _dropped(self, fleet: Fleet) -> None:
        if (labels := (fleet.agent, fleet.subject)) in _series:
            _series.remove(labels)
            WARMTH.remove(*labels)

    def _warm(self) -> bool:
        return self.tokens.p99 is not None or self.usd.p99 is not None

    def _learn(self, unit: str, window: RecentCosts, value: float | None) -> bool:
        """Whether the P99 has moved enough to be worth publishing."""
        if not value or not isfinite(value):  # NaN would panic river
            return False
        window.runs += 1
        fresh = self._admit(window, float(value))
        window.values += fresh
        del window.values[: -self.window]
        if not fresh or window.runs < self.warm_up:
            return False
        quantile = None if self._purge(window, value) else self._quantiles.get((unit, self.window))
        if quantile is None:
            from river.stats import RollingQuantile  # takes 0.3 s, which short commands need not pay

            quantile = self._quantiles[unit, self.window] = RollingQuantile(0.99, self.window)
            fresh = window.values
        for value in fresh:
            quantile.update(value)
        p99: float = quantile.get() or 0.0
        if window.p99 is not None and abs(p99 - window.p99) <= NOTICEABLE * window.p99:
            return False
        window.p99 = p99
        return True

    def _admit(self, window: RecentCosts, value: float) -> list[float]:
        """Spikes are held out, until there are so many that they are a change."""
        if window.p99 is None or value <= self.multiple * window.p99:
            return [value]
        window.spikes = [spike for spike in window.spikes if spike[0] > window.runs - self.window]
        window.spikes.append((window.runs, value))
        if len(window.spikes) < LASTING:
            return []
        spikes, window.spikes = window.spikes, []
        return [spike for _, spike in spikes]

    def _purge(self, window: RecentCosts, value: float) -> bool:
        """Drop the outliers that got in: during the warm-up, or as a change that did not last."""
        if window.p99 is None:
            ordered = sorted(window.values)
            bound = OUTLIER * ordered[-1 - len(ordered) * 3 // 100]
        else:
            bound = window.p99 / max(self.multiple, 3)
            window.calm = 0 if value > bound else window.calm + 1
            if window.calm < CALM:
                return False
        window.values, window.calm = [value for value in window.values if value <= bound], 0
        return True


class Suspect(Struct, array_like=True, frozen=True, gc=False):
    name: str
    span_id: str
    size: int  # a call's tokens, or a result's characters
    usd: float = 0.0
    llm_calls: int = 0  # that came before a result, and so did not read it


NOBODY = Suspect("", "", 0)


class CostSpike(CostSettings, Detector):
    """Compares a run, while it is going, with the P99 of its agent and task type."""

    kinds = ("model", "embedding", "tool", "retrieval")
    companions = (CostBaseline,)

    call: Suspect | None = state(None)  # the most expensive
    result: Suspect | None = state(None)  # the largest
    reported: float = state(1.0)  # the multiple of P99 that the run must pass for its next finding

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.kind != "model":
            result = step.result
            if result is not None and result.size > LARGE_RESULT and result.size > (self.result or NOBODY).size:
                self.result = Suspect(step.name, step.span_id, result.size, llm_calls=run.totals.llm_calls)
            if not (step.cost_usd or step.input_tokens):
                return None
        usd, call = step.cost_usd or 0.0, self.call or NOBODY
        if usd >= call.usd:
            tokens = (step.input_tokens or 0) + (step.output_tokens or 0)
            if usd > call.usd or tokens > call.size:
                self.call = Suspect(step.name, step.span_id, tokens, usd)
        return self.on_close(run)

    on_update = on_step

    def on_close(self, run: Run) -> Finding | None:
        p99, totals = run.published(CostBaseline, run.dimensions.get("task_type", "")), run.totals
        if p99 is None:
            return None
        if not totals.unpriced_calls and 0 < (totals.cost_usd or 0) <= (p99["usd"] or 0):
            return None  # nearly every run, so it is worth the short cut
        return self._spike(run, p99) if _excess(totals, p99)[0] > self.reported else None

    def _spike(self, run: Run, p99: dict[str, float | None]) -> Finding:
        times, unit, spent = _excess(run.totals, p99)
        # Usage that two instrumentors both reported may be counted twice for a moment: wake nobody for that.
        loud = times > self.multiple and _excess(run.firm_totals(), p99)[0] > self.multiple
        self.reported = self.multiple  # past that it says so at each step, since the run may come to do harm
        suspect, cause, advice = self._driver(run.totals, unit, spent)
        task_type = run.dimensions.get("task_type")
        return Finding(
            f"The run has used {amount(spent, unit)}, {times:.1f} times the P99 of {amount(spent / times, unit)}"
            f"{f' for {task_type} runs' if task_type else ''}: {cause}.",
            "notify" if loud else "record",
            advice=advice,
            evidence={unit: spent, f"p99_{unit}": p99[unit], "times_p99": round(times, 2), "driver": suspect.name},
            span_ids=[suspect.span_id] if suspect.span_id else [],
            tool=suspect.name if suspect is self.result else "",
        )

    def _driver(self, totals: Totals, unit: str, spent: float) -> tuple[Suspect, str, str]:
        """What drove the cost, in words, and what to do about it."""
        call, result = self.call or NOBODY, self.result or NOBODY
        readers = totals.llm_calls - result.llm_calls
        if 3 * readers * result.size / CHARACTERS_PER_TOKEN > totals.input_tokens:
            cause = f"{result.name} returned {result.size:,} characters, read by {count(readers, 'model call')}"
            return result, cause, "Have the tool return less, or drop its result from the context once used."
        highest = call.usd if unit == "usd" else call.size
        if not highest:
            return call, "its spans give no usage for single calls", "Instrument the model calls to see which it was."
        if 2 * highest > spent:
            cause = f"one call to {call.name} took {amount(highest, unit)}"
            return call, cause, "Check that call's model, and the size of its prompt and output."
        cause = f"it has made {count(totals.steps, 'call')}, the costliest to {call.name} at {amount(highest, unit)}"
        return call, cause, "Check why the run needs so many calls, and set a budget to cap it."


def _excess(totals: Totals, p99: dict[str, float | None]) -> tuple[float, str, float]:
    """How many times its P99 the run has used, in which unit, and how much. Tokens stand in for missing prices."""
    usd, usual_usd, usual_tokens = totals.cost_usd, p99["usd"], p99["tokens"]
    by_usd = (usd / usual_usd, "usd", usd) if usd and usual_usd else (0.0, "usd", 0.0)
    if (by_usd[0] and not totals.unpriced_calls) or not usual_tokens:
        return by_usd
    return max(by_usd, (totals.tokens / usual_tokens, "tokens", totals.tokens))
