"""What detectors, reports and the console know of a run."""

from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Struct

from spanwatch.detectors.finding import Action
from spanwatch.prices import PriceRatios
from spanwatch.protocol.step import Allowance, Kind

if TYPE_CHECKING:
    from spanwatch.detectors.base import FleetDetector

Status = Literal["open", "finished", "idle"]
VERSIONS = ("prompt_version", "agent_version")


class Timings(Struct, array_like=True, frozen=True, gc=False):
    """The times of summed calls: each number of seconds, to within 1%, with how many calls took it."""

    seconds: tuple[tuple[float, int], ...]
    first_token_seconds: tuple[tuple[float, int], ...]


class Call(Struct, array_like=True, frozen=True, gc=False):
    """A model, embedding, tool or retrieval call, counted once however many spans told of it.

    Deep in a very long run, one Call sums `count` calls of the same name. `count` is 0 for usage that only
    an agent's span reported.
    """

    kind: Kind
    name: str
    start: float
    end: float
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None
    failed: int = 0
    empty: int = 0
    truncated: int = 0
    first_token_seconds: float | None = None
    count: int = 1
    inferred: bool = False  # a tool call with no span, known from a prompt; its duration is unknown
    timings: Timings | None = None  # where it sums several calls
    cache_write_tokens: int = 0
    caller: int = 0  # equal for the calls that one agent makes under one span
    result_size: int | None = None  # characters
    fingerprint: int = 0  # equal for calls of a tool with the same arguments and the same result; 0 if unknown

    def durations(self) -> list[float]:
        """The seconds of each call that it stands for, where they are known."""
        if self.timings:
            return _spelled_out(self.timings.seconds)
        return [self.end - self.start] if self.count == 1 and not self.inferred else []

    def first_token_times(self) -> list[float]:
        if self.timings:
            return _spelled_out(self.timings.first_token_seconds)
        return [] if self.first_token_seconds is None else [self.first_token_seconds]


def _spelled_out(counted: tuple[tuple[float, int], ...]) -> list[float]:
    return [seconds for seconds, calls in counted for _ in range(calls)]


class Totals(Struct, array_like=True, gc=False):
    """Sums over a run's calls."""

    llm_calls: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    empty_results: int = 0
    truncated_calls: int = 0
    input_tokens: int = 0  # includes cached ones
    cached_input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float | None = None  # None while no call could be priced
    unpriced_calls: int = 0
    uncounted_calls: int = 0  # model calls that answered, and stated neither tokens nor a cost

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def left_out_calls(self) -> int:
        """Those that the cost leaves out."""
        return self.unpriced_calls + self.uncounted_calls

    @property
    def steps(self) -> int:
        return self.llm_calls + self.tool_calls


class Summary(Struct, array_like=True, gc=False):
    """A run at one moment. Of two summaries of a run, the one with the higher `revision` holds."""

    trace_id: str
    run_id: str
    agent: str
    name: str  # of its root span
    status: Status  # "finished" after its root, "idle" after silence; a late span opens it again
    revision: int
    start: float  # the agent's clock
    end: float
    last_arrival: float  # ours
    failed: bool  # its root span failed
    totals: Totals
    dimensions: dict[str, str]
    actions: dict[str, Action]  # each detector's strongest finding
    killed: bool  # a kill signal went out, and was neither withdrawn nor too late
    calls: list[Call]  # in order of start; they add up to `totals`. Empty while the run is open
    spans: int = 0
    dropped_attributes: int = 0
    first_arrival: float = 0.0  # tells an idle run from its fresh start after the engine has let it go
    kill_revision: int = 0  # decides between equal revisions: a kill can change with no new span
    price_ratios: dict[str, PriceRatios] | None = None  # by model. None without `calls`, or if unknown
    kill_state: str = ""  # where its latest kill stands, as far as the engine knows, such as "signalled" or "ignored"
    faults: tuple[str, ...] = ()  # a `fault` for each tool or model that failed it or gave it nothing


def only(dimensions: dict[str, str], names: tuple[str, ...]) -> dict[str, str]:
    return {name: dimensions[name] for name in names if name in dimensions} if dimensions else {}


def fault(how: Literal["failed", "empty"], name: str) -> str:
    return f"{how} {name}"


class Run(Protocol):
    """A run in progress, with the step at hand already counted."""

    trace_id: str
    run_id: str
    agent: str
    status: Status
    start: float  # the agent's clock
    end: float
    first_arrival: float  # ours
    last_arrival: float
    now: float  # ours, at this hook
    failed: bool  # its root span failed
    totals: Totals
    dimensions: dict[str, str]
    allowance: Allowance | None

    @property
    def rooted(self) -> bool:
        """Its root span has come."""

    @property
    def seconds(self) -> float:
        """How long it has taken up to its latest span: `end - start`, unless the agent's clock has jumped."""

    @property
    def killed(self) -> bool:
        """A kill signal has gone out, and has been neither withdrawn nor too late."""

    @property
    def actions(self) -> dict[str, Action]:
        """Each detector's strongest action so far, after policy, whether or not its signal went out."""

    def firm_totals(self) -> Totals:
        """The totals without the calls that may yet prove to be duplicates."""

    def calls(self) -> list[Call]:
        """The calls so far, in order of start. It builds the list, so it is for `on_close`, not for each step."""

    def report(self, detector: "type[FleetDetector]", subject: str, value: object) -> None:
        """Send a small JSON-like value to `on_report` of that fleet detector's instance for `subject`."""

    def published(self, detector: "type[FleetDetector]", subject: str = "") -> Any:
        """What that fleet detector's instance for `subject` last published, or None."""


class Fleet(Protocol):
    """The runs that share an agent and a subject."""

    agent: str  # "" for a detector that spans agents
    subject: str
    now: float  # our clock, at this hook
    trace_id: str  # the run behind this hook; "" in a timer

    @property
    def versions(self) -> dict[str, str]:
        """That run's `agent_version` and `prompt_version`, where it has them."""

    @property
    def detectors(self) -> tuple[str, ...]:
        """The names of the run detectors that are switched on."""

    def publish(self, value: object) -> None:
        """Make a small JSON-like value known to runs on every worker. It costs a Kafka record: do it sparingly."""
