"""What the loop detector tells people, and the agent."""

import json

from spanwatch.detectors.builtin.loop.habits import Habit
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.builtin.loop.streak import KILL_POLLS, Streak, Turn
from spanwatch.detectors.finding import Action, Evidence, Finding
from spanwatch.detectors.run import Totals
from spanwatch.detectors.wording import amount, count

_WHAT_REPEATED = {
    Sign.WAITING: "{tool} was checked {times} in {waited}, and showed no progress",
    Sign.SAME_STATUS: "{tool} was checked {times} in {waited}, and its status did not change",
    Sign.UNKNOWN: "{tool} seems to have repeated itself {times}",
    Sign.SAME_MISS: "{tool} failed or found nothing {times}, each time with other arguments",
    Sign.SAME_ANSWER: "{tool} gave a known answer {times}, each time to other arguments",
    Sign.TEMPORARY_FAILURE: "The same call to {tool} failed {times}, with an error that may be temporary",
    Sign.LIKE_RESULT: "The same call to {tool} was made {times}, and brought similar results",
    Sign.SHORT_RESULT: "The same call to {tool} was made {times}, and brought no new result",
    Sign.STATUS_RESULT: "The same call to {tool} was made {times}, and brought no new result",
    Sign.AFTER_ACTION: "The same call to {tool} was made {times}, and brought no new result",
    Sign.SAME_REPLY: "{tool} gave a reply that it had given before {times}, and no tool ran",
    Sign.TALKING_HANDOFF: "Agents handed over in a circle {times} and used no tool, last by {tool}",
    Sign.REFUSAL: "The agent got nowhere {times} in a row: whatever it tried, {tool} was refused",
    Sign.IGNORED_ARGUMENTS: "{tool} brought an identical result of {size} {times}, whatever its arguments",
    Sign.SAME_LIST: "The same call to {tool} brought an identical list {times}",
    Sign.SAME_FAILURE: "The same call to {tool} failed in the same way {times}",
    Sign.LONG_RESULT: "The same call to {tool} brought an identical result of {size} {times}",
    Sign.HANDOFF_CIRCLE: "Agents handed over in a circle {times}, last by {tool}",
    Sign.DUPLICATE: "{tool} was called again with the same arguments",
}
_WHY_PROOF = {
    Sign.REFUSAL: "other arguments do not cure a refusal",
    Sign.IGNORED_ARGUMENTS: "the agent already had this result, and it holds no status to wait on",
    Sign.SAME_LIST: "nothing changed between the calls, and the list holds no status to wait on",
    Sign.SAME_FAILURE: "the failure is not known to be temporary",
    Sign.LONG_RESULT: "nothing changed between the calls, and the result holds no status to wait on",
    Sign.HANDOFF_CIRCLE: "none of them used a tool or wrote anything new",
    Sign.DUPLICATE: "the settings say that this tool must not be repeated",
}
_ONLY_A_GLIMPSE = "Its spans lack the content to be sure, so the run will not be stopped for this."

# A hint enters the agent's prompt, so it holds nothing from a span, not even a tool's name.
_ADVICE_AND_HINT = {
    "result": (
        "Check that the result reaches the model whole, and that the prompt says when to stop.",
        "You are repeating tool calls and getting results that you already have. Do not repeat them. "
        "Use what you have, try a different approach, or stop and say what is missing.",
    ),
    "doubt": (
        "Look at the run. If it is good work, have the tool return what changed.",
        "You are repeating calls that bring nothing new. If the task needs that, go on. "
        "Otherwise try a different approach, or stop and say what is missing.",
    ),
    "failure": (
        "Fix the cause of the failure, or make the tool's error say what to do instead.",
        "Your tool calls keep failing with the same error. Read the error and deal with its cause, "
        "try a different approach, or stop and report the failure.",
    ),
    "polling": (
        "Check that the job is alive. Give the agent a tool that blocks until it is done, or raise `polls`.",
        "You have checked many times and nothing has changed. If you are waiting for something, wait much longer "
        "between checks, or report that it has not finished. Otherwise use the result that you have.",
    ),
    "reply": (
        "Check why the reply is not accepted, and that the model is told what was wrong with it.",
        "You have given the same reply several times. Change it, or stop and say what is in the way.",
    ),
    "handoff": (
        "Make each agent's instructions say which requests it must answer itself.",
        "This request keeps being handed from agent to agent. Do not hand it over again. "
        "Answer it yourself, or say that it cannot be done.",
    ),
    "unknown": ("Look at the run. `spanwatch doctor` says what its spans lack.", ""),
}
_TOPICS = {
    **dict.fromkeys((Sign.WAITING, Sign.SAME_STATUS), "polling"),
    Sign.UNKNOWN: "unknown",
    Sign.SAME_REPLY: "reply",
    **dict.fromkeys((Sign.TEMPORARY_FAILURE, Sign.REFUSAL, Sign.SAME_FAILURE), "failure"),
    **dict.fromkeys((Sign.TALKING_HANDOFF, Sign.HANDOFF_CIRCLE), "handoff"),
}


