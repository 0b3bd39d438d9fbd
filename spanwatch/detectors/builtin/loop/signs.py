"""What a turn can show. Alerts go by these signs, and kills do not."""

import json
from enum import IntEnum
from typing import Self

Remedy = tuple[str, str]  # advice for people, and a hint. That enters a prompt, so it holds nothing from a span

_OTHERWISE = "try a different approach, or stop and say what is in the way."
_RESULT = (
    "Check that the result reaches the model whole, and that the prompt says when to stop.",
    "You are repeating calls that bring nothing new. If you are waiting for something, sleep between checks. "
    f"If the task needs these calls, go on. Otherwise use what you have, {_OTHERWISE}",
)
_FAILURE = (
    "Fix the cause of the failure, or make the tool's error say what to do instead.",
    "Your calls keep failing. Read the error and deal with its cause. If it is temporary, sleep between tries. If a "
    f"call arrived without its long argument, your output was cut, so write it in parts. Otherwise {_OTHERWISE}",
)
_CUT = (
    "Raise the limit that cuts it, or let the tool work on one part at a time.",
    "The output was cut, and the same call will be cut again. Write a long argument in parts, over several calls, "
    "and ask for a long result in parts.",
)
_WAIT = (
    "Check that the job is alive. Give the agent a tool that blocks until it is done, or raise `polls`.",
    "You have checked many times and nothing has changed. If you are waiting for something, sleep much longer "
    "between checks, or report that it has not finished. Otherwise use the result that you have.",
)
_REPLY = (
    "Check why the reply is not accepted, and that the model is told what was wrong with it.",
    "You have given the same reply several times. Change it, or stop and say what is in the way.",
)
_HANDOFF = (
    "Make each agent's instructions say which requests it must answer itself.",
    "This request keeps being handed from agent to agent. Answer it yourself, or say that it cannot be done.",
)
_ACTION = (
    "Check what the extra calls did, and make the tool ignore a request that it has already carried out.",
    "You have made this call before, and it may have taken effect each time. Do not make it again.",
)


class Sign(IntEnum):
    """From best to worst. Each has its points towards an alert, its words, and its remedy."""

    points: float
    words: str
    remedy: Remedy

    def __new__(cls, points: float, words: str = "", remedy: Remedy = _RESULT) -> Self:
        sign = int.__new__(cls, len(cls) + 1)
        sign._value_, sign.points, sign.words, sign.remedy = int(sign), points, words, remedy
        return sign

    NEW_RESULT = 0
    NEW_CALL = 0  # with a known answer
    SIMILAR_CALL = 0  # and it differs from an earlier call only in its numbers
    RISING_COUNT = 1 / 16, "The same call to {tool} was made {calls}, and only numbers in its result changed"
    NEW_FAILURE = 0.3, "{tool} failed {repeats} in a row", _FAILURE  # good runs fail up to nine times like this
    MODEL_FAILURE = 0.3, "A call to {tool} failed {repeats} in a row", ("Retry only the errors that can pass.", "")
    UNKNOWN = (
        0.5,
        "{tool} seems to have repeated itself {repeats}",
        ("`spanwatch doctor` says what its spans lack.", ""),
    )
    CUT = 1, "{tool} was tried {repeats}, and its arguments or its result were cut", _CUT
    SAME_ANSWER = 0.5, "{tool} gave the same answer {calls}, each time to other arguments"
    REFUSAL = 1, "{tool} was refused {repeats}, whatever the agent tried", _FAILURE
    IGNORED_ARGUMENTS = 1, "{tool} brought the same page {calls}, whatever its arguments"
    TALKING_HANDOFF = 1, "Agents handed over {turns} and used no tool, last by {tool}", _HANDOFF
    SECOND_LOOK = 0
    WAITING = 0, "{tool} was checked {calls}, and showed no progress", _WAIT
    UNCHANGED = 0.4, "{tool} brought an identical result {calls}, whatever was done in between"
    SAME_STATUS = 1 / 3, "{tool} was checked {calls}, and its status did not change", _WAIT
    LIKE_RESULT = 1, "The same call to {tool} was made {calls}, and only ids, times or the like changed"
    SHORT_RESULT = 1, "The same call to {tool} was made {calls}, and brought no new result"
    SAME_REPLY = 1, "{tool} gave the same reply to the same prompt {calls}, and no tool ran", _REPLY
    SAME_FAILURE = 1, "The same call to {tool} failed in the same way {calls}", _FAILURE
    LONG_RESULT = 2, "The same call to {tool} brought an identical long result {calls}"
    HANDOFF_CIRCLE = 2, "Agents handed over in a circle {turns}, last by {tool}", _HANDOFF
    COPIES = 0, "One reply asked for the same call to {tool} {calls}", _ACTION
    DUPLICATE = 0, "{tool} was called {calls} with the same arguments", _ACTION


NEW_RESULT, NEW_CALL, SIMILAR_CALL = Sign.NEW_RESULT, Sign.NEW_CALL, Sign.SIMILAR_CALL  # quicker than by the enum


def exemption(tool: str) -> str:
    key = json.dumps(tool, ensure_ascii=False)  # a JSON string is a TOML key too
    return f'If its repeats are never a loop, set {key} = "never" under [detectors.loop.tools].'
