"""A request to a model, and who sent it."""

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

from spanwatch.spans.messages.formats import read_message, read_request
from spanwatch.spans.messages.message import ChatMessage


class Caller(NamedTuple):
    agent: str
    dimensions: dict[str, str]
    identity: str  # callers that differ in this never share a run, unless they share a trace
    headers: Mapping[str, str]


class ModelRequest:
    """The body of a request in chat completions, Responses or Anthropic's messages."""

    def __init__(self, body: dict[str, Any]) -> None:
        self.body = body
        self.offers_tools = bool(body.get("tools"))
        self.latest_call = next(self.answered_calls(), None)

    @property
    def begins_conversation(self) -> bool:
        """Whether a person has surely just spoken. Without tools, a "user" message may be a program's observation."""
        return self.offers_tools and self.latest_call is None

    def answered_calls(self) -> Iterator[str]:
        """The id of one tool call in each turn since the user last spoke, newest first."""
        turns = self._turns()
        turn = next(turns, [])
        while ids := [result.id for message in turn for result in message.results]:
            before = next(turns, [])
            # Some programs add a "user" message to every tool result, such as a screenshot. That is no person speaking.
            usual = _user_messages(before) if any(message.results for message in before) else 0
            if _user_messages(turn) > usual:
                return
            yield ids[0]
            turn = before

    def _turns(self) -> Iterator[list[ChatMessage]]:
        """What follows each of the model's replies, newest first."""
        prompt = read_request(self.body)
        messages = filter(None, map(read_message, reversed(prompt.messages if prompt else ())))
        for by_model, group in groupby(messages, lambda message: message.role == "assistant"):
            if not by_model:
                yield list(group)

    def add_hint(self, hint: str) -> bool:
        """Returns False where there is no place for one: the prompt ends with the start of the model's reply."""
        key = "messages" if "messages" in self.body else "input"
        prompt = read_request(self.body)
        last = prompt and read_message(prompt.messages[-1])
        if not (prompt and last) or last.role == "assistant":
            return False
        self.body[key] = [*prompt.messages, {"role": "user", "content": hint}]
        return True


def _user_messages(turn: list[ChatMessage]) -> int:
    return sum(message.from_user for message in turn)
