"""The classes that every detector extends, built in or a user's."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar, cast

from msgspec import Struct

from spanwatch.detectors.finding import Finding, Verdict
from spanwatch.detectors.run import Fleet, Run, Summary
from spanwatch.protocol.step import Kind, Step

HOUR, DAY, WEEK = 3600.0, 86_400.0, 604_800.0

T = TypeVar("T")
Found = Finding | list[Finding] | None


@dataclass(frozen=True)
class _State:
    initial: Any


def state(initial: T) -> T:
    """Mark a field as state: each instance starts from a copy of `initial`, and the field survives a crash."""
    return cast(T, _State(initial))


def _copier(value: Any) -> Callable[[], Any]:
    """Makes deep copies of the value. Most are as their type makes them, which is many times quicker."""
    with suppress(TypeError):
        if (type(value) in (list, dict, set) or isinstance(value, Struct)) and value == type(value)():
            return type(value)
    return partial(deepcopy, value)


class BaseDetector:
    """Annotated fields are settings, under `[detectors.NAME]`, unless their default is `state(...)`."""

    name: ClassVar[str]  # by default the class's name in snake case
    version: ClassVar[int] = 1  # raise it when saved state no longer fits: that state is then reset
    kinds: ClassVar[Collection[Kind] | None] = None  # the steps that it wants; by default all but "other"
    extractors: ClassVar[Collection[Callable[..., Any]]] = ()  # they run where content is, and fill Step.features
    state_fields: ClassVar[dict[str, Any]] = {}
    _mutable: ClassVar[tuple[tuple[str, Callable[[], Any]], ...]] = ()

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()
        own = {field: value.initial for field, value in vars(cls).items() if isinstance(value, _State)}
        for field, initial in own.items():
            setattr(cls, field, initial)
        cls.state_fields = cls.state_fields | own
        # Instances share immutable starting values through the class, so a new run costs next to nothing.
        cls._mutable = tuple(
            (field, _copier(initial)) for field, initial in cls.state_fields.items() if deepcopy(initial) is not initial
        )

    def __init__(self) -> None:
        for field, fresh in self._mutable:
            setattr(self, field, fresh())

    @classmethod
    def check_settings(cls) -> None:
        """Raise ValueError if the settings, which are attributes of `cls`, do not fit together."""


class Detector(BaseDetector):
    """Watches one run: each run gets its own instance. Override any of the hooks."""

    companions: ClassVar[Collection[type["FleetDetector"]]] = ()  # loaded with it, under its name and settings
    escalates: ClassVar[bool] = False  # report the actions that it skips, so that the order of spans changes no id
    fused: ClassVar[bool] = True  # the fuse may withhold its kills
    _dormant: ClassVar[bool] = False  # it wants a step only if that has scores, or its run an allowance
    _closes_last: ClassVar[bool] = False  # its `on_close` is called after all others, so that it knows their findings

    def on_step(self, run: Run, step: Step) -> Finding | None:
        """A step has arrived. Steps come once each, but in any order."""
        return None

    def on_update(self, run: Run, step: Step) -> Finding | None:
        """A second instrumentor has told of a call that `on_step` has seen, perhaps with more facts."""
        return None

    def on_close(self, run: Run) -> Finding | None:
        """The run has ended. If a late span opens it again, this is called again."""
        return None

    def timer(self, run: Run) -> float | None:
        """Seconds until `on_timer`, or None for never. Asked after the run's first step and after each timer."""
        return 10.0

    def on_timer(self, run: Run) -> Finding | None:
        """Time has passed in an open run."""
        return None

    @classmethod
    def _warns_of_kill(cls, finding: Finding) -> bool:
        """Whether a kill may follow this weaker finding."""
        return cls.escalates


class FleetDetector(BaseDetector):
    """Watches many runs: each agent and subject gets its own instance. Override any of the hooks."""

    per_agent: ClassVar[bool] = True  # False makes all agents share the instance of a subject
    dimension: ClassVar[str] = ""  # if its subjects are a dimension's values: erasing one then drops its instance
    timer_seconds: ClassVar[float] = 60.0
    resolve_after: ClassVar[float] = 900.0  # a finding that is not repeated for this long is resolved
    forget_after: ClassVar[float] = 35 * DAY  # an instance that hears nothing for this long is dropped
    _room: ClassVar[float] = 1  # how many times `limits.names` instances it may have
    _subject_evidence: ClassVar[str] = ""  # the evidence that has a verdict's subject, if its tool does not
    _follows_scores: ClassVar[bool] = False  # its `on_report` gets the judge's scores, each with its name for a subject

    @classmethod
    def _forget_after(cls, subject: str) -> float:
        return cls.forget_after

    def _timer_seconds(self, now: float) -> float:
        return self.timer_seconds

    @classmethod
    def _owner(cls, subject: str) -> dict[str, str]:
        """The dimension and the value that the instance for this subject is about, if any."""
        return {cls.dimension: subject} if cls.dimension and subject else {}

    def _dropped(self, fleet: Fleet) -> None:
        """The instance is erased or forgotten."""

    def _erase(self, digests: list[str]) -> bool:
        """Forget the values of dimensions that have these digests. Returns whether it knew any."""
        return False

    @classmethod
    def _verdict_subject(cls, verdict: Verdict) -> str:
        return str(verdict.evidence.get(cls._subject_evidence, "")) if cls._subject_evidence else verdict.tool

    @classmethod
    def step_subject(cls, run: Run, step: Step) -> str | None:
        """Which instance's `on_step` gets this step, or None for none."""
        return ""

    @classmethod
    def run_subject(cls, run: Run) -> str | None:
        """Which instance's `on_close` gets this run, or None for none."""
        return ""

    @classmethod
    def explain(cls, subject: str, published: Any) -> str:
        """What an instance has learned, in words for `spanwatch doctor`, given the value that it published."""
        return ""

    def on_step(self, fleet: Fleet, step: Step) -> Found:
        """A step of one of the runs has arrived."""
        return None

    def on_close(self, fleet: Fleet, run: Summary) -> Found:
        """One of the runs has ended. Each run comes once, without its `calls`."""
        return None

    def on_report(self, fleet: Fleet, value: Any) -> Found:
        """A run detector has called `run.report`."""
        return None

    def on_verdict(self, fleet: Fleet, verdict: Verdict) -> Found:
        """A person has judged one of this detector's findings. The instance's subject is the finding's `tool`."""
        return None

    def on_timer(self, fleet: Fleet) -> Found:
        """`timer_seconds` have passed."""
        return None
