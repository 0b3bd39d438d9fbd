"""The second step: the row of the table that a call belongs in, given the calls before it."""

from enum import IntEnum
from itertools import islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from spanwatch.content.results.repeats import essence, result_essence
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.detectors.purposes import Verb, verb_of
from spanwatch.protocol.step import Content, Step

KEYS = 3072  # a call takes about 8, and the oldest quarter are forgotten together
LONG_RESULT = 256  # bytes: anything shorter may only acknowledge the call
WHOLE_PAGE = 2000  # no acknowledgement is as long
LONG_ARGUMENTS = 160  # anything longer writes more than it asks
SLOW_SECONDS = 10.0
MANY_COPIES = 10  # of one call in one turn


def key_of(*names: str) -> int:
    return xxh3_64_intdigest("\0".join(names).encode(errors="replace"))


class Memory(Struct, array_like=True, gc=False):
    """Each key is a kind, which keeps keys of different meanings apart, and some fingerprints."""

    turns: dict[int, int] = {}  # by key: the latest turn that had it
    numbers: dict[int, int] = {}
    turn: int = 1
    news: int = 1  # the latest turn that had anything new
    new_call: int = 1  # a new call that worked, and was unlike the earlier ones
    new_result: int = 1

    def see(self, kind: bytes, *fingerprints: int) -> int:
        """Remembers the key. Returns the latest turn that had it before, or 0."""
        key = xxh3_64_intdigest(kind, hash(fingerprints))
        before = self.turns.pop(key, 0)
        self.turns[key] = self.turn
        if len(self.turns) > KEYS:
            self.turns = dict(islice(self.turns.items(), KEYS // 4, None))
            self.numbers = {key: number for key, number in self.numbers.items() if key in self.turns}
        return before

    def count(self, kind: bytes, *fingerprints: int, since: int, each: bool = False) -> tuple[int, int]:
        """As `see`, and in how many turns from `since` on the key has come. With `each`, how many times."""
        if not (before := self.see(kind, *fingerprints)):
            return 0, 1
        key = xxh3_64_intdigest(kind, hash(fingerprints))
        self.numbers[key] = self.numbers.get(key, 1) + (each or before < self.turn) if before >= since else 1
        return before, self.numbers[key]

    def swap(self, kind: bytes, fingerprint: int, number: int) -> int | None:
        """Keeps the number under the key, and returns the one that was there."""
        self.see(kind, fingerprint)
        key = xxh3_64_intdigest(kind, hash((fingerprint,)))
        before, self.numbers[key] = self.numbers.get(key), number
        return before


class Invocation(Struct, array_like=True, gc=False):
    tool: str
    arguments: Content | None
    result: Content | None
    failed: bool = False
    seconds: float = 0.0
    actor: str = ""  # each named agent's calls are its own
    retrieval: bool = False

    @classmethod
    def of(cls, step: Step) -> "Invocation":
        seconds = step.end - step.start
        return cls(step.name, step.arguments, step.result, step.failed, seconds, step.actor, step.kind == "retrieval")

    def waits(self) -> bool:
        """It lets time pass, or says that a job is still going."""
        if (self.arguments and self.arguments.pending) or verb_of(self.tool) == "waits":
            return True
        result = None if self.failed else self.result
        return result is not None and (result.pending or (result.empty and self.seconds >= SLOW_SECONDS))

    @property
    def verb(self) -> Verb:
        if self.arguments and self.arguments.writes:
            return "acts"
        return "searches" if self.retrieval else verb_of(self.tool)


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


class Mark(Struct, array_like=True, order=True, gc=False):
    row: Row
    sign: Sign
    tool: str = ""
    identical: bool = True
    times: int = 0  # how often the call has ended like this, where that counts whatever came in between


def mark_of(call: Invocation, memory: Memory, waiting: bool) -> Mark:
    """The memory then has the call. Content that is missing or cut is unknown, so such a call is never a repeat."""
    arguments, result, tool = call.arguments, call.result, key_of(call.tool, call.actor) + call.failed
    request, answer = essence(arguments) if arguments else 0, result_essence(result) if result else 0
    since = memory.new_result if call.failed else memory.new_call
    before, times = memory.count(b"call", tool, request, answer, since=since)
    if arguments is None or result is None or arguments.cut or result.cut:
        return Mark(Row.NEW, _sign_of_unknown(call, before >= memory.new_call and not waiting), call.tool)
    exact = memory.see(b"exact", tool, request, result.exact)  # another release may give it another essence
    identical, before = bool(exact or (call.failed and before)), max(before, exact)
    if call.failed:  # its essence leaves out counters, but not ids
        before = max(before, memory.see(b"failure", tool, request, result.masked))
    if not before:
        return Mark(Row.NEW, _sign_of_new(call, arguments, result, memory, tool, waiting), call.tool)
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
    if sign is Sign.LONG_RESULT or call.verb == "searches":
        row = Row.PROBABLY_STUCK if unknown_status else Row.STUCK
    else:
        row = Row.PROBABLY_STUCK if call.verb == "reads" else Row.ANY_REPEAT
    return row, Sign.SAME_STATUS if unknown_status else sign


def _sign_of_unknown(call: Invocation, again: bool) -> Sign:
    if call.arguments and (call.failed if call.arguments.cut else again and call.result):
        return Sign.CUT
    if again and (call.failed or call.arguments):
        return Sign.UNKNOWN
    return Sign.NEW_FAILURE if call.failed else Sign.NEW_CALL


def _sign_of_new(call: Invocation, arguments: Content, result: Content, memory: Memory, tool: int, waits: bool) -> Sign:
    """Whether a call that is no repeat has got the run anywhere."""
    alike = memory.see(b"answer", tool, result_essence(result))
    if result.empty:  # it is no failure, though a grep that finds nothing exits with 1
        return Sign.SAME_ANSWER if alike and call.verb == "searches" else Sign.NEW_CALL
    if result.refused:
        return Sign.REFUSAL
    if call.failed:
        return Sign.SAME_ANSWER if alike else Sign.NEW_FAILURE
    similar = memory.see(b"shape", tool, arguments.masked)
    known = memory.see(b"result", tool, (result.listing and result.core) or result.exact)
    if known and result.size >= WHOLE_PAGE:
        return Sign.IGNORED_ARGUMENTS
    may_count = result.core and not (result.listing or result.status or waits)
    if may_count and memory.see(b"core", tool, essence(arguments), result.core):
        return Sign.RISING_COUNT
    if arguments.size > LONG_ARGUMENTS:
        return Sign.NEW_CALL
    if (known and result.size >= LONG_RESULT) or (alike and not similar and call.verb == "searches"):
        return Sign.SAME_ANSWER
    echoes = call.verb == "acts" and may_count and memory.see(b"echo", tool, result.core)  # as "Clicked at 7, 9" does
    if known or (echoes and similar and result.size < LONG_RESULT):
        return Sign.SIMILAR_CALL if similar else Sign.NEW_CALL
    return Sign.NEW_RESULT


def duplicate_of(call: Invocation, mark: Mark, memory: Memory, parent_id: str, each: bool, proof: bool) -> Mark | None:
    """The same arguments again may do harm, whatever comes back. Without `each`, a turn's copies count once."""
    if call.arguments is None or call.arguments.cut or (call.failed and not proof):
        return None
    request = key_of(call.tool), essence(call.arguments)
    before, times = memory.count(b"request", *request, since=0, each=each)
    if times > 1 and proof:
        return Mark(Row.FORBIDDEN, Sign.DUPLICATE, call.tool, times=times)
    if times == 1 or (mark.row is not Row.NEW and mark.identical and call.waits()):
        return None
    if before == memory.turn and mark.row is not Row.NEW:
        copies = 1 + memory.count(b"copies", *request, key_of(parent_id), since=memory.turn, each=each)[1]
        if copies >= MANY_COPIES:
            return Mark(Row.UNCOUNTED, Sign.COPIES, call.tool, times=copies)
    return Mark(Row.UNCOUNTED, Sign.DUPLICATE, call.tool, times=times) if call.verb == "acts" else None


def mark_of_handoff(call: Invocation, memory: Memory, comes_back: bool | None, said: Sign | None) -> Mark:
    """`comes_back` is None if a tool has run since the last handoff, and `said` is what models have said since."""
    way, note = key_of(call.tool, call.actor), call.arguments
    taken, before = memory.see(b"way", way), memory.see(b"handoff", way, essence(note) if note else 0)
    if said or not before:
        works = said is Sign.NEW_RESULT or comes_back is None or (note and note.size > LONG_ARGUMENTS)
        return Mark(Row.NEW, Sign.TALKING_HANDOFF if taken and not works else Sign.NEW_CALL, call.tool)
    if comes_back is False:  # one router may be sending out many requests
        return Mark(Row.NEW, Sign.UNKNOWN, call.tool)
    if before < memory.news or comes_back is None:
        return Mark(Row.UNCOUNTED, Sign.SECOND_LOOK, call.tool)
    return Mark(Row.STUCK, Sign.HANDOFF_CIRCLE, call.tool)
