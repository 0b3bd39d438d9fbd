"""Reduces a tool's arguments and result to fingerprints and flags, so that the text itself can be dropped."""

import re
from collections.abc import Hashable

from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from spanwatch.content.results.canonical import HUGE, LARGE, NOT_JSON, parse, respell
from spanwatch.content.results.counters import without_warning
from spanwatch.content.results.envelopes import read_json
from spanwatch.content.results.flags import CUT, EMPTY, FAILED, MISSING, NOISY, PENDING, REFUSED, SETTLED, STATUS
from spanwatch.content.results.gist import gist_of_answer, gist_of_arguments, gist_of_miss, without_query
from spanwatch.content.results.glance import WARNING, glance
from spanwatch.content.results.misses import is_miss
from spanwatch.content.results.noise import mask
from spanwatch.content.results.own_phrases import NO_PHRASES, Phrases
from spanwatch.content.results.phrases import read_failure, read_text
from spanwatch.content.results.status import read_status
from spanwatch.content.values import Recent
from spanwatch.protocol.step import Content

_BRIEF = 300  # longer arguments are never compared by their likeness
_SHORT_RESULT = 1000
_DIGITS = b"0123456789"
_FINGERPRINTS = 2**63
_reduced: Recent[Hashable, Content] = Recent()
_ESCAPE = re.compile(rb"\\\\u[0-9a-f]").search
_NO_ARGUMENTS = frozenset([b"", b"{}", b"[]", b"null"])
_WAITS = re.compile(
    r"""\bsleep(?:[\ "(:.]{1,3}[\d$]|\(\w|\ -\w) | timeout(?:\ /t|\() | (?:^|:")wait(?:$|["(]|\ \d)
      | "(?:wait|sleep|delay)\w*+":"?(?:true|[0.]*+[1-9])              # an argument, as in "wait_seconds": 10
      | \bping\ -[nc]\ ?\d | \bread\ -t\ ?\d                           # a sleep by other means
      | --wait\b | \b(?:kubectl|docker|aws|az|gh)\ [^;&|"]*?\b(?:wait|watch)(?![^\ "])  # a command that blocks
      | timeout\ \d\w*+\ [^;&|"]*?\b(?:tail|logs|journalctl)\ [^;&|"]*?(?<=\ )(?:-f|--follow)\b""",
    re.ASCII | re.VERBOSE,
).search
_WRITES = re.compile(r'(?a)(?:^|:")(?:update \S+ set|delete from|insert into)\b').search


def reduce_arguments(value: object) -> Content:
    """Reduce text or parsed JSON. `masked` leaves out digits too, so it is equal for calls on different ids."""
    if type(value) is not str or len(value) > LARGE:
        return _reduce_arguments(value)
    # Most are seen three times: in the model's reply, on the tool's span, and in the next prompt.
    key = hash(value), len(value)
    return _reduced.get(key) or _reduced.keep(key, _reduce_arguments(value))


def _reduce_arguments(value: object) -> Content:
    text, parsed, cut = parse(value)
    size = len(text)
    exact = _fingerprint(text)
    essence = gist_of_arguments(text, parsed)
    gist = (exact if essence is text else _fingerprint(essence)) or 1
    lower = text[:_BRIEF].lower().decode("latin-1")  # `in` is many times faster on text than on bytes
    writes = (" set " in lower or "delete " in lower or "insert " in lower) and _WRITES(lower) is not None
    if size > _BRIEF:
        return Content(size, exact, exact, cut=cut, writes=writes, gist=gist)
    shape = text.translate(None, _DIGITS)
    if size - len(shape) > 3 and (quiet := mask(text)) is not text:  # a random id's letters must go too
        shape = quiet.translate(None, _DIGITS)
    masked = exact if len(shape) == size else _fingerprint(shape)
    may_wait = "wait" in lower or "sleep" in lower or "timeout" in lower or "delay" in lower or " watch" in lower
    waits = (may_wait or "ping -" in lower or "read -t" in lower) and _WAITS(lower) is not None
    return Content(size, exact, masked, empty=text in _NO_ARGUMENTS, pending=waits, cut=cut, writes=writes, gist=gist)


