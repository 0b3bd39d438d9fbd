"""An answer with nothing behind it."""

from spanwatch.detectors.base import Detector, state
from spanwatch.detectors.builtin.answers import CheckedAnswer, later_answer, unsupported_claim
from spanwatch.detectors.builtin.empty_rate import EmptyRate
from spanwatch.detectors.builtin.purposes import Purpose, purpose_by_name
from spanwatch.detectors.finding import Evidence, Finding
from spanwatch.detectors.run import Run
from spanwatch.spans.patterns import fits_any
from spanwatch.spans.step import Exchange, Step

MAX_TOOLS = 64


def _is_earlier_evidence(exchange: Exchange) -> bool:
    """A request that is a run of its own has its earlier results only in its prompt."""
    return bool(exchange.turns_ago) and not exchange.failed and not (exchange.result and exchange.result.empty)


class EmptyResult(Detector):
    """Notifies when all of the evidence was empty and the answer does not say so, and records other empty results."""

    kinds = ("model", "tool", "retrieval")
    companions = (EmptyRate,)

    actions: frozenset[str] = frozenset()
    lookups: frozenset[str] = frozenset()

    found: bool = state(False)  # some result was not empty, or may not have been
    blank: dict[str, bool] | None = state(None)  # by tool: all its results so far were empty
    empty_spans: list[str] | None = state(None)  # of the first few empty lookups
    tool: str = state("")  # the latest empty lookup
    empty_at: float = state(0.0)
    answered_at: float = state(0.0)
    answer: CheckedAnswer | None = state(None)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.kind == "model" or step.final:
            if step.dialogue and not self.found:
                self.found = any(map(_is_earlier_evidence, step.dialogue.exchanges))
                self.answer = later_answer(self.answer, step)
            if not self.found and step.finish != "tool_calls" and not step.failed and step.end > self.answered_at:
                self.answered_at = step.end
            return None
        if step.failed or step.paused or step.killed:
            return None
        blank = self.blank
        if blank is None:
            blank = self.blank = {}
        if step.empty:
            return self._on_empty(run, step, blank)
        self.found = True
        if len(blank) < MAX_TOOLS or step.name in blank:
            blank[step.name] = False
        return None

    def on_update(self, run: Run, step: Step) -> Finding | None:
        return self.on_step(run, step) if step.dialogue or (step.result is not None and not step.empty) else None

    def on_close(self, run: Run) -> Finding | None:
        if self.blank:
            for name, empty in self.blank.items():
                if self._purpose(name) != "action":
                    run.report(EmptyRate, name, empty)
            self.blank = None
        if self.found or not self.empty_spans or self.answered_at <= self.empty_at or run.failed or run.killed:
            return None
        answer = self.answer if self.answer and self.answer.end > self.empty_at else None
        if answer and answer.admits and not answer.unsupported:
            return None
        summary = (
            f"The agent answered with no evidence: {self.tool} returned nothing, and no other call returned anything."
        )
        evidence: Evidence = {"empty_results": run.totals.empty_results, "tool_calls": run.totals.tool_calls}
        if answer:
            evidence |= {"admits": answer.admits, "unsupported": answer.unsupported}
            if answer.unsupported:
                summary += f" The answer states {unsupported_claim(answer.unsupported)}."
            else:
                summary += " The answer does not say that nothing was found."
        return Finding(
            summary,
            advice="Check the answer for invented facts. Have the tool say that it found nothing, and the agent too.",
            evidence=evidence,
            span_ids=[*self.empty_spans, answer.span_id] if answer else list(self.empty_spans),
            tool=self.tool,
        )

    def _on_empty(self, run: Run, step: Step, blank: dict[str, bool]) -> Finding:
        if len(blank) < MAX_TOOLS:
            blank.setdefault(step.name, True)
        purpose = "lookup" if step.kind == "retrieval" else self._purpose(step.name)
        if not self.found and (
            purpose == "lookup" or (purpose == "unknown" and not run.published(EmptyRate, step.name))
        ):
            self.empty_spans = [*(self.empty_spans or ()), step.span_id][:5]
            if step.end > self.empty_at:
                self.tool, self.empty_at = step.name, step.end
        return Finding(
            f"{step.name} returned nothing.",
            "record",
            advice="Nothing, if it is an action or a later call finds what the agent needs.",
            span_ids=[step.span_id],
            tool=step.name,
        )

    def _purpose(self, name: str) -> Purpose:
        if fits_any(name, self.actions) and name not in self.lookups:
            return "action"
        return "lookup" if fits_any(name, self.lookups) else purpose_by_name(name)
