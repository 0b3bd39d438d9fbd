"""Makes calls out of spans, where several spans may tell of one call."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from math import inf
from operator import attrgetter
from typing import Any
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.detectors.run import Call
from spanwatch.protocol.step import Kind, Step

CALL_KINDS = frozenset({"model", "embedding", "tool", "retrieval"})
NAMELESS_TOOL = "tool"
UNIQUE_ID = 16  # characters. A shorter id, such as "call_0", may be used again at the next turn
INSTANT = 0.001  # seconds
MOST_PARTS = 256  # the latest spans, among which the parts of a total are looked for

Pricer = Callable[[Step], float | None]

_SEPARATORS = re.compile(r"[\W_]+")
_in_order = attrgetter("start", "span_id")
# Of the spans that tell of one call, the one that states most of these is believed.
_MOST = (
    *("end", "input_tokens", "output_tokens", "cached_input_tokens", "cache_write_tokens", "cache_write_1h_tokens"),
    *("failed", "empty", "truncated", "server", "service_tier", "fingerprint"),
)
_most = attrgetter(*_MOST)


class Entry(Struct, array_like=True, gc=False):
    """One span's account of a call. It begins as a Call does."""

    kind: Kind
    name: str
    start: float
    end: float
    input_tokens: int
    cached_input_tokens: int
    output_tokens: int
    cost_usd: float | None
    failed: bool
    empty: bool
    truncated: bool
    first_token_seconds: float | None
    span_id: str
    parent_id: str
    source: str
    call_id: str
    provider: str
    cache_write_tokens: int
    stated_usd: float | None
    wraps: bool = False  # another span of the same call is nested in it
    group: str = ""  # the span that stands for all those of the same call
    server: str = ""
    cache_write_1h_tokens: int = 0
    running_sum: bool = False  # its tokens may include those of earlier calls whose spans have not come
    final: bool = False
    paused: bool = False
    actor: str = ""
    result_size: int | None = None
    fingerprint: int = 0
    over_mcp: bool = False
    service_tier: str = ""
    units: dict[str, int] | None = None
    position: int = 0  # its dialogue's
    count = 1

    def priced_as(self) -> Step:
        """A step with what its price depends on."""
        step = Step("", "", "", "", self.kind, self.name, self.start, self.end, 0.0)
        step.provider, step.server, step.running_sum = self.provider, self.server, self.running_sum
        step.input_tokens, step.output_tokens, step.cost_usd = self.input_tokens, self.output_tokens, self.stated_usd
        step.service_tier, step.units = self.service_tier, self.units
        step.paused = self.paused and self.kind == "model"
        return step

    def call(self) -> Call:
        return Call(
            self.kind,
            self.name,
            self.start,
            self.end,
            self.input_tokens,
            self.cached_input_tokens,
            self.output_tokens,
            self.cost_usd,
            +self.failed,
            +self.empty,
            +self.truncated,
            self.first_token_seconds,
            cache_write_tokens=self.cache_write_tokens,
            caller=crc32((self.parent_id + self.actor).encode(errors="replace")),
            result_size=self.result_size,
            fingerprint=self.fingerprint,
        )


def nests(inner: Entry, outer: Entry) -> bool:
    """Whether a span directly inside another tells of the same call. A tool may well call other tools."""
    if inner.kind != outer.kind:
        return False
    return inner.kind != "tool" or inner.name == NAMELESS_TOOL or _same_tool(inner, outer)


def twins(one: Entry, other: Entry) -> bool:
    """Whether two spans tell of the same call although neither is inside the other."""
    if one.kind != other.kind or not _coincide(one, other):
        return False
    if one.call_id and other.call_id:
        if one.call_id != other.call_id:
            return False
        if one.kind == "tool":  # some providers give parallel calls one id
            return one.source != other.source and _same_tool(one, other)
        outputs = one.output_tokens, other.output_tokens
        return outputs[0] == outputs[1] or 0 in outputs
    if one.kind == "model" and not (one.output_tokens and other.output_tokens):  # a stream often has no usage
        shared = min(one.end, other.end) - max(one.start, other.start)
        return one.source != other.source and shared >= 0.95 * max(one.end - one.start, other.end - other.start)
    return one.source != other.source and _same_usage(one, other)


def look_alike(one: Entry, other: Entry) -> bool:
    """Whether nothing in two spans of one kind shows them to be different calls."""
    return (
        (one.output_tokens == other.output_tokens or not (one.output_tokens and other.output_tokens))
        and (one.call_id == other.call_id or not (one.call_id and other.call_id))
        and (one.kind != "tool" or _same_tool(one, other))
        and _coincide(one, other)
    )


