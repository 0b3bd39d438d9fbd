"""Makes a Dialogue of a prompt and an output. It reads the prompt's two ends, and nothing of the history between."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from spanwatch.content.answers.ending import ending_of, says
from spanwatch.content.messages.formats import Prompt, read_request, read_response
from spanwatch.content.messages.message import ChatMessage, RequestedCall, ToolResult
from spanwatch.content.messages.observation import observation, see
from spanwatch.content.messages.turns import PromptTurn, goes_round, instructions_of, opening_of, turns_of
from spanwatch.content.results.canonical import parse
from spanwatch.content.results.own_phrases import NO_PHRASES, Phrases
from spanwatch.content.results.reduction import reduce_arguments
from spanwatch.content.results.repeats import essence
from spanwatch.content.values import MAX_LABEL
from spanwatch.protocol.step import AnswerCheck, Content, Dialogue, Ending, Exchange
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.messages.answer import check_answer
from spanwatch.spans.messages.exchanges import Exchanges, is_known, pair, tool_name
from spanwatch.spans.vocabulary import Vocabulary

HISTORY = 12  # the different turns that are read of a request that stands alone
MOST_HISTORY = 64  # with those that repeat them, so that a loop shows up to its limit
MAX_CALLS = 256  # exchanges, and requests, in one Dialogue
_LONGEST_NUDGE = 400  # characters of a message that only asks for the rest of a reply
UNREADABLE = (ValueError, RecursionError)
_COPIED_PART = re.compile(r'"type": ?"(?:tool_use|thinking|redacted_thinking|reasoning)"').search
_UNKNOWN_CALL = RequestedCall("", "", None)
is_final_tool = Vocabulary(Mapping()).is_final


class ModelOutput(Struct):
    reply: int | None = None
    requests: tuple[int, ...] = ()
    answer: str = ""  # its words if it calls no tool, or what it gives to a tool that only hands over the answer
    ending: Ending = ""
    tool: str = ""
    calls: Sequence[tuple[str, str, Content]] = ()  # the tool, the id and the arguments of each that is known

    def asked(self) -> tuple[Exchange, ...]:
        return tuple(Exchange(tool, id[:MAX_LABEL], reduced, None) for tool, id, reduced in self.calls if id)

    def added_to(self, dialogue: Dialogue, answer: AnswerCheck | None) -> Dialogue:
        return replace(
            dialogue, reply=self.reply, requests=self.requests, answer=answer, ending=self.ending, tool=self.tool
        )

    def alone(self, phrases: Phrases) -> Dialogue | None:
        """The Dialogue of a call whose prompt is unknown."""
        if self.reply is None and not (self.requests or self.ending or self.tool):
            return None
        answer = self.check(None, phrases)
        return Dialogue(self.reply, self.requests, answer=answer, ending=self.ending, tool=self.tool)

    def check(self, prompt: Prompt | None, phrases: Phrases, exchanges: Sequence[Exchange] = ()) -> AnswerCheck | None:
        return check_answer(self.answer, prompt, exchanges, phrases) if self.answer else None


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
    output = read_output(read_response(response))
    with suppress(*UNREADABLE):
        if prompt := read_request(request):
            return read_prompt(prompt, output, turns, Exchanges(is_final_tool, phrases))
    return output.alone(phrases)


def request_fingerprint(tool: str, arguments: Content) -> int:
    """What `Dialogue.requests` holds for a call of this tool."""
    return xxh3_64_intdigest(tool.encode(errors="replace"), essence(arguments)) >> 1


def read_output(messages: list[ChatMessage], is_final: Callable[[str], bool] = is_final_tool) -> ModelOutput:
    calls = [call for message in messages for call in message.calls][:MAX_CALLS]
    said = [own_words(part) for message in messages for part in message.shown]
    answer = "" if calls else "\n".join([part for part in said if type(part) is str])
    requests, known, tool = [], [], ""
    for call in calls:
        tool, reduced = tool_name(call), reduce_arguments(call.arguments) if is_known(call.arguments) else None
        said.append(f"{tool} {reduced.exact}" if reduced else None)
        if reduced:
            requests.append(request_fingerprint(tool, reduced))
            known.append((tool, call.id, reduced))
            if is_final(tool):
                answer = parse(call.arguments)[0].decode(errors="replace")
    if None in said or not any(said):
        return ModelOutput(None, tuple(requests), ending="blank" if messages and None not in said else "", tool=tool)
    text = b"\0".join([part.encode(errors="replace") if isinstance(part, str) else part for part in said if part])
    ending = ending_of(answer) if answer and not calls else ""
    return ModelOutput(xxh3_64_intdigest(text) >> 1, tuple(requests), answer, ending, tool, known)


def own_words(part: str | bytes | None) -> str | bytes | None:
    """A part of a reply without reasoning, and without the copies of other parts that LangChain's instrumentors add."""
    if not isinstance(part, str):
        return part
    if part.startswith("{") and _COPIED_PART(part):
        return ""
    return part.partition("</think>")[2].strip() if part.startswith("<think>") else part