def reduce_result(
    value: object, failed: bool = False, arguments: object = None, phrases: Phrases = NO_PHRASES
) -> Content:
    """Reduce text or parsed JSON. `failed` says that the call is known to have failed, whatever its body says."""
    if type(value) is not str or len(value) > LARGE:  # hashing that much costs more than it saves
        return _reduce_result(value, failed, arguments, phrases)
    # Most results are seen twice: on the tool's span, and in the next prompt.
    any_call = hash(value), len(value), failed, phrases
    if content := _reduced.get(any_call):
        return content
    this_call = (any_call, hash(arguments)) if arguments is None or type(arguments) is str else None
    if content := _reduced.get(this_call):
        return content
    content = _reduce_result(value, failed, arguments, phrases)
    key = this_call if failed or content.failed or content.empty else any_call  # a miss's gist depends on the call
    return _reduced.keep(key, content) if key else content


def _reduce_result(value: object, failed: bool, arguments: object, phrases: Phrases) -> Content:
    text, parsed, cut = parse(value)
    exact, topics, is_json = _fingerprint(text), glance(text), parsed is not NOT_JSON
    if topics & WARNING and not is_json and (body := without_warning(text)) is not text:
        unwarned = _reduce_result(body, failed, arguments, phrases)
        return replace(unwarned, size=len(text), exact=exact, masked=_fingerprint(mask(text)))

    flags = read_json(parsed) if is_json else read_text(text, topics) | (CUT if cut else 0)
    if not flags & ~NOISY and is_miss(text, parsed):
        flags |= EMPTY
    denoised = respell(parsed, text) if flags & NOISY and len(text) < LARGE else text
    quiet = mask(denoised)
    masked = exact if quiet is text else _fingerprint(quiet)
    noisy = quiet is not denoised
    if is_json and len(text) < HUGE and _ESCAPE(text):  # JSON in a JSON text keeps its escapes until both are parsed
        denoised = respell(parsed, text)
        topics = glance(denoised)

    flags |= read_status(text, is_json, topics)
    if flags & STATUS and not is_json and read_status(heading := text.partition(b"\n")[0], False, topics):
        flags |= read_text(heading) & PENDING  # a job's status, above its log
    if failed or flags & FAILED:
        flags = flags & ~PENDING | read_failure(without_query(denoised, arguments))
    if phrases is not NO_PHRASES:
        flags = phrases.read(denoised, flags, failed)
    if failed or flags & (FAILED | EMPTY):
        essence = gist_of_miss(denoised, arguments, topics, failed=failed or flags & FAILED > 0)
        return _content(len(text), exact, masked, _fingerprint(essence) or 1, flags)
    parts, items = gist_of_answer(quiet, parsed, topics, noisy)
    gist = masked if parts[0] is quiet else (sum(map(xxh3_64_intdigest, parts)) >> 1) % _FINGERPRINTS
    core = text.translate(None, _DIGITS) if items is None and len(text) <= _SHORT_RESULT else items
    return _content(len(text), exact, masked, gist or 1, flags, items is not None, _fingerprint(core) if core else 0)


def _content(
    size: int, exact: int, masked: int, gist: int, flags: int, listing: bool = False, core: int = 0
) -> Content:
    if not flags & ~NOISY:  # as with most results
        return Content(size, exact, masked, gist=gist, listing=listing, core=core)
    return Content(
        size,
        exact,
        masked,
        empty=flags & EMPTY > 0,
        failed=flags & FAILED > 0,
        pending=flags & PENDING > 0,
        cut=flags & CUT > 0,
        gist=gist,
        status=flags & STATUS > 0,
        listing=listing,
        refused=flags & REFUSED > 0,
        missing=flags & MISSING > 0,
        settled=flags & (SETTLED | PENDING) == SETTLED,
        core=core,
    )


def _fingerprint(text: bytes) -> int:
    return xxh3_64_intdigest(text) >> 1
