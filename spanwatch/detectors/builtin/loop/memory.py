"""What an agent's latest calls were, and how a new one compares with them."""

from msgspec import Struct
from xxhash import xxh3_64_digest

from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.spans.repeats import essence, result_essence
from spanwatch.spans.step import Content

CALLS = 48
_KEY_BYTES = 8
_CALL_BYTES = 7 * _KEY_BYTES
_NO_KEY = bytes(_KEY_BYTES)
_NOTHING = Content(0, 0, 0)


class Likeness(Struct, gc=False):
    """A call beside the remembered ones. "The same" allows for what a fingerprint's gist leaves out."""

    calls_between: int | None  # since the same call last had the same result; None if it never did
    same_arguments: bool
    exact_arguments: bool
    similar_arguments: bool  # they differ at most in their digits and ids; only looked for with `same_result`
    same_result: bool
    exact_result: bool
    failure_with_new_id: bool  # but for that id, the same call has failed in the same way before
    times: int  # that the same call has had the same result, since the last new result
    since_news: bool  # nothing new has happened since the same call last had the same result
    undisturbed: bool  # and nothing but other repeated readings either


class Memory(Struct, array_like=True, gc=False):
    keys: bytearray = bytearray()  # as objects they would take ten times the space
    # Counts of the latest calls.
    without_result: int = 0  # none of them brought a new result
    without_news: int = 0  # nor a new call or failure
    readings: int = 0  # each of them only read again what was known

    def compare(self, call: Invocation) -> Likeness:
        """Also remembers the call."""
        arguments, result, keys = call.arguments or _NOTHING, call.result or _NOTHING, self.keys
        tool = f"{call.tool}\0{call.actor}".encode(errors="replace")
        request = xxh3_64_digest(b"request" + tool, essence(arguments))
        spelling = xxh3_64_digest(b"spelling" + tool, arguments.exact)
        shape = xxh3_64_digest(b"shape" + tool, arguments.masked)
        # A refusal is the same one whichever tool runs into it.
        source = b"refused" if result.refused else b"%d" % call.failed + tool
        exact = xxh3_64_digest(b"exact" + source, result.exact)
        # An identical result keeps the gist that it had, though other arguments or another library might give another.
        exact_at = keys.rfind(exact)
        found, gist_at = exact_at >= 0, exact_at + _KEY_BYTES
        gist = bytes(keys[gist_at : gist_at + _KEY_BYTES]) if found else xxh3_64_digest(source, result_essence(result))
        pair = xxh3_64_digest(request + gist)
        failure = xxh3_64_digest(request, result.masked) if call.failed else _NO_KEY

        # A call that is new in both ways, as most are, is spared all further searches.
        same_arguments, same_result = request in keys, found or gist in keys
        at = keys.rfind(pair) if same_arguments else -1
        between = None if at < 0 else (len(keys) - at) // _CALL_BYTES - 1
        likeness = Likeness(
            calls_between=between,
            same_arguments=same_arguments,
            exact_arguments=same_arguments and spelling in keys,
            similar_arguments=same_result and shape in keys,
            same_result=same_result,
            exact_result=found,
            failure_with_new_id=call.failed and not same_result and failure in keys,
            times=0 if at < 0 else keys.count(pair, max(0, len(keys) - self.without_result * _CALL_BYTES)),
            since_news=between is not None and between <= self.without_news,
            undisturbed=between is not None and between <= self.readings,
        )
        keys += pair + request + spelling + shape + exact + gist + failure
        del keys[: -CALLS * _CALL_BYTES]
        return likeness
