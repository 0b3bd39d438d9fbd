"""Takes a run's measure for its agent's vital signs, and samples its model calls for their model's."""

from spanwatch.detectors import Detector, Run, Step, state
from spanwatch.detectors.builtin.vitals.agent import AgentVitals, Measure
from spanwatch.detectors.builtin.vitals.model import ModelVitals
from spanwatch.detectors.builtin.vitals.signs import RECORDING_THE_ORDINARY
from spanwatch.detectors.outcome import is_bad_outcome
from spanwatch.detectors.run import VERSIONS, only

SAMPLED_EVERY = 16  # model calls of a run, beginning with its first: one long run must not speak for a model
DIMENSIONS = (*VERSIONS, "tenant", "user", "session")


class Vitals(Detector):
    kinds = ("model", "agent", "workflow", "other")
    companions = (AgentVitals, ModelVitals)
    _closes_last = True

    reply: tuple[float, str, bool] = state((0.0, "", False))  # the latest: its end, its model, and whether it is blank
    error: str = state("")
    model_failed: bool = state(False)
    measured: bool = state(False)

    def on_step(self, run: Run, step: Step) -> None:
        if step.failed:
            self.error = step.error_type or self.error
            if step.kind == "model" and not (self.model_failed or step.killed):
                self.model_failed = True
                run.report(ModelVitals, step.name, (run.agent, True, step.error_type, 0.0, 0))
        elif step.kind == "model" and not (step.killed or step.paused):
            if (calls := run.totals.llm_calls) % SAMPLED_EVERY == 1:
                call = run.agent, False if calls == 1 else None, "", step.end - step.start, step.output_tokens or 0
                run.report(ModelVitals, step.name, call)
            self.on_update(run, step)

    def on_update(self, run: Run, step: Step) -> None:
        if step.kind == "model" and step.end >= self.reply[0] and not step.failed:
            self.reply = step.end, step.name, step.dialogue is not None and step.dialogue.ending == "blank"

    def on_close(self, run: Run) -> None:
        totals = run.totals
        # A run that was refused before its first call says nothing of the agent.
        if self.measured or not (totals.steps or (run.failed and not run.actions)):
            return
        self.measured = True
        labels = only(run.dimensions, DIMENSIONS)
        _, model, blank = self.reply
        if model:
            labels["model"] = model
        outcome = run.dimensions.get("outcome")
        measure: Measure = (
            labels,
            None if totals.left_out_calls else totals.cost_usd,
            totals.tokens,
            totals.steps,
            totals.input_tokens / (totals.llm_calls or 1),
            self.error if run.failed and not run.killed else None,
            None if outcome is None else is_bad_outcome(outcome),
            blank,
            totals.truncated_calls > 0,
            [name for name, action in run.actions.items() if action != "record" or name not in RECORDING_THE_ORDINARY],
        )
        run.report(AgentVitals, "", measure)
