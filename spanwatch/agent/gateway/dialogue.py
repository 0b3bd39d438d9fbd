"""Reduces a request when it comes and its response when that comes, so that content is seldom held in between."""

from typing import Any

from msgspec.structs import replace

from spanwatch.content.messages.formats import Prompt, read_response
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.protocol.step import Dialogue, Exchange
from spanwatch.spans.messages import read_dialogue
from spanwatch.spans.messages.answer import falls_short
from spanwatch.spans.messages.dialogue import MAX_CALLS, read_output


def read_prompt(body: dict[str, Any], turns: int, phrases: Phrases) -> Dialogue:
    return read_dialogue(body, turns=turns, phrases=phrases) or Dialogue()


def continues(body: dict[str, Any]) -> bool:
    """The prompt goes on from a history that the provider has."""
    items = body["input"] if type(body.get("input")) is list else ()
    refers = any(type(item) is dict and item.get("type") == "item_reference" for item in items)
    return refers or bool(body.get("previous_response_id") or body.get("conversation"))


def provider_keeps_history(body: dict[str, Any]) -> bool:
    return "input" in body and body.get("store") is not False


def needs_evidence(body: dict[str, Any], prompt: Dialogue) -> bool:
    """An answer to this request would follow a result that fell short, and the request has all that the model sees."""
    return any(map(falls_short, prompt.exchanges)) and not continues(body)


def add_reply(prompt: Dialogue, response: Any, shown: Prompt | None, phrases: Phrases) -> Dialogue:
    output = read_output(read_response(response))
    return output.added_to(prompt, output.check(shown, phrases, prompt.exchanges))


def read_asked(response: Any) -> dict[str, Exchange]:
    """The calls whose arguments are known, by their ids, in a marked response or in an event of a Responses stream."""
    if hasattr(response, "model_dump"):
        response = response.model_dump(warnings=False)
    if type(response) is dict:
        response = response.get("item") or response.get("response") or response
    return {call.call_id: call for call in read_output(read_response(response)).asked()}


def add_asked(dialogue: Dialogue, asked: dict[str, Exchange]) -> Dialogue:
    return replace(dialogue, asked=tuple(asked.values())[:MAX_CALLS])
