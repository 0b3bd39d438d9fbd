"""The vital signs of an agent."""

from dataclasses import replace
from functools import lru_cache
from math import inf, log
from typing import Any

from spanwatch.detectors.run import VERSIONS
from spanwatch.detectors.trends import Sign

COST = Sign(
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
_COUNT = replace(COST, unit="count")
TOKENS = replace(_COUNT, name="tokens", label="Tokens per run", title="Tokens per run have {grown} in {agent}")
STEPS = replace(_COUNT, name="steps", label="Steps per run", title="Steps per run have {grown} in {agent}", wander=0.12)
PROMPT = replace(_COUNT, name="prompt", label="Tokens per prompt", title="", hours=inf)


def _share(name: str, label: str, trouble: str, advice: str) -> Sign:
    return Sign(name, label, trouble + " in {agent}", advice, name, suspects=(*VERSIONS, "model", "tenant"), fewest=6)


CRASHES = _share("crashes", "Crashes", "Runs are crashing", "Read the error of a crashed run in your traces.")
OUTCOMES = _share(
    "failed_outcomes",
    "Failed outcomes",
    "More runs end in failure",
    "Read a few failed runs beside earlier ones of the same kind.",
)
BLANKS = _share(
    "blank_answers",
    "Blank answers",
    "Answers are coming back blank",
    "Check the model's provider and its content filter, and whether reasoning uses up the output limit.",
)
CUTS = _share(
    "cut_outputs",
    "Cut outputs",
    "Output is being cut off",
    "Raise the limit on output tokens, or ask the model for less.",
)
SPEND = (COST, TOKENS, STEPS)
AGENT_SIGNS = {sign.name: sign for sign in (*SPEND, PROMPT, CRASHES, OUTCOMES, BLANKS, CUTS)}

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
    sign = _share(f"{detector} findings", f"Runs that {trouble}", f"More runs {trouble}", advice)
    return replace(sign, **_ADJUSTED.get(detector, {}))
