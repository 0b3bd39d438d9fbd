"""The `spanwatch.*` attributes, which the agent library writes and anyone may."""

RUN_ID = "spanwatch.run.id"
AGENT = "spanwatch.agent"
KILLED = "spanwatch.killed"
KILL_REASON = "spanwatch.kill.reason"
REFUSED = "spanwatch.refused"  # on the span of a call that a kill kept from starting
# On the root span of a run that was refused before its first call: the refusal's cause, and its reason.
REFUSAL = "spanwatch.refusal.cause"
REFUSAL_REASON = "spanwatch.refusal.reason"
BUDGET = {name: f"spanwatch.budget.{name}" for name in ("usd", "tokens", "steps", "seconds")}
DIMENSION_PREFIX = "spanwatch.dimension."
SCORE_PREFIX = "spanwatch.score."
# Begins a hint in a prompt, by which it is told from the words of a user.
HINT_PREFIX = "[spanwatch] "

# A span that was reduced inside the agent. Its meaning is settled, and no dialect is applied to it again.
VERSION = "spanwatch.version"
KIND = "spanwatch.kind"
NAME = "spanwatch.name"
DIALECT = "spanwatch.dialect"
FLAGS = "spanwatch.flags"
ARGUMENTS = "spanwatch.arguments"
RESULT = "spanwatch.result"
DIALOGUE = "spanwatch.dialogue"
PROMPT_SIZE = "spanwatch.prompt_size"
UNREAD = "spanwatch.unread"
FEATURES = "spanwatch.features"
RECORDED = "spanwatch.recorded"  # beside these it has its masked content, which only a recorder reads

CURRENT_VERSION = 1
FLAG_NAMES = ("failed", "empty", "truncated", "paused", "final", "redacted", "running_sum", "whole_turn")
BLOCK_SCOPE = "spanwatch.agent"  # of the span of a `watch.run()` block
# The scope of the spans that spanwatch itself sends. Reading them back would make a loop.
FINDINGS_SCOPE = "spanwatch.findings"
# The source of a step that came as an OTLP log, and tells of a span without being one.
LOG_SOURCE = "spanwatch.logs"

Stamps = dict[str, str | bool | int | float]


def dimensions_in(stamps: Stamps) -> dict[str, str]:
    return {key.removeprefix(DIMENSION_PREFIX): str(stamps[key]) for key in stamps if key.startswith(DIMENSION_PREFIX)}