def sums_up(total: Call | Entry, calls: Sequence[Call | Entry]) -> bool:
    """Whether its tokens are just those of some of these calls in a row."""
    sent = accumulate((call.input_tokens for call in calls), initial=0)
    received = accumulate((call.output_tokens for call in calls), initial=0)
    sums = set(zip(sent, received, strict=True))
    return total.input_tokens > 0 and any((a + total.input_tokens, b + total.output_tokens) in sums for a, b in sums)


def is_total(entry: Entry, timeline: list[Entry]) -> bool:
    """Whether a model's span only adds up the calls that it lasted through or, if it took no time, that it follows."""
    if entry.kind != "model" or entry.call_id or entry.group or len(timeline) < 3:
        return False
    since = entry.start if entry.end - entry.start > INSTANT else -inf
    if timeline[-2].end <= since:
        return False
    parts = [
        one
        for one in timeline[-MOST_PARTS:]
        if one.kind == "model" and one.input_tokens < entry.input_tokens and not one.wraps
        if since < one.end <= entry.end + INSTANT and one.end - one.start > INSTANT
    ]
    return sums_up(entry, parts)


def merge(entries: Sequence[Entry], price: Pricer) -> list[Call]:
    """The calls behind a group of spans, whatever their order. A wrapper around retries holds several."""
    entries = sorted(entries, key=_in_order)
    wrappers = [entry for entry in entries if entry.wraps]
    attempts: list[list[Entry]] = []
    for entry in entries:
        if not entry.wraps:
            if attempts and any(twins(entry, other) for other in attempts[-1]):
                attempts[-1].append(entry)
            else:
                attempts.append([entry])
    if len(attempts) <= 1:  # none, if parents form a cycle
        return [_combine([*chain(*attempts), *wrappers], price)]
    with_usage = [attempt for attempt in attempts if any(entry.input_tokens for entry in attempt)]
    if len(with_usage) <= 1:
        (with_usage or attempts)[-1].extend(wrappers)
    return [_combine(attempt, price) for attempt in attempts]


def _combine(entries: list[Entry], price: Pricer) -> Call:
    if len(entries) == 1:
        return entries[0].call()
    # The innermost span that could be priced knows the model best.
    known = min(entries, key=lambda entry: (entry.cost_usd is None, entry.name == NAMELESS_TOOL))
    joint = replace(known, **dict(zip(_MOST, map(max, *map(_most, entries)), strict=True)))
    outermost = min(entries, key=lambda entry: (not entry.wraps, entry.source))
    joint.parent_id, joint.actor = outermost.parent_id, outermost.actor
    joint.start, joint.empty = min([entry.start for entry in entries]), joint.empty and not joint.failed
    joint.stated_usd = max(_stated(entries, "stated_usd"), default=None)
    joint.first_token_seconds = min(_stated(entries, "first_token_seconds"), default=None)
    joint.result_size = next(_stated(entries, "result_size"), None)
    joint.units = next(filter(None, _stated(entries, "units")), None)
    step = joint.priced_as()
    step.input_tokens, step.output_tokens = joint.input_tokens or None, joint.output_tokens or None
    step.cached_input_tokens, step.cache_write_tokens = joint.cached_input_tokens, joint.cache_write_tokens
    step.cache_write_1h_tokens = joint.cache_write_1h_tokens
    joint.cost_usd = price(step)
    return joint.call()


def _stated(entries: list[Entry], name: str) -> Iterator[Any]:
    return (value for entry in entries if (value := getattr(entry, name)) is not None)


def _coincide(one: Entry, other: Entry) -> bool:
    shared = min(one.end, other.end) - max(one.start, other.start)
    return shared >= min(one.end - one.start, other.end - other.start) / 2


def _same_usage(one: Entry, other: Entry) -> bool:
    return one.output_tokens == other.output_tokens > 0 and one.input_tokens in (
        other.input_tokens,
        other.input_tokens - other.cached_input_tokens - other.cache_write_tokens,
        other.input_tokens + one.cached_input_tokens + one.cache_write_tokens,
    )


def _same_tool(one: Entry, other: Entry) -> bool:
    """MCP clients and gateways add the server's name to a tool's. Elsewhere, `batch_fetch` may well call `fetch`."""
    short, long = sorted((one.name, other.name), key=len)
    if short == long or long.endswith((f"__{short}", f".{short}", f"/{short}", f":{short}")):
        return True
    if not (one.over_mcp or other.over_mcp):
        return False
    short, long = (f" {_SEPARATORS.sub(' ', name.lower())} " for name in (short, long))
    return long.endswith(short) or long.startswith(short)