def describe(
    turn: Turn,
    streak: Streak,
    action: Action,
    habit: Habit,
    settings: LoopSettings,
    totals: Totals,
    span_ids: list[str],
) -> Finding:
    sign, repeats = turn.sign, max(streak.repeats[turn.tool], turn.earlier_failures)
    what = _WHAT_REPEATED[sign].format(
        tool=turn.tool,
        times=count(_times(sign, streak, repeats), "time"),
        size=count(turn.size, "byte"),
        waited=amount(turn.end - streak.waiting_since, "seconds"),
    )
    spent = amount(totals.cost_usd, "usd") if totals.cost_usd else amount(totals.tokens, "tokens")
    sentences = [
        f"{what} ({spent} spent so far)." if totals.tokens else f"{what}.",
        _differences(turn),
        _why(turn, streak, action, habit, settings),
    ]
    advice, hint = _ADVICE_AND_HINT[_TOPICS.get(sign, "result" if sign.is_proof else "doubt")]
    evidence: Evidence = {"pattern": sign.pattern, "repeats": repeats}
    if action == "kill":
        evidence["ground"] = streak.ground
    if habit.known and not sign.is_proof:
        evidence["usual_repeats"] = habit.usual
    return Finding(
        " ".join(filter(None, sentences)),
        action,
        advice=f"{advice} {exemption(turn.tool)}",
        evidence=evidence | {"tokens": totals.tokens, "cost_usd": totals.cost_usd},
        span_ids=list(dict.fromkeys(span_ids)),
        tool=turn.tool,
        hint="" if action == "notify" else hint,
    )


def _times(sign: Sign, streak: Streak, repeats: int) -> int:
    """Handoffs and refusals add up across tools. A call's first time is no repeat, but a reader counts it."""
    if _TOPICS.get(sign) == "handoff":
        return sum(streak.repeats.values())
    if sign is Sign.REFUSAL:
        return sum(streak.repeats.values()) + 1
    return repeats if sign is Sign.SAME_REPLY else repeats + 1


def exemption(tool: str) -> str:
    key = json.dumps(tool, ensure_ascii=False)  # a JSON string is a TOML key too
    return f'If its repeats are never a loop, set {key} = "never" under [detectors.loop.tools].'


def _differences(turn: Turn) -> str:
    parts = []
    if turn.masked_arguments:
        parts.append("The arguments differed in a description or an attempt counter, which was ignored.")
    if turn.masked_result:
        parts.append("The results differed in ids, times, counters, scores, order or the query, which was ignored.")
    return " ".join(parts)


def _why(turn: Turn, streak: Streak, action: Action, habit: Habit, settings: LoopSettings) -> str:
    """The grounds for a kill, or what a kill would take."""
    sign = turn.sign
    if action != streak.action or sign is Sign.UNKNOWN:
        return _ONLY_A_GLIMPSE
    if sign in (Sign.WAITING, Sign.SAME_STATUS):
        checks, time = count(KILL_POLLS * settings.polls, "identical check"), amount(settings.wait_seconds, "seconds")
        return f"A wait is killed only after {checks} and {time} (the settings `polls` and `wait_seconds`)."
    if action == "kill" and streak.ground == "patience":
        return f"No argument and no result was new in the last {count(streak.identical, 'turn')}."
    if sign is Sign.DUPLICATE or (sign.is_proof and sign.pattern not in habit.wrong_kills):
        return f"That is proof of a loop: {_WHY_PROOF[sign]}."
    if habit.wrong_kills:
        return "A kill like this was marked wrong, but this run has gone well beyond it."
    if not habit.known:
        runs = count(settings.habit_runs, "run")
        return f"That is no proof: good work can look the same. It takes {runs} to learn what is usual for this agent."
    if not habit.usual:
        return "This agent's finished runs never repeat it."
    return f"This agent's finished runs repeat it at most {count(habit.usual, 'time')}."
