"""Takes in what the server says, whether it comes by the stream, by server-sent events or from Kafka."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from spanwatch.agent.transport.holdings import Holdings
from spanwatch.agent.transport.outage import Outage
from spanwatch.agent.transport.refusals import RefusalList

if TYPE_CHECKING:
    from spanwatch.agent.transport.recording import AgentRecorder


@dataclass
class Listener:
    """Only the stream can say what is held. The other ways hear of this service's runs, or once shared, of all."""

    service: str
    holdings: Holdings
    hear: Callable[[bytes], None]  # a signal
    outage: Outage
    recorder: "AgentRecorder | None"  # hears the flags
    on_progress: Callable[[], None]  # the stream has acknowledged messages, or has ended
    refusals: RefusalList = field(default_factory=RefusalList)
    informed: bool = False  # the refusal list has come, or the first try to get it has failed
    connected: bool = False
    _hears_shared: bool = False

    @property
    def is_ready(self) -> bool:
        return self.connected and (self._hears_shared or not self.holdings.shared)

    def caught_up(self, hears_shared: bool) -> None:
        self.connected, self._hears_shared = True, hears_shared
        self.outage.worked("signals")

    def adopt(self, refusals: RefusalList) -> None:
        """Once the list is whole. The transport goes on changing it."""
        self.refusals, self.informed = refusals, True

    def update(self, refusals: RefusalList, changes: bytes) -> None:
        refusals.update(changes)
        if refusals.lease:  # the lease comes last
            self.adopt(refusals)