def read_prompt(prompt: Prompt, output: ModelOutput, turns: int | None, reducer: Exchanges) -> Dialogue:
    """With no number of `turns`, it reads the history only on a sign of trouble. Raises one of UNREADABLE."""
    earlier = turns_of(prompt)
    last = next(earlier)
    seen = instructions_of(prompt)
    if last.reply:
        seen += opening_of(prompt, last.start)
    if last.reply and not last.followed:
        # The prompt ends with the start of the reply that it wants, or with another agent's words.
        before = next(earlier, PromptTurn())
        seen += see([*last.reply.shown, *before.shown, *map(_as_shown, before.results)])
        dialogue = Dialogue(observation=observation(seen), continues=True)
        return output.added_to(dialogue, output.check(prompt, reducer.phrases))

    exchanges, unpaired = [], []
    provider_may_keep_history = not (last.reply or last.results)  # the first prompt cannot show whether it does
    for call, result in pair(last.calls, last.results)[-MAX_CALLS:] if last.results else ():
        if call:
            exchanges.append(reducer.reduce(call, result, 0))
        elif result.id:  # the provider has its call, and the server finds it by this id among those that were asked for
            exchanges.append(reducer.reduce(RequestedCall(result.id, "", None), result, 0))
            provider_may_keep_history = True
        else:  # it is only something that the model is shown
            last.shown.append(_as_shown(result))
            unpaired += [reducer.reduce(_UNKNOWN_CALL, result, 0)] if output.answer else []
    if last.shown:
        seen += see(last.shown)
    if turns is None:
        turns = HISTORY if _suggests_trouble(prompt, exchanges, output.requests) else 1
    if turns > 1 and not last.after_user:
        exchanges[:0] = _history(islice(earlier, MOST_HISTORY - 1), turns - 1, MAX_CALLS - len(exchanges), reducer)
    after_user = last.after_user and last.reply is not None
    continues = after_user and not last.calls and any(map(_asks_for_the_rest, last.shown))
    return Dialogue(
        output.reply,
        output.requests,
        observation(seen),
        tuple(exchanges),
        after_user,
        last.start,
        output.asked() if provider_may_keep_history else (),
        output.check(prompt, reducer.phrases, exchanges + unpaired),
        output.ending,
        output.tool,
        continues,
    )


def _suggests_trouble(prompt: Prompt, exchanges: list[Exchange], requests: tuple[int, ...]) -> bool:
    """Something repeats or fails, or the model may be answering with nothing to go on."""
    if any(one.result and one.result.empty for one in exchanges):
        return True
    if not (requests and exchanges):
        return False
    made = (request_fingerprint(one.tool, one.arguments) for one in exchanges if one.arguments)
    # A failure may quote its arguments, and so look new.
    return any(one.failed for one in exchanges) or any(one in requests for one in made) or goes_round(prompt)


def _asks_for_the_rest(words: str | bytes | None) -> bool:
    return type(words) is str and len(words) <= _LONGEST_NUDGE and says("continues", words)


def _history(turns: Iterator[PromptTurn], most: int, room: int, reducer: Exchanges) -> list[Exchange]:
    """The exchanges of up to `most` different turns, and of the turns that repeat them."""
    exchanges: list[Exchange] = []
    different = set()
    for turns_ago, turn in enumerate(turns, 1):
        if turn.after_user or len(exchanges) + max(len(turn.calls), len(turn.results)) > room:
            break
        pairs = pair(turn.calls, turn.results)
        reduced = [reducer.reduce(call, result, turns_ago) for call, result in pairs if call]
        different.add(tuple((one.tool, one.arguments and essence(one.arguments)) for one in reduced))
        if len(different) > most:
            break
        exchanges[:0] = reduced
    return exchanges


def _as_shown(result: ToolResult) -> bytes | None:
    return parse(result.value)[0] if is_known(result.value) else None
