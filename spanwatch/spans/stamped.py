"""Reads what stands in for content on a span that was reduced inside the agent. Anyone can write such stamps."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.json import Decoder

from spanwatch.content.values import MAX_LABEL, count, label, parse
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Content, Dialogue, Step
from spanwatch.spans.extractors import bounded
from spanwatch.spans.messages.dialogue import MAX_CALLS
from spanwatch.spans.span import Filler, Shape, Span
from spanwatch.spans.unread import FACTS

_LONGEST_CONTENT = 2000  # characters
_LONGEST_SKETCH = 64
_decode_content, _decode_dialogue = Decoder(Content).decode, Decoder(Dialogue).decode


def stamp_fillers(shape: Shape) -> list[Filler]:
    readers: list[tuple[str, str, Callable[[Any], object]]] = [(stamps.UNREAD, "unread", _unread)]
    readers.append((stamps.FEATURES, "features", lambda text: bounded(parse(text)) or None))
    if stamps.VERSION in shape.plan.present and shape.template.kind in ("tool", "retrieval", "handoff"):
        readers += [(stamps.ARGUMENTS, "arguments", _content), (stamps.RESULT, "result", _content)]
    elif stamps.VERSION in shape.plan.present and shape.template.kind == "model":
        readers += [(stamps.DIALOGUE, "dialogue", _dialogue), (stamps.PROMPT_SIZE, "prompt_size", count)]
    return [partial(_fill, *reader) for reader in readers if reader[0] in shape.plan.present]


def _fill(key: str, field: str, read: Callable[[Any], object], step: Step, span: Span) -> None:
    try:
        setattr(step, field, read(span.source.decode(span.attributes[key])))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return  # what cannot be read stays unknown


def _unread(text: str) -> dict[str, str]:
    return {fact: label(key) for fact, key in parse(text).items() if fact in FACTS}


def _content(text: str) -> Content | None:
    found = _decode_content(text) if len(text) < _LONGEST_CONTENT else None
    return found if _is_valid(found) else None


def _dialogue(text: str) -> Dialogue | None:
    if len(text) >= _LONGEST_CONTENT * MAX_CALLS:
        return None
    found = _decode_dialogue(text)
    unsupported = found.answer.unsupported if found.answer else None
    numbers = (found.reply or 0, found.observation or 0, unsupported or 0, found.position, *found.requests)
    if max(len(found.requests), len(found.exchanges), len(found.asked)) > MAX_CALLS or found.tool != label(found.tool):
        return None
    for call in found.exchanges + found.asked:
        fits = call.tool == label(call.tool) != "" and len(call.call_id) <= MAX_LABEL
        if not (fits and 0 <= call.turns_ago < MAX_CALLS and _is_valid(call.arguments) and _is_valid(call.result)):
            return None
    return found if min(numbers) >= 0 and max(numbers) < 2**64 else None


def _is_valid(content: Content | None) -> bool:
    if content is None:
        return True
    numbers = content.size | content.exact | content.masked | content.gist | content.core
    return 0 <= numbers < 2**64 and len(content.sketch) <= _LONGEST_SKETCH
