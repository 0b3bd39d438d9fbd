"""A request to a model, and who sent it."""

from collections.abc import Iterator, Mapping
from itertools import groupby, islice, takewhile
from typing import Any, Literal, NamedTuple

from spanwatch.agent.gateway import marks
from spanwatch.content.messages.formats import read_message, read_request
from spanwatch.content.messages.message import ChatMessage
from spanwatch.content.messages.observation import observation, see
from spanwatch.spans.messages.dialogue import HISTORY


class Caller(NamedTuple):
    agent: str
    dimensions: dict[str, str]
    identity: str  # callers that differ in this never share a run, unless they share a trace
    headers: Mapping[str, str]


class _Turn(NamedTuple):
    """What follows one of the model's replies."""

    call_id: str | None  # of a tool call that it answers, if it answers any
    said: list[ChatMessage]  # in the user's name

    def fingerprints(self) -> list[int | None]:
        return [observation(see(message.shown)) for message in self.said]


class ModelRequest:
    """The body of a request in any API that `read_request` knows."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.body = body
        self.offers_tools = bool(body.get("tools"))
        last = next(self._turns(), None)
        is_marked = last and marks.conversation(last.call_id or "")
        # That which the request answers. None if it goes on from no tool call.
        self.latest_call = last.call_id if last and is_marked else next(self.answered_calls(), None)

    @property
    def begins_conversation(self) -> bool:
        """Whether a person has surely just spoken. Without tools, a "user" message may be a program's observation."""
        return self.offers_tools and self.latest_call is None

    @property
    def continues(self) -> bool:
        """Whether the prompt goes on from a history that the provider has."""
        items = self.body["input"] if type(self.body.get("input")) is list else ()
        refers = any(type(item) is dict and item.get("type") == "item_reference" for item in items)
        return refers or bool(self.body.get("previous_response_id") or self.body.get("conversation"))

    def author(self) -> Literal["program", "person", "either"]:
        """Of what follows the latest tool results. Programs add reminders and screenshots in the user's name."""
        turns = takewhile(lambda turn: turn.call_id is not None, self._turns())
        if not (latest := next(turns).fingerprints()):
            return "program"
        earlier = [turn.fingerprints() for turn in islice(turns, HISTORY)]
        seen, counts = {one for turn in earlier for one in turn}, [len(turn) for turn in earlier]
        comes_every_turn = len(latest) <= min(counts[:2], default=0)
        if comes_every_turn or seen.issuperset(latest):
            return "program"
        reminders_vary = len(seen) > 1
        return "either" if reminders_vary and len(latest) <= max(counts) else "person"

    def answered_calls(self) -> Iterator[str]:
        """The id of one tool call in each turn since the user last spoke, newest first."""
        turns, nothing = self._turns(), _Turn(None, [])
        turn = next(turns, nothing)
        while turn.call_id is not None:
            before = next(turns, nothing)
            if len(turn.said) > (0 if before.call_id is None else len(before.said)):
                return
            yield turn.call_id
            turn = before

    def _turns(self) -> Iterator[_Turn]:
        """Newest first."""
        prompt = read_request(self.body)
        messages = filter(None, map(read_message, reversed(prompt.messages if prompt else ())))
        groups = groupby(messages, lambda message: message.role == "assistant")
        for by_model, group in groups:
            if not by_model:
                after = list(group)
                ids = [result.id for message in after for result in message.results]
                if ids and not ids[0]:  # Gemini's clients need not repeat a call's id
                    _, reply = next(groups, (True, ()))
                    ids[:0] = [call.id for message in reply for call in message.calls]
                after = [message.without_hint() for message in after]
                yield _Turn(ids[0] if ids else None, [message for message in after if message.from_user])

    def add_hint(self, hint: str) -> bool:
        """Returns False where there is no place for one: in plain text, or after the start of the model's reply."""
        key = next((key for key in ("messages", "input", "contents") if key in self.body), None)
        prompt = read_request(self.body)
        last = prompt and read_message(prompt.messages[-1])
        if not (key and prompt and last) or last.role == "assistant":
            return False
        words = {"parts": [{"text": hint}]} if key == "contents" else {"content": hint}
        self.body[key] = [*prompt.messages, {"role": "user", **words}]
        return True
