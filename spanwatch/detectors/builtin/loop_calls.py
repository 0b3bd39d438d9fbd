"""What one tool call shows, given the calls before it."""

import re
from functools import lru_cache
from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_digest

from spanwatch.spans.content import MOVES
from spanwatch.spans.step import Content, Step

# From best to worst. A turn is as good as its best call.
PROGRESS: Final = 0  # a new result
WORK: Final = 1  # a new call, merely acknowledged
WAIT: Final = 2  # a repeat while something else is under way
SETBACK: Final = 3  # a new failure, or a long result that another call already gave
HUNCH: Final = 4  # it looks like a repeat, but content is missing or it may be another job
MOVE: Final = 5  # the same scroll, key or click, acknowledged: what it changed may be seen outside any span
MISS: Final = 6  # a known failure, about another id
REPEAT: Final = 7  # the same call and short result, or another try that ends as the last one did
REREAD: Final = 8  # the same call, with the same long result or the same failure

MEMORY = 48 * 24  # bytes: three keys for each of the latest 48 calls
LONG_RESULT = 256  # anything shorter may be an acknowledgement
WHOLE_PAGE = 2000  # no acknowledgement is as long
LONG_ARGUMENTS = 160  # anything longer writes more than it asks
SLOW_SECONDS = 10.0

_PURPOSES = {"wait": {"wait", "await", "sleep", "poll"}, "search": {"search"}, "move": set(MOVES)}


class ToolCall(Struct, array_like=True, omit_defaults=True, gc=False):
    """A tool call, or all that a sub-agent did."""

    tool: str
    arguments: Content | None
    result: Content | None
    failed: bool = False
    seconds: float = 0.0
    actor: str = ""  # agents that share a parent span still have a memory each
    retrieval: bool = False

    @classmethod
    def of(cls, step: Step) -> "ToolCall":
        seconds = step.end - step.start
        return cls(step.name, step.arguments, step.result, step.failed, seconds, step.actor, step.kind == "retrieval")

    def waits(self) -> bool:
        """It lets time pass, or says that a job is still going."""
        if (self.arguments and self.arguments.pending) or _purpose(self.tool) == "wait":
            return True
        result = None if self.failed else self.result
        return result is not None and (result.pending or (result.empty and self.seconds >= SLOW_SECONDS))

    def moves(self) -> bool:
        """It takes one step across a screen, so the same call again is another step."""
        return (self.arguments is not None and self.arguments.moves) or _purpose(self.tool) == "move"


@lru_cache(maxsize=1024)
def _purpose(tool: str) -> str:
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", tool)}
    return next((purpose for purpose, signs in _PURPOSES.items() if words & signs), "")


def judge(call: ToolCall, last: ToolCall, seen: bytearray) -> int:
    """What the call shows. `seen` holds the keys of earlier calls, and gains this one's."""
    arguments, result, failed = call.arguments, call.result, call.failed
    if arguments is None:
        return HUNCH if failed and last.failed and last.tool == call.tool else WORK
    name = (call.tool + call.actor + "!" * failed).encode("utf-8", "replace")
    outcome = xxh3_64_digest(name, result.masked if result else 0)
    # Under other arguments a new id is a new thing, so only a failure is known by its masked text.
    reply = outcome if failed or not result or result.exact == result.masked else xxh3_64_digest(name, result.exact)
    pair, kind = xxh3_64_digest(outcome, arguments.exact), xxh3_64_digest(name, arguments.masked ^ 1)
    repeated, known, like = seen.find(pair) >= 0, seen.find(reply) >= 0, seen.find(kind) >= 0
    seen += pair + reply + kind
    if len(seen) > MEMORY:
        del seen[:24]

    if result is None:
        return (REPEAT if repeated else SETBACK) if failed else (HUNCH if repeated else WORK)
    if failed:
        return _judge_failure(result, repeated, known, like, last.failed and _reworded(call, last))
    if repeated:
        return HUNCH if arguments.cut else REREAD if result.size >= LONG_RESULT else MOVE if call.moves() else REPEAT
    if not known:
        return WORK if result.empty or arguments.size > LONG_ARGUMENTS else PROGRESS
    if result.size >= WHOLE_PAGE:
        return REPEAT
    if like:
        return WORK
    if call.retrieval or _purpose(call.tool) == "search" or (result == last.result and _reworded(call, last)):
        return HUNCH if result.empty else REPEAT
    return SETBACK if result.size >= LONG_RESULT else WORK


def _judge_failure(result: Content, repeated: bool, known: bool, like: bool, reworded: bool) -> int:
    """`like`: a call has failed whose arguments differ at most in ids. `reworded`: the call before it failed too."""
    if repeated:
        return REPEAT if result.pending else REREAD  # trying again is the cure for a passing failure
    if result.empty:
        return SETBACK  # a search that finds nothing exits with 1
    if like and not known:
        return PROGRESS
    if not known:  # a short error often just quotes the call, and then changes with every word of it
        return REPEAT if reworded and result.size < LONG_RESULT and not result.pending else SETBACK
    if like and result.masked != result.exact:
        return SETBACK  # the masked id may be the very one that was asked for
    return MISS if like or result.pending else REPEAT


def _reworded(call: ToolCall, last: ToolCall) -> bool:
    """Bulk work swaps one word for another. Rewording adds, drops or moves words."""
    if not (call.arguments and last.arguments and call.tool == last.tool):
        return False
    words, before = set(call.arguments.sketch), set(last.arguments.sketch)
    return bool(words and before) and (words <= before or before <= words)
