"""Flags the runs that have drawn a finding, and tells whoever may hold their content."""

import asyncio
import secrets
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from spanwatch.control.kills import SIGNAL_SECONDS
from spanwatch.control.signals import BACKLOG, MOST_SIGNALS
from spanwatch.records import AnyRecord, FindingRecord
from spanwatch.spans.recording.flag import Flag

FlagQueue = asyncio.Queue[Flag | None]
_EVERYONE = ""


class Flags:
    """A flag is no signal: shadow mode, a spare and the fuse do not hold it back."""

    def __init__(self, clock: Callable[[], float], on_flag: Callable[[Flag], None]) -> None:
        self.by_trace: OrderedDict[str, list[Flag]] = OrderedDict()
        self.touched: set[str] = set()  # the traces whose flags have changed since a host last saved them
        self._clock, self._on_flag = clock, on_flag
        self._queues: defaultdict[str, set[FlagQueue]] = defaultdict(set)  # by a service's name or a trace's id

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
        earlier = self.by_trace.get(trace_id)
        salt = earlier[0].salt if earlier else secrets.token_hex(16)
        return Flag(trace_id, run_id, finding.agent, salt, self._clock() + SIGNAL_SECONDS)

    def hear(self, flag: Flag) -> bool:
        """Returns whether it is new."""
        if flag.expires <= self._clock() or any(one.key == flag.key for one in self.by_trace.get(flag.trace_id, ())):
            return False
        self.by_trace[flag.trace_id] = [*self.by_trace.pop(flag.trace_id, ()), flag]
        self.touched.add(flag.trace_id)
        if len(self.by_trace) > MOST_SIGNALS:
            self.touched.add(self.by_trace.popitem(last=False)[0])
        self._on_flag(flag)
        names = (_EVERYONE, flag.agent, flag.trace_id) if flag.agent else self._queues
        for queue in {queue for name in names for queue in self._queues.get(name, ())}:
            if queue.qsize() <= BACKLOG:
                queue.put_nowait(flag if queue.qsize() < BACKLOG else None)
        return True

    def expire(self) -> None:
        now = self._clock()
        while self.by_trace and next(iter(self.by_trace.values()))[-1].expires <= now:
            self.touched.add(self.by_trace.popitem(last=False)[0])

    def matching(self, services: Collection[str], traces: Collection[str]) -> list[Flag]:
        """With no filter, all. A flag that names no agent may be for any service."""
        if traces and not services:
            return [flag for trace_id in traces for flag in self.by_trace.get(trace_id, ())]
        flags = (flag for flags in self.by_trace.values() for flag in flags)
        return [flag for flag in flags if not services or flag.agent in ("", *services) or flag.trace_id in traces]

    @contextmanager
    def listen(self, services: Collection[str], traces: Collection[str]) -> Iterator[FlagQueue]:
        """A queue of the new flags that may match. None ends it."""
        names = {*services, *traces} or {_EVERYONE}
        queue: FlagQueue = asyncio.Queue()
        for name in names:
            self._queues[name].add(queue)
        try:
            yield queue
        finally:
            for name in names:
                self._queues[name].remove(queue)
                if not self._queues[name]:
                    del self._queues[name]
