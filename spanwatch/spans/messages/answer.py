"""Reduces a model's answer to an AnswerCheck, and does no more work than a detector could need.

A reader sees one span, and keeps nothing of the others. What it knows of the run comes from the prompt's last turns:

- If a call there failed or gave an empty or a cut result, the answer is read and compared with the prompt.
- If all results are good, no detector will ask about the answer, and it is not read.
- If there are no results, the run may still have had an empty one, which was pasted in as text or is on another span.
  The answer is read for an admission, and is compared with the prompt only if it has one.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from spanwatch.content.answers.admission import admits
from spanwatch.content.answers.support import find_support
from spanwatch.content.messages.formats import Prompt
from spanwatch.content.messages.message import ChatMessage, ToolResult
from spanwatch.content.messages.turns import turns_of
from spanwatch.content.results.canonical import parse, serialise
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.content.results.reduction import reduce_result
from spanwatch.protocol.step import AnswerCheck, Exchange
from spanwatch.spans.messages.exchanges import is_known

RECENT_TURNS = 3  # an answer is held against what went wrong in these, and not against all of a long run
LONGEST_ANSWER = 20_000  # characters; the rest is not compared
LARGEST_PROMPT = 2_000_000  # characters; a larger one counts as unknown
_LONGEST_MISS = 2000  # characters; a longer result of an earlier turn is taken to be good
_MAY_HAVE_SPECIFICS = re.compile(r"[0-9][.,]?[0-9]|[@/十百千万萬]").search


def falls_short(exchange: Exchange) -> bool:
    """An answer after this call may be making up for what the call did not give."""
    result = exchange.result
    if exchange.kind != "tool" or exchange.turns_ago >= RECENT_TURNS:
        return False
    return exchange.failed or (result is not None and (result.empty or result.cut))


def check_answer(
    answer: str, prompt: Prompt | None, exchanges: Sequence[Exchange], phrases: Phrases
) -> AnswerCheck | None:
    """`exchanges` are those of the prompt that have been reduced already."""
    doubtful = any(map(falls_short, exchanges))
    if not doubtful and any(one.result and one.kind == "tool" for one in exchanges):
        doubtful = prompt is not None and bool(_MAY_HAVE_SPECIFICS(answer)) and _missed_earlier(prompt, phrases)
        if not doubtful:
            return None
    admitted = admits(answer, phrases)
    sources = _sources(prompt) if prompt and (admitted or doubtful) else None
    if sources is None:
        return AnswerCheck(admitted)
    found = find_support(answer[:LONGEST_ANSWER], sources)
    unsupported = {one.specific.value for one in found if one.standing == "unsupported"}
    return AnswerCheck(admitted, len(unsupported), any(one.standing == "quoted" for one in found))


def _missed_earlier(prompt: Prompt, phrases: Phrases) -> bool:
    """Whether a call failed or found nothing in the turns just before the last, since the user last spoke."""
    with suppress(ValueError, RecursionError):
        for turns_ago, turn in enumerate(islice(turns_of(prompt), RECENT_TURNS)):
            if turn.after_user:
                break
            if turns_ago and any(_is_miss(result, phrases) for result in turn.results):
                return True
    return False


def _is_miss(result: ToolResult, phrases: Phrases) -> bool:
    if result.failed or not is_known(result.value):
        return result.failed
    text = _as_text(result.value)
    reduced = reduce_result(text, phrases=phrases) if len(text) <= _LONGEST_MISS else None
    return reduced is not None and (reduced.empty or reduced.failed)


def _sources(prompt: Prompt) -> list[str] | None:
    """All that the model was shown, the latest first. None if any of it is unknown, a picture or a file."""
    try:
        messages = [prompt.message(place) for place in range(len(prompt.messages))]
    except (ValueError, RecursionError):
        return None
    asked = max((place for place, message in enumerate(messages) if message.from_user), default=None)
    # With no word from the user, the provider keeps the history.
    if not prompt.whole or asked is None or not all(map(_is_text, messages)):
        return None
    # In an earlier turn, a result with no content is that of a call that was interrupted.
    if any(result.value is None for message in messages[asked:] for result in message.results):
        return None
    values = [prompt.instructions]
    for message in messages:
        values += [*message.shown, *(call.arguments for call in message.calls), *(one.value for one in message.results)]
    texts = [_as_text(value) for value in reversed(values) if value is not None]
    if sum(map(len, texts)) > LARGEST_PROMPT:
        return None
    return [parse(text)[0].decode(errors="replace") if "\\u" in text else text for text in texts]


def _as_text(value: object) -> str:
    if isinstance(value, str):
        return value
    return (value if isinstance(value, bytes) else serialise(value)).decode(errors="replace")


def _is_text(message: ChatMessage) -> bool:
    shown = () if message.role == "assistant" else message.shown
    results = (result.value for result in message.results if result.value is not None)
    return all(type(part) is str for part in shown) and all(map(is_known, results))
