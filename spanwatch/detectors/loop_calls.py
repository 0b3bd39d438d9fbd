"""What one tool call shows, given the calls before it."""

import re
from functools import lru_cache
from typing import Final

from msgspec import Struct
from xxhash import xxh3_64_digest

from spanwatch.spans.step import Content, Step

# From best to worst. A turn is as good as its best call.
PROGRESS: Final = 0  # a new result
WORK: Final = 1  # a new call, merely acknowledged
WAIT: Final = 2  # a repeat while something else is under way
SETBACK: Final = 3  # a new failure, or a long result that another call already gave
HUNCH: Final = 4  # it looks like a repeat, but content is missing or it may be another job
MISS: Final = 5  # a known failure, about another id
REPEAT: Final = 6  # the same call and short result: it may be an action, such as "next page"
REFUSAL: Final = 7  # a known failure under other arguments
REREAD: Final = 8  # the same call, with the same long result or the same failure

MEMORY = 48 * 24  # bytes: three keys for each of the latest 48 calls
LONG_RESULT = 256  # anything shorter may be an acknowledgement
WHOLE_PAGE = 2000  # no acknowledgement is as long
LONG_ARGUMENTS = 160  # anything longer writes more than it asks
SLOW_SECONDS = 10.0


class Attempt(Struct, array_like=True, gc=False):
    """A tool call, or all that a sub-agent did."""

    tool: str
    span_id: str
    start: float
    end: float
    model_calls: int  # in the run, when this arrived
    arguments: Content | None
    result: Content | None
    failed: bool = False
    searches: bool = False
    waits: bool = False  # it lets time pass, or says that a job is still going


def attempt(step: Step, model_calls: int) -> Attempt:
    tool, arguments, result, failed = step.name, step.arguments, step.result, step.failed
    searches, waits = _purpose(tool)
    if arguments is not None and arguments.pending:
        waits = True
    elif result is not None and not failed:
        waits = waits or result.pending or (result.empty and step.end - step.start >= SLOW_SECONDS)
    searches = searches or step.kind == "retrieval"
    return Attempt(tool, step.span_id, step.start, step.end, model_calls, arguments, result, failed, searches, waits)


@lru_cache(maxsize=1024)
def _purpose(tool: str) -> tuple[bool, bool]:
    words = {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", tool)}
    return "search" in words, not words.isdisjoint(("wait", "await", "sleep", "poll"))


def judge(call: Attempt, last: Attempt, seen: bytearray) -> int:
    """What the call shows. `seen` holds the keys of earlier calls, and gains this one's."""
    arguments, result, tool, failed = call.arguments, call.result, call.tool, call.failed
    if arguments is None:
        return HUNCH if failed and last.failed and last.tool == tool else WORK
    outcome = (result.masked if result else 0) ^ failed
    # Under other arguments a new id is a new thing, so only a failure is known by its masked text.
    answer = result.exact if result and not failed else outcome
    name = tool.encode(errors="replace")
    reply = xxh3_64_digest(name, answer)
    pair = xxh3_64_digest(xxh3_64_digest(name, outcome), arguments.exact)
    kind = xxh3_64_digest(name + b"!" if failed else name + b"?", arguments.masked)
    repeated, known, like = seen.find(pair) >= 0, seen.find(reply) >= 0, seen.find(kind) >= 0
    seen += pair + reply + kind
    if len(seen) > MEMORY:
        del seen[:24]

    if repeated:
        if result is None:
            return REPEAT if failed else HUNCH
        if failed:
            return REPEAT if result.pending else REREAD  # trying again is the cure for a passing failure
        if arguments.cut:
            return HUNCH
        return REREAD if result.size >= LONG_RESULT else REPEAT
    if result is None:
        return SETBACK if failed else WORK
    if failed:
        if result.empty:
            return SETBACK  # a search that finds nothing exits with 1
        if known and like and result.masked != result.exact:
            return SETBACK  # the masked id may be the very one that was asked for
        if known:
            return MISS if like or result.pending else REFUSAL
        return PROGRESS if like else SETBACK  # the same call now fails differently
    if not known:
        return WORK if result.empty or arguments.size > LONG_ARGUMENTS else PROGRESS
    if result.size >= WHOLE_PAGE:
        return REPEAT
    if like:
        return WORK
    if call.searches:
        return HUNCH if result.empty else REPEAT
    if last.tool == tool and last.result == result and last.arguments and _reworded(arguments, last.arguments):
        return HUNCH if result.empty else REPEAT
    return SETBACK if result.size >= LONG_RESULT else WORK


def _reworded(one: Content, other: Content) -> bool:
    """Bulk work swaps one word for another. Rewording adds, drops or moves words."""
    words, other_words = set(one.sketch), set(other.sketch)
    return bool(words and other_words) and (words <= other_words or other_words <= words)
