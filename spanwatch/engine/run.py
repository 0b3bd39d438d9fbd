"""One run's state, and the form in which it is saved."""

from typing import Any, cast

import msgspec
from cramjam import snappy
from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from spanwatch.control.kills import Kill, Reason, transition
from spanwatch.detectors.base import FleetDetector
from spanwatch.detectors.finding import STRENGTH, Action
from spanwatch.detectors.run import Call, Status, Summary, Totals, fault
from spanwatch.engine.context import Context
from spanwatch.engine.ledger.ledger import Ledger, SavedLedger
from spanwatch.engine.ledger.merge import CALL_KINDS
from spanwatch.engine.observation import Observe
from spanwatch.prices import PriceRatios
from spanwatch.protocol.step import Allowance, Step

REAL_KINDS = frozenset({"model", "tool", "agent"})
AFTER_ANY_CALL = 1e11  # seconds
CLOCK_SLACK = 1.0  # a child may seem to end this long after its root
JUMP_SECONDS = 600.0  # spans that claim this much more time than we saw pass are from a clock that has jumped
DIMENSIONS = 32
FAULTS = 32
EMPTY_WEIGHT = 5


class SavedRun(Struct, array_like=True, gc=False):
    """The part of a run that is saved as it stands."""

    trace_id: str
    run_id: str
    agent: str
    start: float
    end: float
    first_arrival: float
    last_arrival: float
    began: float  # its start, estimated on our clock
    name: str = ""
    status: Status = "open"
    spans: int = 0
    dropped_attributes: int = 0
    named_at: float | None = None  # the start of the step that gave it its agent
    root_end: float | None = None
    failed: bool = False
    real: bool = False  # it has a model, tool or agent span
    learned: bool = False  # fleet detectors have heard that it closed
    judged: bool = False  # the safeguards have counted it, as healthy or as one that drew a kill
    reported_until: float = 0.0  # the calls that had ended by then went out with an earlier close
    dimensions: dict[str, str] = {}
    allowance: Allowance | None = None
    reported: dict[str, Action] | None = None  # by detector and subject
    withheld: list[str] | None = None  # the findings whose signal has yet to go out
    kill: Kill | None = None  # the latest
    wake: dict[str, float] | None = None  # each detector's next timer
    earlier_kills: tuple[Kill, ...] = ()
    kill_revision: int = 0  # counts the changes of its kills
    faults: tuple[str, ...] = ()  # as a summary's
    timing: int = 0  # the context's, when `wake` was set
    true_arrival: float = 0.0  # of its last span, while `last_arrival` is moved past an outage


_encode = msgspec.msgpack.Encoder().encode
_decode_run = msgspec.msgpack.Decoder(tuple[SavedRun, Raw]).decode
_decode_body = msgspec.msgpack.Decoder(tuple[SavedLedger, Raw]).decode  # a run's ledger and its detectors
_NO_DETECTORS = Raw(_encode(None))
_FACTS = len(SavedRun.__struct_fields__)


