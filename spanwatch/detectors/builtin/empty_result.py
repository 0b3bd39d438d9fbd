"""An answer with nothing behind it, and a tool that has started to return nothing."""

from spanwatch.detectors import Detector, Finding, Fleet, Run, Step, state
from spanwatch.detectors.answers import CheckedAnswer, later_answer, recent_turns, unsupported_claim
from spanwatch.detectors.finding import Evidence
from spanwatch.detectors.outcome import went_badly
from spanwatch.detectors.purposes import Purpose, purpose_by_name
from spanwatch.detectors.run import Call
from spanwatch.detectors.trends import Change, Details, Sign, TrendDetector
from spanwatch.detectors.usual import Usual
from spanwatch.protocol.step import Exchange
from spanwatch.spans.patterns import fits_any

EMPTY = Sign(
    name="empty_results",
    label="Empty results of {subject}",
    title="{subject} is coming back empty in {agent}",
    advice="Check its index or data source, its permissions, and whether its arguments have changed.",
    least=0.2,
    outage=True,
)
MAX_TOOLS = 64
SHOWN_SPANS = 5
OFTEN = 0.2  # of the healthy runs that use a tool: finding nothing is then an ordinary answer


def _is_earlier_evidence(exchange: Exchange) -> bool:
    """A request that is a run of its own has its earlier results only in its prompt."""
    return bool(exchange.turns_ago) and not exchange.failed and not (exchange.result and exchange.result.empty)


class EmptyRate(TrendDetector):
    """One instance for each agent and tool. A sample is a run, and says whether the tool gave it nothing at all."""

    version = 2
    signs = {EMPTY.name: EMPTY}

    def on_report(self, fleet: Fleet, value: bool) -> list[Finding] | None:
        return self.watch(fleet, [(EMPTY, value, value)], fleet.versions)

    def details(self, fleet: Fleet, change: Change) -> Details:
        empty, usual = round(change.after[EMPTY.name].amount), round(change.before[EMPTY.name].average, 4)
        return Details({"empty": empty, "runs": change.samples, "usual_rate": usual})


class UsuallyEmpty(Usual):
    """How often each tool gives a run nothing, in runs that go well."""


class EmptyResult(Detector):
    """Notifies when an answer makes up for a call that found nothing or failed, and records other empty results."""

    kinds = ("model", "tool", "retrieval")
    companions = (EmptyRate, UsuallyEmpty)

    actions: frozenset[str] = frozenset()  # tools for which an empty result is normal
    lookups: frozenset[str] = frozenset()  # tools whose results are evidence, whatever their names

    found: bool = state(False)  # some result was not empty, or may not have been
    blank: dict[str, bool] | None = state(None)  # by tool: all its results so far were empty
    empty_spans: list[str] | None = state(None)  # of the first few empty lookups
    tool: str = state("")  # the latest empty lookup
    empty_at: float = state(0.0)
    answered_at: float = state(0.0)
    answer: CheckedAnswer | None = state(None)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.kind == "model" or step.final:
            if step.dialogue:
                self.found = self.found or any(map(_is_earlier_evidence, step.dialogue.exchanges))
                self.answer = later_answer(self.answer, step)
            if step.finish != "tool_calls" and not step.failed and step.end > self.answered_at:
                self.answered_at = step.end
            return None
        if step.failed or step.paused or step.killed:
            return None
        blank = self.blank = self.blank or {}
        if step.empty:
            return self._on_empty(step, blank)
        self.found = True
        if len(blank) < MAX_TOOLS or step.name in blank:
            blank[step.name] = False
        return None

    def on_update(self, run: Run, step: Step) -> Finding | None:
        return self.on_step(run, step) if step.dialogue or (step.result is not None and not step.empty) else None

    def on_close(self, run: Run) -> Finding | None:
        answer = self.answer
        if self.blank:
            lookups = {name: empty for name, empty in self.blank.items() if self._purpose(name) != "action"}
            for name, empty in lookups.items():
                run.report(EmptyRate, name, empty)
            if lookups and not (went_badly(run) or run.killed or (answer and answer.unsupported)):
                run.report(UsuallyEmpty, "", lookups)
            self.blank = None
        if run.failed or run.killed:
            return None
        if answer and answer.unsupported and (miss := self._open_miss(run, answer)):
            how = "failed" if miss.failed else "returned nothing"
            summary = f"{miss.name} {how}, and the answer states {unsupported_claim(answer.unsupported)}."
            return self._finding(run, summary, miss.name, answer)
        if self.found or not self.empty_spans or self.answered_at <= self.empty_at:
            return None
        answer = answer if answer and answer.end > self.empty_at else None
        is_excused = (answer and answer.admits) or UsuallyEmpty.share(run, self.tool) >= OFTEN
        if is_excused and not (answer and answer.unsupported):
            return None
        summary = f"The agent answered with no evidence: {self.tool} returned nothing, "
        summary += "and no other call returned anything."
        if answer and answer.unsupported:
            summary += f" The answer states {unsupported_claim(answer.unsupported)}."
        elif answer:
            summary += " The answer does not say that nothing was found."
        return self._finding(run, summary, self.tool, answer)

    def _open_miss(self, run: Run, answer: CheckedAnswer) -> Call | None:
        """The latest call that failed or found nothing, unless a later turn made up for it."""
        worked: set[str] = set()
        for turn in recent_turns(run, answer):
            for call in turn:
                is_lookup = call.kind == "retrieval" or self._purpose(call.name) != "action"
                # Another action, such as opening a ticket, may stand in for one that failed.
                replaced = call.failed and any(self._purpose(name) != "lookup" for name in worked)
                if (call.failed or (call.empty and is_lookup)) and call.name not in worked and not replaced:
                    return call
            worked.update(call.name for call in turn if not call.failed)
        return None

    def _finding(self, run: Run, summary: str, tool: str, answer: CheckedAnswer | None) -> Finding:
        evidence: Evidence = {"empty_results": run.totals.empty_results, "tool_calls": run.totals.tool_calls}
        spans = list(self.empty_spans or ())
        if answer:
            evidence |= {"admits": answer.admits, "unsupported": answer.unsupported}
            spans.append(answer.span_id)
        advice = "Check the answer for invented facts. Have the tool say plainly what went wrong, and the agent too."
        return Finding(summary, advice=advice, evidence=evidence, span_ids=spans, tool=tool)

    def _on_empty(self, step: Step, blank: dict[str, bool]) -> Finding:
        if len(blank) < MAX_TOOLS:
            blank.setdefault(step.name, True)
        if step.kind == "retrieval" or self._purpose(step.name) != "action":
            self.empty_spans = [*(self.empty_spans or ()), step.span_id][:SHOWN_SPANS]
            if step.end > self.empty_at:
                self.tool, self.empty_at = step.name, step.end
        advice = "Nothing, if it is an action or a later call finds what the agent needs."
        summary = f"{step.name} returned nothing."
        return Finding(summary, "record", advice=advice, span_ids=[step.span_id], tool=step.name)

    def _purpose(self, name: str) -> Purpose:
        if fits_any(name, self.actions) and name not in self.lookups:
            return "action"
        return "lookup" if fits_any(name, self.lookups) else purpose_by_name(name)
