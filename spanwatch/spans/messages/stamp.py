"""Reads the Dialogue that the agent library sends in place of a model call's messages. Anyone can write the stamp."""

from msgspec.json import Decoder

from spanwatch.content.results.reduction import is_valid
from spanwatch.content.values import MAX_LABEL, Attributes, Decode, label
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Dialogue, Exchange, Step
from spanwatch.spans.messages.dialogue import MAX_CALLS
from spanwatch.spans.usage import Filler

_MAX_STAMP = 2000 * MAX_CALLS
_decode_dialogue = Decoder(Dialogue).decode


def stamped_dialogue(decode: Decode) -> Filler:
    def fill(step: Step, attributes: Attributes) -> None:
        text = decode(attributes[stamps.DIALOGUE])
        try:
            found = _decode_dialogue(text) if isinstance(text, str) and len(text) < _MAX_STAMP else None
        except (ValueError, RecursionError):
            return
        step.dialogue = found if found and _is_valid(found) else None

    return fill


def _is_valid(dialogue: Dialogue) -> bool:
    unsupported = dialogue.answer.unsupported if dialogue.answer else None
    numbers = (dialogue.reply or 0, dialogue.observation or 0, unsupported or 0, dialogue.position, *dialogue.requests)
    return (
        max(len(dialogue.requests), len(dialogue.exchanges), len(dialogue.asked)) <= MAX_CALLS
        and dialogue.tool == label(dialogue.tool)
        and min(numbers) >= 0
        and max(numbers) < 2**64
        and all(map(_is_valid_exchange, dialogue.exchanges + dialogue.asked))
    )


def _is_valid_exchange(exchange: Exchange) -> bool:
    return (
        exchange.tool == label(exchange.tool) != ""
        and len(exchange.call_id) <= MAX_LABEL
        and 0 <= exchange.turns_ago < MAX_CALLS
        and all(is_valid(content) for content in (exchange.arguments, exchange.result) if content)
    )