class RunState(SavedRun, eq=False):
    """What detectors know as `Run`. The stage fills in the fields below, which are not saved."""

    key: str = ""
    context: Context = cast(Any, None)
    observe: Observe = cast(Any, None)
    ledger: Ledger = cast(Any, None)  # None while it is packed
    totals: Totals = cast(Any, None)
    detectors: dict[str, Any] | None = None  # made at the first step that is more than a link
    now: float = 0.0
    span_id: str | None = None  # of the step at hand
    slot: int = 0  # in the timer wheel
    packed: bytes = b""  # in place of the ledger and the detectors, as they are saved
    going_as: str | None = None  # the agent among whose runs in progress it is counted
    counted: int = 0  # its weight, as the stage last reckoned it
    said_at: dict[str, float] | None = None  # by detector and subject, when alerts last heard of its finding

    @property
    def rooted(self) -> bool:
        """Work that goes on after the root has ended, as behind an HTTP 202, is still the run."""
        return self.root_end is not None and self.end <= self.root_end + CLOCK_SLACK

    @property
    def is_untimed(self) -> bool:
        return self.detectors is not None and self.timing != self.context.timing

    @property
    def heard(self) -> float:
        return self.true_arrival or self.last_arrival

    @property
    def seconds(self) -> float:
        claimed, watched = self.end - self.start, self.heard - self.began
        jumped = claimed > watched + JUMP_SECONDS and self.heard > self.first_arrival and self.context.live
        return watched if jumped else claimed

    @property
    def since(self) -> float:
        """As a step's."""
        return min(self.began, self.start)

    @property
    def killed(self) -> bool:
        return self.kill is not None and any(kill.holds for kill in self.kills)

    @property
    def kills(self) -> tuple[Kill, ...]:
        return (*self.earlier_kills, self.kill) if self.kill else self.earlier_kills

    def move_kill(self, kill: Kill, event: Reason) -> bool:
        """Returns whether the event changes where the kill stands."""
        before, kill.reason = kill.reason, transition(kill.reason, event).reason
        if kill.reason == before:
            return False
        self.kill_revision += 1
        if kill.reason == "withdrawn":
            self.allow_another_kill()
        return True

    def allow_another_kill(self) -> None:
        """Each detector that had called for a kill gets a new signal if it calls for one again."""
        asked = [key for key, action in (self.reported or {}).items() if action == "kill"]
        self.withheld = list(dict.fromkeys([*(self.withheld or ()), *asked]))

    def move_timers(self, seconds: float) -> None:
        """To its detectors, its last span came that much later."""
        self.last_arrival += seconds
        self.now += seconds
        if self.wake:
            self.wake = {detector: when + seconds for detector, when in self.wake.items()}

    def forget_outages(self) -> None:
        self.move_timers(self.heard - self.last_arrival)
        self.true_arrival = 0.0

    def firm_totals(self) -> Totals:
        self.unpack()
        return self.ledger.firm_totals()

    def calls(self) -> list[Call]:
        self.unpack()
        return self.ledger.calls()

    def report(self, detector: type[FleetDetector], subject: str, value: object) -> None:
        self.observe(detector.name, self.agent if detector.per_agent else "", subject, "on_report", value, self)

    def published(self, detector: type[FleetDetector], subject: str = "") -> Any:
        return self.context.published.get((detector.name, self.agent if detector.per_agent else "", subject))

    def add(self, step: Step, is_root: bool) -> None:
        """Take in all of a step but its call, which is the ledger's."""
        self.spans += 1
        self.span_id = step.span_id
        if step.arrival > self.last_arrival:
            self.last_arrival = self.now = step.arrival
        if step.end > self.end:
            self.end = step.end
        if step.dimensions and step.dimensions != self.dimensions:
            self._add_dimensions(step.dimensions, is_root)
        if step.allowance:
            self.allowance = step.allowance
        if step.dropped_attributes:
            self.dropped_attributes += step.dropped_attributes
        if self.named_at is None or step.start < self.named_at:
            self._add_early(step)
        if not self.real and step.kind in REAL_KINDS:
            self.real = True
        if is_root and (self.root_end is None or step.end >= self.root_end):
            self.root_end, self.name, self.failed = step.end, step.name, step.failed

    def add_fault(self, step: Step) -> None:
        """The step failed, or came back empty."""
        name = fault("failed" if step.failed else "empty", step.name)
        if step.kind in CALL_KINDS and not (step.killed or name in self.faults or len(self.faults) >= FAULTS):
            self.faults = tuple(sorted((*self.faults, name)))

    def _add_early(self, step: Step) -> None:
        """The earliest call names the run, whichever arrives first: the spans around it may be a gateway's."""
        if step.start < self.start:
            self.start = step.start
        if step.kind != "other":
            rank = step.start if step.kind in CALL_KINDS else step.start + AFTER_ANY_CALL
            if self.named_at is None or rank < self.named_at:
                self.agent, self.named_at = step.agent, rank

    def _add_dimensions(self, dimensions: dict[str, str], is_root: bool) -> None:
        """The first value holds, so that a sub-agent does not rename the session, until the root has its say."""
        merged = self.dimensions | dimensions if is_root else dimensions | self.dimensions
        if len(merged) <= DIMENSIONS or not self.dimensions:
            self.dimensions = merged

    @property
    def actions(self) -> dict[str, Action]:
        actions: dict[str, Action] = {}
        for key, action in self.reported.items() if self.reported else ():
            detector = key.partition("/")[0]
            actions[detector] = max(action, actions.get(detector, "record"), key=STRENGTH.__getitem__)
        return actions

    def summary(self, with_calls: bool) -> Summary:
        return Summary(
            self.trace_id,
            self.run_id,
            self.agent,
            self.name,
            self.status,
            2 * self.spans + (self.status != "open"),  # the same after a replay, unlike a count of summaries
            self.start,
            self.end,
            self.heard,
            self.failed,
            replace(self.totals),
            self.dimensions,
            self.actions if self.reported else {},
            self.killed,
            self.calls() if with_calls else [],
            self.spans,
            self.dropped_attributes,
            self.first_arrival,
            kill_revision=self.kill_revision,
            price_ratios=self._price_ratios() if with_calls else None,
            kill_state=self.kill.reason if self.kill else "",
            faults=self.faults,
        )

    def _price_ratios(self) -> dict[str, PriceRatios]:
        return {step.name: ratios for step in self.ledger.models() if (ratios := self.context.prices.ratios(step))}

    def weight(self) -> int:
        """Its memory, in spans."""
        return EMPTY_WEIGHT + len(self.ledger.links)

    def dump(self) -> bytes:
        return _encode((astuple(self)[:_FACTS], Raw(self._body())))

    def _body(self) -> bytes:
        if self.packed:
            return bytes(snappy.decompress_raw(self.packed))
        detectors = _NO_DETECTORS if self.detectors is None else Raw(self.context.detector_states.dump(self.detectors))
        return _encode((self.ledger.dump(), detectors))

    def _load(self, body: bytes | Raw) -> None:
        ledger, detectors = _decode_body(body)
        self.ledger = Ledger.restore(ledger, self.context.prices.cost, self.totals)
        if detectors != _NO_DETECTORS:
            self.detectors = self.context.detector_states.restore(bytes(detectors))

    def pack(self) -> None:
        if self.detectors:
            self.packed = bytes(snappy.compress_raw(self._body()))
            self.ledger, self.detectors = cast(Any, None), {}

    def unpack(self) -> None:
        if self.packed:
            self._load(self._body())
            self.packed = b""

    @classmethod
    def restore(cls, saved: bytes, context: Context, observe: Observe) -> "RunState":
        facts, body = _decode_run(saved)
        run = cls(*astuple(facts))
        run.key, run.context, run.observe, run.now = run.trace_id + run.run_id, context, observe, run.last_arrival
        run._load(body)
        run.totals = run.ledger.totals if run.status == "open" else run.ledger.close(context.prices.cost)
        return run
