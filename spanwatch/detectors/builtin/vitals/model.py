"""The vital signs of one model, across all agents."""

from dataclasses import replace
from math import exp, log

from spanwatch.detectors import Finding, Fleet, state
from spanwatch.detectors.base import DAY
from spanwatch.detectors.trends import Change, Details, Reading, Sign, TrendDetector

# A call's agent, whether it failed, its error's class, its seconds and its output tokens. Only a run's first call and
# its first failure say whether they failed.
SampledCall = tuple[str, bool | None, str, float, int]

FEWEST_TOKENS = 10  # a shorter reply is nearly all wait
WAIT_TOKENS = 25  # the wait for the first token counts as this many, or short replies would look slow
MOST_AGENTS = 500
KNOWN_AFTER, MEMORY = 5, 1000  # calls of an agent
NAMED_AGENTS = 4

MODEL_FAILURES = Sign(
    name="model_failures",
    subject="failures",
    label="Failures of {subject}",
    title="Calls of {subject} are failing",
    advice="Check the provider's status, your quota and your keys, or switch to another model.",
    least=0.1,
    outage=True,
    suspects=("agent",),
)
MODEL_SPEED = Sign(
    name="model_speed",
    subject="speed",
    label="Time per output token of {subject}",
    title="{subject} is slow: its time per output token has {grown}",
    advice="Check the provider's status and your rate limits, or switch to another model.",
    unit="seconds",
    least=log(2.8),
    wander=0.2,
    fewest=10,
    suspects=("agent",),
    sample="sampled call",
)
MODEL_SLOWING = replace(MODEL_SPEED, name="model_slowing", least=log(1.7), fewest=35, sudden=True)


class ModelVitals(TrendDetector):
    per_agent = False
    signs = {sign.name: sign for sign in (MODEL_FAILURES, MODEL_SPEED, MODEL_SLOWING)}
    _subject_evidence = "model"

    # By agent, the latest last: its calls, its usual pace as a logarithm, and when it last called.
    agents: dict[str, tuple[int, float, float]] = state({})
    timed: int = state(0)  # calls
    token_time: float = state(0.0)  # the logarithm of their usual seconds for a token

    def on_report(self, fleet: Fleet, value: SampledCall) -> list[Finding] | None:
        agent, failed, error, seconds, tokens = value
        readings: list[Reading] = [] if failed is None else [(MODEL_FAILURES, failed, failed)]
        calls, usual, _ = self.agents.pop(agent, (0, 0.0, 0.0))
        if failed:
            self.note_error(error)
        elif tokens >= FEWEST_TOKENS and seconds > 0:
            # Each agent has a pace of its own, as long prompts take longer. A change in their mix is not the model's.
            pace = log(seconds / (tokens + WAIT_TOKENS))
            if calls >= KNOWN_AFTER:
                shown = exp(self.token_time + pace - usual)
                readings += (MODEL_SPEED, pace - usual, shown), (MODEL_SLOWING, pace - usual, shown)
            if calls < KNOWN_AFTER or not self.monitor.is_uneasy(MODEL_SLOWING):
                calls = min(calls + 1, MEMORY)
                usual += (pace - usual) / calls
                self.timed = min(self.timed + 1, MEMORY)
                self.token_time += (log(seconds / tokens) - self.token_time) / self.timed
        self.agents[agent] = calls, usual, fleet.now
        if len(self.agents) > MOST_AGENTS:
            del self.agents[next(iter(self.agents))]
        return self.watch(fleet, readings, {"agent": agent})

    def _affected(self, change: Change) -> list[str]:
        """Those that have used it lately will meet the change too, even if they have not yet."""
        if agent := change.cause.get("agent"):
            return [agent]
        return [agent for agent, (_, _, last) in reversed(self.agents.items()) if last >= change.since - DAY]

    def details(self, fleet: Fleet, change: Change) -> Details:
        error = self.usual_error() if change.sign == MODEL_FAILURES.name else Details()
        agents = self._affected(change)
        more = f" and {len(agents) - NAMED_AGENTS:,} more" if len(agents) > NAMED_AGENTS else ""
        users = "" if change.cause else f"It is used by {', '.join(sorted(agents[:NAMED_AGENTS]))}{more}."
        return Details(error.evidence | {"model": fleet.subject}, f"{error.sentence} {users}".strip())

    def finding(self, fleet: Fleet, change: Change) -> Finding:
        finding = super().finding(fleet, change)
        finding.agents, finding.dimensions = tuple(self._affected(change)), {"model": fleet.subject}
        return finding
