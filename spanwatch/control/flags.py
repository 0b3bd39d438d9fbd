"""Flags the runs that have drawn a finding, and tells whoever may hold their content."""

import secrets
from collections.abc import Callable, Collection, Iterable

from spanwatch.common.formats import Format
from spanwatch.common.maps import Index, SavedMap
from spanwatch.control.erasures import digest_of
from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.listeners import Audience, address, is_wanted
from spanwatch.control.records import AnyRecord, FindingRecord
from spanwatch.protocol.flag import Flag
from spanwatch.protocol.stream import MOST_SIGNALS

FLAGS: Format[list[Flag]] = Format("a trace's flags", list[Flag])


class Flags:
    """A flag is no signal: shadow mode, a spare and the fuse do not hold it back."""

    def __init__(self, clock: Callable[[], float], on_flag: Callable[[Flag], None]) -> None:
        self.by_trace: SavedMap[str, list[Flag]] = SavedMap(
            FLAGS.pack, FLAGS.unpack, MOST_SIGNALS, expires=lambda flags: flags[-1].expires, on_drop=self._forget
        )
        self.audience = Audience()
        self._clock, self._on_flag = clock, on_flag
        self._by_address: Index[str, object, Flag] = Index()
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
        self.by_trace.put(flag.trace_id, [*self.by_trace.get(flag.trace_id, ()), flag])
        self._by_address.add(address(flag), flag.key, flag)
        if flag.session:
            self._latest_of_session[flag.session] = flag
        self._on_flag(flag)
        self.audience.tell(flag)
        return True

    def expire(self) -> None:
        self.by_trace.expire(self._clock())

    def _forget(self, trace_id: str, flags: list[Flag]) -> None:
        for flag in flags:
            if self._latest_of_session.get(flag.session) is flag:
                del self._latest_of_session[flag.session]
            self._by_address.remove(address(flag), flag.key)

    def addressed_to(self, id: str) -> list[Flag]:
        """Those for one run, or for a whole trace."""
        return self._by_address.of(id)

    def matching(self, services: Collection[str], traces: Collection[str]) -> list[Flag]:
        if traces and not services:
            return [flag for trace_id in traces for flag in self.by_trace.get(trace_id, ())]
        return [flag for flags in self.by_trace.values() for flag in flags if is_wanted(flag, services, traces)]
