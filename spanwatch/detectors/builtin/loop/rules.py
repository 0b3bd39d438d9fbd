"""What one tool call shows, given the calls before it. Each rule has an example, which the tests run."""

from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.memory import Likeness, Memory
from spanwatch.detectors.builtin.loop.signs import Sign
from spanwatch.spans.step import Content

LONG_RESULT = 256  # bytes: anything shorter may only acknowledge the call
WHOLE_PAGE = 2000  # no acknowledgement is as long
LONG_ARGUMENTS = 160  # anything longer writes more than it asks


def judge(call: Invocation, memory: Memory) -> tuple[Sign, Likeness]:
    """The call's sign, which `memory` then takes into account."""
    seen = memory.compare(call)
    sign = _sign(call, seen)
    memory.without_result = 0 if sign is Sign.NEW_RESULT else memory.without_result + 1
    memory.without_news = 0 if sign.is_new else memory.without_news + 1
    is_reading = seen.calls_between is not None and (call.failed or (seen.exact_result and _is_substantial(call)))
    memory.readings = memory.readings + 1 if is_reading else 0
    return sign, seen


def _sign(call: Invocation, seen: Likeness) -> Sign:
    if call.arguments is None or call.arguments.cut or call.result is None:
        return _without_content(call, seen)
    if call.failed:
        return _failure(call.result, seen)
    if seen.calls_between is None:
        return _other_call(call, call.arguments, call.result, seen)
    return _same_call(call, call.result, seen)


def _without_content(call: Invocation, seen: Likeness) -> Sign:
    """Absent content is unknown, and never equal.

    >>> signs(call("fetch", None, None), times=3)
    NEW_CALL NEW_CALL NEW_CALL
    >>> signs(call("fetch", {"id": 1}, None), times=3)
    NEW_CALL UNKNOWN UNKNOWN
    >>> signs(failure("fetch", None, "Forbidden"), times=3)
    NEW_FAILURE UNKNOWN UNKNOWN
    """
    if seen.since_news and (call.failed or call.arguments is not None):
        return Sign.UNKNOWN
    return Sign.NEW_FAILURE if call.failed else Sign.NEW_CALL


def _failure(result: Content, seen: Likeness) -> Sign:
    """The same call failing in the same way is proof, unless the failure is known to be temporary.

    >>> signs(failure("get", {"id": 1}, "Error: the field target is missing"), times=2)
    NEW_FAILURE SAME_FAILURE
    >>> signs(failure("get", {"id": 1}, "503 Service Unavailable"), times=2)
    NEW_FAILURE TEMPORARY_FAILURE

    The same call failing in a new way is progress.

    >>> signs(failure("test", {}, "5 failed"), failure("test", {}, "4 failed"))
    NEW_FAILURE NEW_RESULT

    With a new id in it, it may be the next job that fails.

    >>> signs(failure("work", {}, "Error: job 3f9a07c1d2 is bad"), failure("work", {}, "Error: job 8b21e6f0a4 is bad"))
    NEW_FAILURE LIKE_RESULT

    Under other arguments only a refusal is proof. Any other failure may be the answer to another question.

    >>> signs(failure("ssh", "-i a.key", "Permission denied."), failure("ssh", "-i b.key", "Permission denied."))
    NEW_FAILURE REFUSAL
    >>> signs(failure("get", {"id": 1}, "No such customer."), failure("get", {"id": 2}, "No such customer."))
    NEW_FAILURE SAME_MISS
    """
    if seen.failure_with_new_id:
        return Sign.LIKE_RESULT
    if not seen.same_result:
        return Sign.NEW_RESULT if seen.same_arguments else Sign.NEW_FAILURE
    if seen.calls_between is None:
        if result.empty:
            return Sign.NEW_FAILURE  # a grep that finds nothing exits with 1
        return Sign.REFUSAL if result.refused and not result.pending else Sign.SAME_MISS
    if result.pending or result.empty:
        return Sign.TEMPORARY_FAILURE if seen.since_news else Sign.SECOND_LOOK
    return Sign.SAME_FAILURE


