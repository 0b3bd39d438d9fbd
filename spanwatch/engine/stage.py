"""All that a host knows of the engine: it hands a stage its input, moves its clock, and drains its output."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from spanwatch.control.records import AnyRecord
from spanwatch.detectors.run import Summary
from spanwatch.engine.context import FleetKey
from spanwatch.engine.observation import Observation

Input = TypeVar("Input", contravariant=True)


class ClosedRun(NamedTuple):
    """A run as it closed. A late span opens it again, and then it closes once more."""

    summary: Summary
    reported_until: float  # the calls that had ended by then came with an earlier close; 0 at the first


class Output(Struct):
    records: list[AnyRecord] = []  # findings, signals and receipts
    closed: list[ClosedRun] = []
    # These two are filled only where the run stage and the fleet stage are apart.
    observations: list[Observation] = []
    published: dict[FleetKey, Any] = {}  # None withdraws a value

    @property
    def summaries(self) -> list[Summary]:
        return [run.summary for run in self.closed]

    def drain(self) -> "Output":
        """Move all that has gathered into a new Output."""
        drained = Output(self.records, self.closed, self.observations, self.published)
        self.records, self.closed, self.observations, self.published = [], [], [], {}
        return drained


class State(Protocol):
    """Items that a checkpoint saves, each under a key."""

    def changed(self) -> Iterable[Any]:
        """The keys that have changed since the last call."""

    def keys(self) -> Iterable[Any]: ...

    def dump(self, key: Any) -> bytes | None:
        """None if the item is gone."""

    def restore(self, key: Any, value: bytes) -> None: ...


class Stage(Protocol[Input]):
    """`Runs` takes steps, and `Fleets` observations. `Engine` is the two in one, and takes steps."""

    def take(self, batch: Iterable[Input]) -> None:
        """Take in the stream."""

    def hear(self, record: AnyRecord) -> None:
        """Take in what a person has said, such as an order or an erasure. Other records are passed over."""

    def advance(self, now: float) -> None:
        """Fire the timers that are due, and forget what has expired."""

    def excuse(self, since: float, until: float) -> None:
        """The host could not hear between these times. `since` is 0 at its start, and ahead if its clock went back."""

    def drain(self) -> Output:
        """The output since the last call."""

    def state(self) -> Mapping[str, State]:
        """What a checkpoint must save and restore, by name."""

    def needs_saving(self) -> bool:
        """Whether input should wait for a checkpoint."""

    def adopt_settings(self) -> None:
        """The context has been given new settings."""
