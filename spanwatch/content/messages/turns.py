"""Walks a prompt from its two ends, and parses no message that it does not need."""

from collections.abc import Iterator
from itertools import islice

from msgspec import Raw, Struct
from xxhash import xxh3_64_intdigest

from spanwatch.content.messages.formats import Prompt
from spanwatch.content.messages.message import ChatMessage, RequestedCall, ToolResult
from spanwatch.content.messages.observation import Seen, see
from spanwatch.content.messages.parts import add_content
from spanwatch.content.values import Recent

LONGEST_CYCLE = 4  # turns

_openings: Recent[int, Seen] = Recent()


class PromptTurn(Struct):
    """A reply of the model's, which some formats spread over several messages, and all that follows it."""

    reply: ChatMessage | None = None  # its last message
    calls: list[RequestedCall] = []
    results: list[ToolResult] = []
    shown: list[str | bytes | None] = []  # after the reply, besides the results
    followed: bool = False  # by any message
    after_user: bool = False
    start: int = 0  # the place in the prompt of its first call

    def begins_with(self, message: ChatMessage) -> bool:
        """While it is being read backwards: whether this message holds the call of its first result."""
        if len(self.calls) < len(self.results):
            return False
        wanted = self.results[-1].id if self.results else ""
        return not wanted or wanted in [call.id for call in message.calls]

    def in_order(self) -> "PromptTurn":
        for parts in (self.calls, self.results, self.shown):
            parts.reverse()
        return self


def turns_of(prompt: Prompt) -> Iterator[PromptTurn]:
    """Newest first. The last has no reply, unless the model spoke first."""
    turn, in_last_reply = PromptTurn(), False
    for place in range(len(prompt.messages) - 1, -1, -1):
        message = prompt.message(place)
        if message.role != "assistant":
            if turn.reply:
                yield turn.in_order()
                turn = PromptTurn()
            in_last_reply = False
            message = message.without_hint()
            turn.followed, turn.after_user = True, turn.after_user or message.from_user
            turn.results += message.results[::-1]
            turn.shown += message.shown[::-1]
            if not message.calls or not message.results:  # else it is a whole turn in one message
                continue
        elif in_last_reply:
            continue
        turn.reply, turn.start = turn.reply or message, place
        turn.calls += message.calls[::-1]
        if turn.begins_with(message):
            yield turn.in_order()
            turn, in_last_reply = PromptTurn(), message.role == "assistant"
    if turn.reply or turn.followed:
        yield turn.in_order()


def goes_round(prompt: Prompt) -> bool:
    """Whether the last turn has a call or a result that one of the few before it had. It reduces no content."""
    last, *earlier = islice(turns_of(prompt), LONGEST_CYCLE + 1)
    calls = [(call.tool, call.arguments) for call in last.calls]
    results = [result.value for result in last.results]
    return any(
        any((call.tool, call.arguments) in calls for call in turn.calls)
        or any(result.value in results for result in turn.results)
        for turn in earlier
    )


def instructions_of(prompt: Prompt) -> Seen:
    message, given = ChatMessage("system", [] if prompt.whole else [None]), prompt.instructions
    if given:
        add_content(message, given.get("parts", given) if type(given) is dict else given)
    return see(message.shown)


def opening_of(prompt: Prompt, end: int) -> Seen:
    """All before the model's first reply. It holds the task, which tells apart conversations that run side by side."""
    seen: Seen = []
    for place in range(end):
        item = prompt.messages[place]
        key = xxh3_64_intdigest(memoryview(item)) if type(item) is Raw else 0
        if (found := _openings.get(key)) is None:
            message = prompt.message(place)
            if message.role == "assistant" or message.results:
                break
            found = _openings.keep(key, see(message.shown)) if key else see(message.shown)
        seen += found
    return seen
