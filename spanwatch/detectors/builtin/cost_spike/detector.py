"""A run that costs far more than runs of its kind do."""

from msgspec import Struct

from spanwatch.detectors.base import Detector, state
from spanwatch.detectors.builtin.cost_spike.baseline import CostBaseline, CostSettings
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.run import Run, Totals
from spanwatch.detectors.wording import amount, count
from spanwatch.protocol.step import Step

CHARACTERS_PER_TOKEN = 4
LARGE_RESULT = 2000  # characters: smaller ones drive no spike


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
        p99 = run.published(CostBaseline, run.dimensions.get("task_type", ""))
        if p99 is None:
            return None
        totals = run.totals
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
