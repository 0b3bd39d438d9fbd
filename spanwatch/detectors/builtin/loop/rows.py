"""The second step: the row of the table that a call belongs in, given the calls before it."""

from enum import IntEnum
from functools import lru_cache
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from spanwatch.content.results.repeats import essence, result_essence
from spanwatch.detectors.builtin.loop.signs import NEW_CALL, NEW_RESULT, Sign
from spanwatch.detectors.invocation import Invocation
from spanwatch.protocol.step import Content

LONG_RESULT = 256  # bytes: anything shorter may only acknowledge the call
WHOLE_PAGE = 2000  # no acknowledgement is as long
LONG_ARGUMENTS = 160  # anything longer writes more than it asks
MANY_COPIES = 10  # of one call in one turn
KEYS = 3072  # that a run remembers. A call takes about 8, and the oldest quarter are forgotten together
# The kinds of key.
_CALL, _EXACT, _FAILURE, _ANSWER, _SHAPE, _RESULT, _CORE, _ECHO, _REQUEST, _COPY, _WAY, _HANDOFF = range(12)
PARENT, PROMPT, REPLY, DIALOGUE = range(12, 16)


class Row(IntEnum):
    """From best to worst."""

    NEW = 0
    UNCOUNTED = 1  # such as the first repeat of a call after something else that was new
    WAITING = 2
    ANY_REPEAT = 3
    PROBABLY_STUCK = 4
    STUCK = 5
    FORBIDDEN = 6

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


NEW, FORBIDDEN = Row.NEW, Row.FORBIDDEN  # every turn asks for these, and an enum's attributes are slow


class Mark(Struct, array_like=True, order=True, gc=False):
    row: Row
    sign: Sign
    tool: str = ""
    identical: bool = True
    times: int = 0  # how often the call has ended like this, where that counts whatever came in between


@lru_cache(4096)
def key_of(name: str, actor: str = "") -> int:
    return xxh3_64_intdigest(f"{name}\0{actor}".encode(errors="replace"))


