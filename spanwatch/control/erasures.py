"""The erasures in force, and how to tell by its fields whether one covers a record. No text is ever searched.

What must go on working after an erasure, such as an open run or a spare of its session, keeps a stand-in in place of
the value. A stand-in has the value's digest, so the two still match.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache

from msgspec.structs import replace

from spanwatch.control.records import Command, Erasure, FindingRecord, Incident, Signal, Silence, Whose
from spanwatch.migrations.findings import dimensions_in_words
from spanwatch.protocol.refusals import TRACE, digest
from spanwatch.spans.patterns import fits, has_wildcard

ERASED = "[erased]"
DIMENSION_LABEL = "dimension."  # begins the name of a dimension in a silence's match
PERSONAL = ("session", "user")  # an erased run loses these too, whichever dimension the order names
# Their findings quote no dimension, so an incident that other runs share can keep its words.
NAMING_NOBODY = frozenset(
    {"loop", "struggle", "truncation", "empty_result", "unfinished", "stall", "quality", "tool_failure_rate"}
)
SILENCED = "silenced"  # begins the reason for which an incident is muted, if that quotes a silence

_DIGITS = 32
_STAND_IN = re.compile(rf"\[erased ([0-9a-f]{{{_DIGITS}}})\]")


@lru_cache(4096)
def digest_of(dimension: str, value: str) -> str:
    """The same for a value and for its stand-in."""
    return found[1] if (found := _STAND_IN.fullmatch(value)) else digest(dimension, value)


def stand_in(dimension: str, value: str) -> str:
    return f"[erased {digest_of(dimension, value)}]"


def is_stand_in(value: str) -> bool:
    return _STAND_IN.fullmatch(value) is not None


def same(dimension: str, one: str, other: str) -> bool:
    return one == other or digest_of(dimension, one) == digest_of(dimension, other)


def may_fit(dimension: str, value: str, pattern: str) -> bool:
    """As `fits`, but a stand-in may fit any wildcard."""
    if is_stand_in(value):
        return has_wildcard(pattern) or same(dimension, value, pattern)
    return fits(value, pattern)


def whose(dimensions: Mapping[str, str], began: float) -> Whose:
    """A stand-in dates from before any order, since only what is covered gets one."""
    return {digest_of(name, value): 0.0 if is_stand_in(value) else began for name, value in dimensions.items()}


def whose_finding(record: FindingRecord | Incident) -> Whose:
    """Also for records from before there was a field for it."""
    if record.whose:
        return record.whose
    named = dimensions_in_words(record.detector, record.subject, record.summary)
    return whose(named or (record.dimensions if isinstance(record, FindingRecord) else {}), record.time)


def without_run(finding: FindingRecord) -> FindingRecord:
    return replace(finding, trace_id=None, span_id=None, span_ids=[], run_id="", dimensions={})


def without_words(finding: FindingRecord) -> FindingRecord:
    return replace(finding, title="", summary=ERASED, advice="", evidence={}, chart=None)


def without_quotation(muted: str) -> str:
    return SILENCED if muted.startswith(SILENCED) else muted


class Erasures:
    def __init__(self, orders: Iterable[object] = ()) -> None:
        self.orders: dict[str, Erasure] = {}  # by id
        self._dimensions: set[str] = set()
        self._times: dict[str, float] = {}  # by a value's digest, the time of its latest order
        for order in orders:
            if isinstance(order, Erasure):
                self.add(order)

    def __bool__(self) -> bool:
        return bool(self.orders)

    def add(self, order: Erasure) -> None:
        self.orders[order.id] = order
        self._dimensions |= {order.dimension, "session"} if order.linked else {order.dimension}
        for each in (order.digest[:_DIGITS], *order.linked):
            self._times[each] = max(order.time, self._times.get(each, 0.0))

    def cover(self, dimensions: Mapping[str, str] | None, began: float) -> bool:
        """Whether a run with these dimensions is erased, if it began then. It is asked at each step."""
        if dimensions:
            for name in self._dimensions:
                if (value := dimensions.get(name)) and (time := self._times.get(digest_of(name, value))):  # noqa: SIM102
                    if began <= time or is_stand_in(value):
                        return True
        return False

    def cover_any(self, owners: Whose) -> bool:
        return any(began <= self._times.get(each, -1.0) for each, began in owners.items())

    def _name(self, values: Mapping[str, str], since: float) -> bool:
        """Whether an order, signal or silence from then is about an erased value, or one that goes with it."""
        return bool(self.orders) and self.cover_any(whose(values, since))

    def hide(self, dimensions: Mapping[str, str]) -> dict[str, str]:
        """The dimensions that an erased run goes on with."""
        return {
            name: stand_in(name, value) if name in PERSONAL or digest_of(name, value) in self._times else value
            for name, value in dimensions.items()
        }

    def is_about(self, record: FindingRecord | Incident) -> bool:
        """Whether its subject is an erased value. That is no proof alone, since a user may be called "search"."""
        if record.subject == record.tool or record.detector in NAMING_NOBODY:
            return False
        return self._name(dict.fromkeys(self._dimensions, record.subject), 0.0)

    def subject(self, subject: str, tool: str, owners: Whose) -> str:
        """A covered finding's subject, which other runs may share, goes only if it is one of the finding's values."""
        is_value = subject != tool and any(
            digest_of(name, subject) in owners for name in {*self._dimensions, *PERSONAL}
        )
        return ERASED if is_value else subject

    def finding(self, finding: FindingRecord) -> FindingRecord:
        """If it is covered: without its run, and any words that may name it. What it counts for stays."""
        if not self.cover_any(owners := whose_finding(finding)):
            return finding
        finding = replace(without_run(finding), whose=owners)
        if finding.detector in NAMING_NOBODY:
            return finding
        return replace(without_words(finding), subject=self.subject(finding.subject, finding.tool, owners))

    def command(self, order: Command) -> Command:
        """Without its reason, if it is aimed at an erased session or run. It stays in force."""
        if not self._name({"session": order.session, TRACE: order.trace_id}, order.time):
            return order
        return replace(order, session=order.session and stand_in("session", order.session), reason=ERASED)

    def signal(self, signal: Signal) -> Signal:
        covered = self._name({TRACE: signal.trace_id}, signal.time)
        return replace(signal, reason=ERASED) if covered else signal

    def silence(self, silence: Silence, hide: Callable[[str, str], str] = stand_in) -> Silence:
        """Without its reasons, if it names an erased value. With stand-ins it stays in force."""

        def pattern(label: str, value: str) -> str:
            name = label.removeprefix(DIMENSION_LABEL)
            return hide(name, value) if name != label and self._name({name: value}, silence.time) else value

        match = {
            label: pattern(label, values) if isinstance(values, str) else [pattern(label, each) for each in values]
            for label, values in silence.match.items()
        }
        if match == silence.match:
            return silence
        return replace(silence, match=match, reason=ERASED, end_reason=silence.end_reason and ERASED)


def silenced_values(silence: Silence) -> Iterator[tuple[str, str]]:
    """Each dimension and value in its match."""
    for label, values in silence.match.items():
        if label.startswith(DIMENSION_LABEL):
            for value in [values] if isinstance(values, str) else values:
                yield label.removeprefix(DIMENSION_LABEL), value
