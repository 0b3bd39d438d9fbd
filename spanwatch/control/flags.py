"""Flags the runs that have drawn a finding, and tells whoever may hold their content."""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable

from spanwatch.control.erasures import digest_of
from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.listeners import Audience, address
from spanwatch.control.records import AnyRecord, FindingRecord
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.stream import MOST_SIGNALS


class Flags:
    """A flag is no signal: shadow mode, a spare and the fuse do not hold it back."""

    def __init__(self, clock: Callable[[], float], on_flag: Callable[[Flag], None]) -> None:
        self.by_trace: OrderedDict[str, list[Flag]] = OrderedDict()
        self.touched: set[str] = set()  # the traces whose flags have changed since a host last saved them
        self.audience = Audience()
        self._clock, self._on_flag = clock, on_flag
        self._by_address: dict[str, list[Flag]] = {}
        self._latest_of_session: dict[str, Flag] = {}

    def raise_for(self, records: Iterable[AnyRecord]) -> list[Flag]:
        """Flag the runs that these findings are about. Returns the flags that are new."""
        raised = []
        for finding in records:
            if isinstance(finding, FindingRecord) and finding.scope == "run" and finding.action != "record":
                flag = self._flag_for(finding)
                if self.hear(flag):
                    raised.append(flag)
        return raised

    def _flag_for(self, finding: FindingRecord) -> Flag:
        trace_id = finding.trace_id or ""
        # An operator may kill a trace before any of its runs is known.
        run_id = finding.run_id if finding.agent or finding.run_id else None
        session = digest_of("session", name) if (name := finding.dimensions.get("session")) else ""
        earlier = self.by_trace.get(trace_id, [self._latest_of_session.get(session)])[0]
        salt = earlier.salt if earlier else secrets.token_hex(16)
        return Flag(trace_id, run_id, finding.agent, salt, self._clock() + SIGNAL_SECONDS, session)

    def hear(self, flag: Flag) -> bool:
        """Returns whether it is new."""
        if flag.expires <= self._clock() or any(one.key == flag.key for one in self.by_trace.get(flag.trace_id, ())):
            return False
        self.by_trace[flag.trace_id] = [*self.by_trace.pop(flag.trace_id, ()), flag]
        self.touched.add(flag.trace_id)
        self._by_address.setdefault(address(flag), []).append(flag)
        if flag.session:
            self._latest_of_session[flag.session] = flag
        if len(self.by_trace) > MOST_SIGNALS:
            self._forget_oldest()
        self._on_flag(flag)
        self.audience.tell(flag)
        return True

    def expire(self) -> None:
        now = self._clock()
        while self.by_trace and next(iter(self.by_trace.values()))[-1].expires <= now:
            self._forget_oldest()

    def _forget_oldest(self) -> None:
        trace_id, flags = self.by_trace.popitem(last=False)
        self.touched.add(trace_id)
        for flag in flags:
            if self._latest_of_session.get(flag.session) is flag:
                del self._latest_of_session[flag.session]
            self._by_address[address(flag)].remove(flag)
            if not self._by_address[address(flag)]:
                del self._by_address[address(flag)]

    def addressed_to(self, id: str) -> list[Flag]:
        """Those for one run, or for a whole trace."""
        return self._by_address.get(id, [])

    def matching(self, services: Collection[str], traces: Collection[str]) -> list[Flag]:
        """With no filter, all. A flag that names no agent may be for any service."""
        if traces and not services:
            return [flag for trace_id in traces for flag in self.by_trace.get(trace_id, ())]
        flags = (flag for flags in self.by_trace.values() for flag in flags)
        return [flag for flag in flags if not services or flag.agent in ("", *services) or flag.trace_id in traces]
