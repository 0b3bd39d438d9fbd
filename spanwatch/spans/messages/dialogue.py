"""Makes a Dialogue of a prompt and an output. It reads the prompt's two ends, and nothing of the history between."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from spanwatch.spans.canonical import parse
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.messages.exchanges import Exchanges, arguments, is_known, pair, tool_name
from spanwatch.spans.messages.formats import Prompt, read_message, read_request, read_response
from spanwatch.spans.messages.message import Call, Message, Result
from spanwatch.spans.messages.observation import observe
from spanwatch.spans.messages.parts import add_content
from spanwatch.spans.own_phrases import NO_PHRASES, Phrases
from spanwatch.spans.step import Content, Dialogue, Exchange
from spanwatch.spans.vocabulary import Vocabulary

HISTORY = 12  # the turns that are read of a request that stands alone
MAX_CALLS = 256  # exchanges, and requests, in one Dialogue
UNREADABLE = (ValueError, RecursionError)
_FINAL_TOOLS = Vocabulary(Mapping()).final_tools

Shown = list[str | bytes | None]


class Turn(Struct):
    """A reply of the model's, which some formats spread over several messages, and all that follows it."""

    reply: list[Message] = []
    after: list[Message] = []
    start: int = 0  # the place of its first message in the prompt


class Output(Struct):
    reply: int | None = None
    requests: tuple[int, ...] = ()


def read_dialogue(
    request: Any, response: Any = None, turns: int = HISTORY, phrases: Phrases = NO_PHRASES
) -> Dialogue | None:
    """The Dialogue of a call, from parsed JSON in the format of any common API. None if nothing can be read.

    `request` is a request's body or a list of messages, and `response` a response's body or a message.
    The exchanges are those of the last `turns` turns since the user's last message.

    >>> call = {"id": "1", "function": {"name": "search", "arguments": "{}"}}
    >>> messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "[]"}]
    >>> [(one.tool, one.result.empty) for one in read_dialogue({"messages": messages}).exchanges]
    [('search', True)]
    """
    reducer = Exchanges((), _FINAL_TOOLS, phrases)
    return summarise(read_request(request), read_output(read_response(response)), turns, reducer)


def request_fingerprint(tool: str, arguments: Content) -> int:
    """What `Dialogue.requests` holds for a call of this tool."""
    return xxh3_64_intdigest(tool.encode(errors="replace"), arguments.gist or arguments.exact) >> 1


def read_output(messages: list[Message]) -> Output:
    calls = [call for message in messages for call in message.calls][:MAX_CALLS]
    said = [_own_words(part, calls) for message in messages for part in message.shown]
    requests = []
    for call in calls:
        tool, reduced = tool_name(call), arguments(call.arguments)
        said.append(f"{tool} {reduced.exact}" if reduced else None)
        if reduced:
            requests.append(request_fingerprint(tool, reduced))
    if None in said or not any(said):
        return Output(None, tuple(requests))
    text = b"\0".join([part.encode(errors="replace") if isinstance(part, str) else part for part in said if part])
    return Output(xxh3_64_intdigest(text) >> 1, tuple(requests))


def _own_words(part: str | bytes | None, calls: list[Call]) -> str | bytes | None:
    """A part of a reply without reasoning, and without the copies of other parts that LangChain's instrumentors add."""
    if not isinstance(part, str):
        return part
    if part.startswith("{") and ('"signature"' in part or (calls and '"tool_use"' in part)):
        return ""
    return part.partition("</think>")[2].strip() if part.startswith("<think>") else part


def summarise(prompt: Prompt | None, output: Output, turns: int, reducer: Exchanges) -> Dialogue | None:
    try:
        found = _read_prompt(prompt, output, turns, reducer) if prompt else None
    except UNREADABLE:
        found = None
    if found is None and (output.reply is not None or output.requests):
        return Dialogue(output.reply, output.requests)
    return found


def _read_prompt(prompt: Prompt, output: Output, turns: int, reducer: Exchanges) -> Dialogue:
    earlier = _turns(prompt)
    last = next(earlier)
    shown = _instructions(prompt)
    if last.reply:
        shown += _opening(prompt, last.start)
    if not last.after:
        # The prompt ends with the start of the reply that it wants, or with another agent's words.
        shown += last.reply[-1].shown
        before = next(earlier, None) if last.start else None
        shown += _all_shown(before) if before and before.reply else ()
        return Dialogue(output.reply, output.requests, observe(shown))

    exchanges = []
    shown += [part for message in last.after for part in message.shown]
    for call, result in _pairs(last):
        if call:
            exchanges.append(reducer.reduce(call, result, 0))
        else:  # its call is not in the prompt, so it is only something that the model is shown
            shown.append(parse(result.value)[0] if is_known(result.value) else None)
    after_user = bool(last.reply) and any(message.from_user for message in last.after)
    if turns > 1 and not after_user:
        exchanges[:0] = _history(islice(earlier, turns - 1), reducer)
    newest = tuple(exchanges[-MAX_CALLS:])
    return Dialogue(output.reply, output.requests, observe(shown), newest, after_user, last.start)


def _history(turns: Iterator[Turn], reducer: Exchanges) -> list[Exchange]:
    exchanges: list[Exchange] = []
    for turns_ago, turn in enumerate(turns, 1):
        if any(message.from_user for message in turn.after):
            break
        exchanges[:0] = [reducer.reduce(call, result, turns_ago) for call, result in _pairs(turn) if call]
    return exchanges


def _pairs(turn: Turn) -> list[tuple[Call | None, Result]]:
    calls = [call for message in turn.reply for call in message.calls]
    return pair(calls, [result for message in turn.after for result in message.results])


def _all_shown(turn: Turn) -> Shown:
    shown = [part for message in turn.after for part in message.shown]
    results = (result.value for message in turn.after for result in message.results)
    return shown + [parse(value)[0] if is_known(value) else None for value in results]


def _turns(prompt: Prompt) -> Iterator[Turn]:
    """The turns, newest first. The oldest has no reply, unless the model spoke first."""
    turn = Turn()
    for place in range(len(prompt.messages) - 1, -1, -1):
        message = _message(prompt, place)
        if message.role == "assistant":
            turn.reply.append(message)
            continue
        if turn.reply:
            yield Turn(turn.reply[::-1], turn.after[::-1], place + 1)
            turn = Turn()
        turn.after.append(message)
        if message.calls and message.results:  # a whole turn in one message
            yield Turn([Message("assistant", calls=message.calls)], turn.after[::-1], place)
            turn = Turn()
    yield Turn(turn.reply[::-1], turn.after[::-1])


def _instructions(prompt: Prompt) -> Shown:
    message = Message("system", [] if prompt.whole else [None])
    if prompt.instructions:
        given = prompt.instructions
        add_content(message, given.get("parts", given) if type(given) is dict else given)
    return message.shown


def _opening(prompt: Prompt, end: int) -> Shown:
    """The instructions and the task, which tell apart conversations that a run holds side by side."""
    shown: Shown = []
    for place in range(end):
        message = _message(prompt, place)
        if message.role == "assistant" or message.results:
            break
        shown += message.shown
    return shown


def _message(prompt: Prompt, place: int) -> Message:
    message = read_message(prompt.messages[place])
    if message is None:
        raise ValueError("not a message")
    return message
