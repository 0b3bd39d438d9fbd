"""Reduces a model's answer to an AnswerCheck, and does no more work than a detector could need.

A reader sees one span, and keeps nothing of the others. What it knows of the run comes from the prompt's last turn:

- If that has good results and no cut one, no detector will ask about the answer, and it is not read.
- If it has an empty or a cut result, the answer is read for an admission and compared with the prompt.
- If it has no results, the run may still have had an empty one, which was pasted in as text or is on another span.
  The answer is read for an admission, and is compared with the prompt only if it has one.
"""

from collections.abc import Sequence
from operator import attrgetter

from spanwatch.spans.answers.admission import admits
from spanwatch.spans.answers.support import find_support
from spanwatch.spans.canonical import parse
from spanwatch.spans.messages.exchanges import is_known
from spanwatch.spans.messages.formats import Prompt
from spanwatch.spans.messages.message import ChatMessage
from spanwatch.spans.own_phrases import Phrases
from spanwatch.spans.step import AnswerCheck, Content, Exchange

RECENT_TURNS = 3
LONGEST_ANSWER = 20_000  # characters; the rest is not compared
LARGEST_PROMPT = 2_000_000  # bytes; a larger one counts as unknown
_APART = 16  # the latest sources; the earlier ones are searched as one text
_is_empty, _is_cut = attrgetter("empty"), attrgetter("cut")


def falls_short(exchange: Exchange) -> bool:
    """An answer after this call may be making up for what the call did not give."""
    result = exchange.result
    if exchange.kind != "tool" or exchange.turns_ago >= RECENT_TURNS:
        return False
    return exchange.failed or (result is not None and (result.empty or result.cut))


def check_answer(
    answer: str, prompt: Prompt | None, results: Sequence[Content], phrases: Phrases
) -> AnswerCheck | None:
    """`results` are those of the prompt's last turn that did not fail."""
    if not (all(map(_is_empty, results)) or any(map(_is_cut, results))):
        return None
    admitted = admits(answer, phrases)
    sources = _sources(prompt) if prompt and (admitted or results) else None
    if sources is None:
        return AnswerCheck(admitted)
    found = find_support(answer[:LONGEST_ANSWER], sources)
    return AnswerCheck(admitted, len({one.specific.value for one in found if one.standing == "unsupported"}))


def _sources(prompt: Prompt) -> list[bytes] | None:
    """All that the model was shown. None if any of it is unknown, a picture or a file, as it might hold anything."""
    try:
        messages = [prompt.message(place) for place in range(len(prompt.messages))]
    except (ValueError, RecursionError):
        return None
    # With no word from the user, the provider keeps the history.
    if not prompt.whole or not any(message.from_user for message in messages) or not all(map(_is_text, messages)):
        return None
    texts = [parse(prompt.instructions or "")[0]]
    for message in messages:
        values = [*message.shown, *(call.arguments for call in message.calls), *(one.value for one in message.results)]
        texts += [parse(value)[0] for value in values if value is not None]
    if sum(map(len, texts)) > LARGEST_PROMPT:
        return None
    return [b"\n".join(texts[:-_APART]), *texts[-_APART:]]


def _is_text(message: ChatMessage) -> bool:
    shown = () if message.role == "assistant" else message.shown
    return all(type(part) is str for part in shown) and all(is_known(result.value) for result in message.results)
