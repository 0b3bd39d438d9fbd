"""The vital signs of one model, across all agents."""

from math import exp, log

from spanwatch.detectors.base import state
from spanwatch.detectors.builtin.vitals.signs import MODEL_FAILURES, MODEL_SIGNS, MODEL_SLOWING, MODEL_SPEED
from spanwatch.detectors.finding import Finding, Verdict
from spanwatch.detectors.run import Fleet
from spanwatch.detectors.trends.change import Change
from spanwatch.detectors.trends.detector import Details, TrendDetector
from spanwatch.detectors.trends.samples import Reading
from spanwatch.detectors.trends.trend import DAY
from spanwatch.detectors.trends.wording import ERRORS, usual_error

# A call's agent, whether it failed, its error's class, its seconds and its output tokens. Only a run's first call and
# its first failure say whether they failed.
SampledCall = tuple[str, bool | None, str, float, int]

FEWEST_TOKENS = 10  # a shorter reply is nearly all wait
WAIT_TOKENS = 25  # the wait for the first token counts as this many, or short replies would look slow
MOST_AGENTS = 500
KNOWN_AFTER, MEMORY = 5, 1000  # calls of an agent
NAMED_AGENTS = 4


class ModelVitals(TrendDetector):
    per_agent = False
    signs = MODEL_SIGNS

    # By agent, the latest last: its calls, its usual pace as a logarithm, and when it last called.
    agents: dict[str, tuple[int, float, float]] = state({})
    timed: int = state(0)  # calls
    token_time: float = state(0.0)  # the logarithm of their usual seconds for a token
    errors: list[str] = state([])

    @classmethod
    def _verdict_subject(cls, verdict: Verdict) -> str:
        return str(verdict.evidence.get("model", ""))

    def on_report(self, fleet: Fleet, value: SampledCall) -> list[Finding] | None:
        agent, failed, error, seconds, tokens = value
        readings: list[Reading] = [] if failed is None else [(MODEL_FAILURES, failed, failed)]
        calls, usual, _ = self.agents.pop(agent, (0, 0.0, 0.0))
        if failed:
            self.errors = [*self.errors[1 - ERRORS :], error]
        elif tokens >= FEWEST_TOKENS and seconds > 0:
            # Each agent has a pace of its own, as long prompts take longer. A change in their mix is not the model's.
            pace = log(seconds / (tokens + WAIT_TOKENS))
            if calls >= KNOWN_AFTER:
                shown = exp(self.token_time + pace - usual)
                readings += [(sign, pace - usual, shown) for sign in (MODEL_SPEED, MODEL_SLOWING)]
            if calls < KNOWN_AFTER or not self._is_slowing():
                calls = min(calls + 1, MEMORY)
                usual += (pace - usual) / calls
                self.timed = min(self.timed + 1, MEMORY)
                self.token_time += (log(seconds / tokens) - self.token_time) / self.timed
        self.agents[agent] = calls, usual, fleet.now
        if len(self.agents) > MOST_AGENTS:
            del self.agents[next(iter(self.agents))]
        return self.watch(fleet, readings, {"agent": agent})

    def _is_slowing(self) -> bool:
        trend = self.monitor.trends.get(MODEL_SLOWING.name)
        return bool(self.monitor.changes or (trend and trend.score > trend.limit / 2))

    def _affected(self, change: Change) -> list[str]:
        """Those that have used it lately will meet the change too, even if they have not yet."""
        if agent := change.cause.get("agent"):
            return [agent]
        return [agent for agent, (_, _, last) in reversed(self.agents.items()) if last >= change.since - DAY]

    def details(self, fleet: Fleet, change: Change) -> Details:
        sentence, _, evidence = usual_error(self.errors) if change.sign == MODEL_FAILURES.name else ("", "", {})
        agents = self._affected(change)
        more = f" and {len(agents) - NAMED_AGENTS:,} more" if len(agents) > NAMED_AGENTS else ""
        users = "" if change.cause else f"It is used by {', '.join(sorted(agents[:NAMED_AGENTS]))}{more}."
        return f"{sentence} {users}".strip(), "", evidence | {"model": fleet.subject}

    def finding(self, fleet: Fleet, change: Change) -> Finding:
        finding = super().finding(fleet, change)
        finding.agents, finding.dimensions = tuple(self._affected(change)), {"model": fleet.subject}
        finding.tool = fleet.subject if change.sign == MODEL_FAILURES.name else ""
        return finding