def _other_call(call: Invocation, arguments: Content, result: Content, seen: Likeness) -> Sign:
    """A new result is progress, and other arguments with a known acknowledgement are bulk work.

    >>> signs(call("update", {"id": 1}, "ok"), call("update", {"id": 2}, "ok"))
    NEW_RESULT NEW_CALL

    It is proof when a search keeps bringing one list, or any call one whole page.

    >>> signs(call("search", "refunds", ["FAQ", "Terms"]), call("search", "money back", ["FAQ", "Terms"]))
    NEW_RESULT IGNORED_ARGUMENTS
    >>> signs(call("read", {"offset": 0}, "text " * 500), call("read", {"offset": 100}, "text " * 500))
    NEW_RESULT IGNORED_ARGUMENTS

    A search that misses again, or finds the same things with new scores, is ambiguous. So is a list of one, which may
    be a miss in words that we do not know.

    >>> signs(call("search", "Ann", [{"match": False}]), call("search", "Bob", [{"match": False}]))
    NEW_RESULT SAME_ANSWER
    >>> signs(call("search", "Ann", "No results."), call("search", "Bob", "No results."))
    NEW_CALL SAME_MISS
    >>> found = [{"text": "FAQ", "score": 0.5}], [{"text": "FAQ", "score": 0.4}]
    >>> signs(call("search", "refunds", found[0]), call("search", "money back", found[1]))
    NEW_RESULT SAME_ANSWER
    """
    if arguments.size > LONG_ARGUMENTS and not seen.same_arguments:
        return Sign.NEW_CALL
    if not seen.same_result:
        return Sign.NEW_CALL if result.empty else Sign.NEW_RESULT
    if result.empty:
        return Sign.SAME_MISS if call.looks_up() else Sign.NEW_CALL
    reworded_search = call.searches() and not seen.similar_arguments
    if not seen.exact_result:
        return Sign.SAME_ANSWER if reworded_search else Sign.NEW_RESULT  # a new id is then a new thing
    if not result.status and (result.size >= WHOLE_PAGE or (reworded_search and result.listing and not result.lone)):
        return Sign.IGNORED_ARGUMENTS
    return Sign.SAME_ANSWER if reworded_search or result.size >= LONG_RESULT else Sign.NEW_CALL


def _same_call(call: Invocation, result: Content, seen: Likeness) -> Sign:
    """An identical result is proof if it is long, or is a list from a search or a look-up.

    >>> signs(call("read", "notes", "text " * 60), times=2)
    NEW_RESULT LONG_RESULT
    >>> signs(call("lookup", "kettle", ["order 4"]), times=2)
    NEW_RESULT SAME_LIST

    It is not if it is short, has a status, or differs in what is masked.

    >>> signs(call("move", "forward", "ok"), times=2)
    NEW_RESULT SHORT_RESULT
    >>> signs(call("job", 1, {"state": 7, "log": "text " * 60}), times=2)
    NEW_RESULT SAME_STATUS
    >>> signs(call("job", 1, {"status": "success", "log": "text " * 60}), times=2)
    NEW_RESULT STATUS_RESULT
    >>> signs(call("ping", "host", "took 12 ms"), call("ping", "host", "took 31 ms"))
    NEW_RESULT LIKE_RESULT

    Nor is it if anything may have changed in between.

    >>> tests = call("test", {}, "passed " * 60)
    >>> signs(tests, call("edit", "a.py", "ok"), tests)
    NEW_RESULT NEW_RESULT SECOND_LOOK
    >>> signs(call("move", "forward", "ok"), call("look", {}, "a corridor " * 30), times=2)
    NEW_RESULT NEW_RESULT SECOND_LOOK AFTER_ACTION
    """
    if not seen.since_news:
        return Sign.SECOND_LOOK
    if result.status and not result.settled:
        return Sign.SAME_STATUS
    if not seen.exact_result:
        return Sign.LIKE_RESULT
    if not _is_substantial(call):
        return Sign.SHORT_RESULT
    if result.status:
        return Sign.STATUS_RESULT
    if not seen.undisturbed:
        return Sign.AFTER_ACTION
    return Sign.LONG_RESULT if result.size >= LONG_RESULT else Sign.SAME_LIST


def _is_substantial(call: Invocation) -> bool:
    """The result tells the agent something, and does not just acknowledge an action."""
    result = call.result
    return result is not None and (result.size >= LONG_RESULT or (_is_list(result) and call.looks_up()))


def _is_list(result: Content) -> bool:
    """An agent library that sends no gist does not tell lists from other results either."""
    return not result.empty and (result.listing or not result.gist)
