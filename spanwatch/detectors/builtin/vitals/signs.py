"""The vital signs of an agent and of a model."""

from dataclasses import replace
from functools import lru_cache
from math import inf, log
from typing import Any

from spanwatch.detectors.trends.samples import Sign

_SPEND = Sign(
    name="cost",
    subject="cost",
    label="Cost per run",
    title="Cost per run has {grown} in {agent}",
    advice="See what its runs now spend tokens on, on the Costs page.",
    unit="usd",
    least=log(1.5),
    wander=0.2,
    hours=6,
    suspects=("tenant",),
)
COST = _SPEND
TOKENS = replace(
    _SPEND, name="tokens", label="Tokens per run", title="Tokens per run have {grown} in {agent}", unit="count"
)
STEPS = replace(
    _SPEND,
    name="steps",
    label="Steps per run",
    title="Steps per run have {grown} in {agent}",
    wander=0.12,
    unit="count",
)
PROMPT = replace(_SPEND, name="prompt", label="Tokens per prompt", title="", unit="count", hours=inf)


def _share(name: str, label: str, title: str, advice: str) -> Sign:
    return Sign(name, name, label, title, advice, fewest=6)


CRASHES = _share(
    "crashes", "Crashes", "Runs are crashing in {agent}", "Read the error of a crashed run in your traces."
)
OUTCOMES = _share(
    "failed_outcomes",
    "Failed outcomes",
    "More runs end in failure in {agent}",
    "Read a few failed runs beside earlier ones of the same kind.",
)
BLANKS = _share(
    "blank_answers",
    "Blank answers",
    "Answers are coming back blank in {agent}",
    "Check the model's provider and its content filter, and whether reasoning uses up the output limit.",
)
CUTS = _share(
    "cut_outputs",
    "Cut outputs",
    "Output is being cut off in {agent}",
    "Raise the limit on output tokens, or ask the model for less.",
)
SPEND = (COST, TOKENS, STEPS)
AGENT_SIGNS = {sign.name: sign for sign in (*SPEND, PROMPT, CRASHES, OUTCOMES, BLANKS, CUTS)}

MODEL_FAILURES = Sign(
    name="model_failures",
    subject="failures",
    label="Failures of {subject}",
    title="Calls of {subject} are failing",
    advice="Check the provider's status, your quota and your keys, or switch to another model.",
    least=0.1,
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
MODEL_SIGNS = {sign.name: sign for sign in (MODEL_FAILURES, MODEL_SPEED, MODEL_SLOWING)}

# What a run does when it has a finding of a built-in detector.
_TROUBLES = {
    "loop": "are looping",
    "struggle": "are struggling",
    "truncation": "work from cut text",
    "empty_result": "answer after an empty or failed result",
    "unfinished": "end unfinished",
    "cost_spike": "have a cost spike",
    "budget": "reach their budget",
    "stall": "are stalling",
    "quality": "score out of bounds",
}
# These also record what is ordinary, so only their stronger findings count.
RECORDING_THE_ORDINARY = frozenset({"loop", "truncation", "empty_result", "cost_spike"})
_ADJUSTED: dict[str, dict[str, Any]] = {
    # A release that makes every run a spike is better told as a rise in cost, which takes ten runs to find.
    "cost_spike": {"fewest": 12},
    # These find little until they have learned what is usual, and that is no rise.
    "unfinished": {"warm_up": 80},
    "struggle": {"warm_up": 80},
}


@lru_cache(256)
def findings_of(detector: str) -> Sign:
    """The share of runs that have a finding of this detector."""
    trouble = _TROUBLES.get(detector, f"have a {detector} finding").replace("{", "{{").replace("}", "}}")
    advice = f"Read a few of these runs: the Runs page can show only those with a {detector} finding."
    sign = _share(f"{detector} findings", f"Runs that {trouble}", f"More runs {trouble} in {{agent}}", advice)
    return replace(sign, **_ADJUSTED.get(detector, {}))