class Memory(Struct, array_like=True, gc=False):
    """What a run has seen, and in which turn. A key is a kind and some fingerprints, which hash alike everywhere."""

    turns: dict[int, int] = {}  # by key: the latest turn that had it
    numbers: dict[int, int] = {}
    turn: int = 1
    news: int = 1  # the latest turn that had anything new
    new_call: int = 1  # a new call that worked, and was unlike the earlier ones
    new_result: int = 1

    def see(self, key: tuple[int, ...]) -> int:
        """Remembers the key. Returns the latest turn that had it before, or 0."""
        before = self.turns.pop(digest := hash(key), 0)
        self.turns[digest] = self.turn
        return before

    def count(self, key: tuple[int, ...], since: int = 0, each: bool = False) -> tuple[int, int]:
        """As `see`, and in how many turns from `since` on the key has come. With `each`, how many times."""
        if not (before := self.see(key)):
            return 0, 1
        times = self.numbers.get(hash(key), 1) + (each or before < self.turn) if before >= since else 1
        self.numbers[hash(key)] = times
        return before, times

    def swap(self, key: tuple[int, ...], number: int) -> int | None:
        """Keeps the number under the key, and returns the one that was there."""
        self.see(key)
        before, self.numbers[hash(key)] = self.numbers.get(hash(key)), number
        return before

    def forget_oldest(self) -> None:
        self.turns = dict(islice(self.turns.items(), len(self.turns) - KEYS * 3 // 4, None))
        self.numbers = {key: number for key, number in self.numbers.items() if key in self.turns}


def mark_of(call: Invocation, memory: Memory, waiting: bool) -> Mark:
    """The memory then has the call. Content that is missing or cut is unknown, so such a call is never a repeat."""
    arguments, result, tool = call.arguments, call.result, key_of(call.tool, call.actor) + call.failed
    request, answer = essence(arguments) if arguments else 0, result_essence(result) if result else 0
    since = memory.new_result if call.failed else memory.new_call
    before, times = memory.count((_CALL, tool, request, answer), since)
    if arguments is None or result is None or arguments.cut or result.cut:
        return Mark(NEW, _sign_of_unknown(call, before >= memory.new_call and not waiting), call.tool)
    exact = memory.see((_EXACT, tool, request, result.exact))  # an upgrade may change its essence
    identical, before = bool(exact or (call.failed and before)), exact if exact > before else before
    if call.failed:  # its essence leaves out counters, but not ids
        before = max(before, memory.see((_FAILURE, tool, request, result.masked)))
    if not before:
        return Mark(NEW, _sign_of_new(call, arguments, result, memory, tool, waiting), call.tool)
    row, sign = (Row.WAITING, Sign.WAITING) if waiting else _repeat(call, result, identical)
    lasting_failure = call.failed and row is Row.STUCK
    if before < memory.news:  # a test that stays red, or a screen that stays as it was, may still deserve an alert
        unchanged = Sign.UNCHANGED if sign is Sign.LONG_RESULT else Sign.SECOND_LOOK
        row, sign = Row.UNCOUNTED, sign if lasting_failure else unchanged
    return Mark(row, sign, call.tool, identical, times if lasting_failure or sign is Sign.UNCHANGED else 0)


def _repeat(call: Invocation, result: Content, identical: bool) -> tuple[Row, Sign]:
    unknown_status = result.status and not (result.settled or call.failed)
    if not identical:
        return Row.ANY_REPEAT, Sign.SAME_STATUS if unknown_status else Sign.LIKE_RESULT
    if call.failed:
        return Row.PROBABLY_STUCK if result.pending else Row.STUCK, Sign.SAME_FAILURE
    sign = Sign.LONG_RESULT if result.size >= LONG_RESULT else Sign.SHORT_RESULT
    if sign is Sign.LONG_RESULT or call.verb() == "searches":
        row = Row.PROBABLY_STUCK if unknown_status else Row.STUCK
    else:
        row = Row.PROBABLY_STUCK if call.verb() == "reads" else Row.ANY_REPEAT
    return row, Sign.SAME_STATUS if unknown_status else sign


def _sign_of_unknown(call: Invocation, again: bool) -> Sign:
    if call.arguments and (call.failed if call.arguments.cut else again and call.result):
        return Sign.CUT
    if again and (call.failed or call.arguments):
        return Sign.UNKNOWN
    return Sign.NEW_FAILURE if call.failed else NEW_CALL


def _sign_of_new(call: Invocation, arguments: Content, result: Content, memory: Memory, tool: int, waits: bool) -> Sign:
    """Whether a call that is no repeat has got the run anywhere."""
    alike = memory.see((_ANSWER, tool, result_essence(result)))
    if result.empty:  # it is no failure, though a grep that finds nothing exits with 1
        return Sign.SAME_ANSWER if alike and call.verb() == "searches" else NEW_CALL
    if result.refused:
        return Sign.REFUSAL
    if call.failed:
        return Sign.SAME_ANSWER if alike else Sign.NEW_FAILURE
    similar = memory.see((_SHAPE, tool, arguments.masked))
    known = memory.see((_RESULT, tool, (result.listing and result.core) or result.exact))
    if known and result.size >= WHOLE_PAGE:
        return Sign.IGNORED_ARGUMENTS
    may_count = result.core and not (result.listing or result.status or waits)
    if may_count and memory.see((_CORE, tool, essence(arguments), result.core)):
        return Sign.RISING_COUNT
    if arguments.size > LONG_ARGUMENTS:
        return NEW_CALL
    if (known and result.size >= LONG_RESULT) or (alike and not similar and call.verb() == "searches"):
        return Sign.SAME_ANSWER
    echoes = call.verb() == "acts" and may_count and memory.see((_ECHO, tool, result.core))  # as "Clicked at 7, 9" does
    if known or (echoes and similar and result.size < LONG_RESULT):
        return Sign.SIMILAR_CALL if similar else NEW_CALL
    return NEW_RESULT


def duplicate_of(call: Invocation, mark: Mark, memory: Memory, parent_id: str, each: bool, proof: bool) -> Mark | None:
    """The same arguments again may do harm, whatever comes back. Without `each`, a turn's copies count once."""
    if call.arguments is None or call.arguments.cut or (call.failed and not proof):
        return None
    tool, request = key_of(call.tool), essence(call.arguments)
    before, times = memory.count((_REQUEST, tool, request), each=each)
    if times > 1 and proof:
        return Mark(FORBIDDEN, Sign.DUPLICATE, call.tool, times=times)
    if times == 1 or (mark.row is not NEW and mark.identical and call.waits()):
        return None
    if before == memory.turn and mark.row is not NEW:
        copies = 1 + memory.count((_COPY, tool, request, key_of(parent_id)), memory.turn, each)[1]
        if copies >= MANY_COPIES:
            return Mark(Row.UNCOUNTED, Sign.COPIES, call.tool, times=copies)
    return Mark(Row.UNCOUNTED, Sign.DUPLICATE, call.tool, times=times) if call.verb() == "acts" else None


def mark_of_handoff(call: Invocation, memory: Memory, comes_back: bool | None, said: Sign | None) -> Mark:
    """`comes_back` is None if a tool has run since the last handoff, and `said` is what models have said since."""
    way, note = key_of(call.tool, call.actor), call.arguments
    taken, before = memory.see((_WAY, way)), memory.see((_HANDOFF, way, essence(note) if note else 0))
    if said or not before:
        works = said is NEW_RESULT or comes_back is None or (note and note.size > LONG_ARGUMENTS)
        return Mark(NEW, Sign.TALKING_HANDOFF if taken and not works else NEW_CALL, call.tool)
    if comes_back is False:  # one router may be sending out many requests
        return Mark(NEW, Sign.UNKNOWN, call.tool)
    if before < memory.news or comes_back is None:
        return Mark(Row.UNCOUNTED, Sign.SECOND_LOOK, call.tool)
    return Mark(Row.STUCK, Sign.HANDOFF_CIRCLE, call.tool)
