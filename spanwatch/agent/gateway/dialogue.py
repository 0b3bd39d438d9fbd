"""Reduces a request when it comes and its response when that comes, so that content is seldom held in between."""

from typing import Any

from msgspec.structs import replace

from spanwatch.spans.messages import read_dialogue
from spanwatch.spans.messages.answer import falls_short
from spanwatch.spans.messages.dialogue import MAX_CALLS, read_output
from spanwatch.spans.messages.exchanges import arguments, tool_name
from spanwatch.spans.messages.formats import Prompt, read_message, read_response
from spanwatch.spans.own_phrases import Phrases
from spanwatch.spans.step import Dialogue, Exchange
from spanwatch.spans.values import MAX_LABEL


def read_prompt(body: dict[str, Any], turns: int, phrases: Phrases) -> Dialogue:
    items = body.get("input")
    if _continues(body) and type(items) is list:
        body = body | {"input": _stand_in_calls(items) + items}
    return read_dialogue(body, turns=turns, phrases=phrases) or Dialogue()


def _continues(body: dict[str, Any]) -> bool:
    """The prompt goes on from a history that the provider has."""
    return bool(body.get("previous_response_id") or body.get("conversation"))


def _stand_in_calls(items: list[Any]) -> list[dict[str, str]]:
    """Where the provider keeps the history, results come without their calls. The server knows those by their ids."""
    messages = list(filter(None, map(read_message, items)))
    if any(message.calls for message in messages):
        return []
    return [{"type": "function_call", "call_id": result.id} for message in messages for result in message.results]


def provider_keeps_history(body: dict[str, Any]) -> bool:
    return "input" in body and body.get("store") is not False


def needs_evidence(body: dict[str, Any], prompt: Dialogue) -> bool:
    """An answer to this request would follow a result that fell short, and the request has all that the model sees."""
    return any(map(falls_short, prompt.exchanges)) and not _continues(body)


def add_reply(prompt: Dialogue, response: Any, shown: Prompt | None, phrases: Phrases) -> Dialogue:
    output = read_output(read_response(response))
    return output.added_to(prompt, output.check(shown, phrases, prompt.exchanges))


def read_asked(response: Any) -> dict[str, Exchange]:
    """The calls whose arguments are known, by their ids, in a marked response or in an event of a Responses stream."""
    if hasattr(response, "model_dump"):
        response = response.model_dump(warnings=False)
    if type(response) is dict:
        response = response.get("item") or response.get("response") or response
    calls = [call for message in read_response(response) for call in message.calls]
    asked = (Exchange(tool_name(call), call.id[:MAX_LABEL], arguments(call.arguments), None) for call in calls)
    return {call.call_id: call for call in asked if call.arguments}


def add_asked(dialogue: Dialogue, asked: dict[str, Exchange]) -> Dialogue:
    return replace(dialogue, asked=tuple(asked.values())[:MAX_CALLS])
