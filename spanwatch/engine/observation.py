"""What a run, a person's verdict or the judge tells a fleet detector, in a form that can travel between workers."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec
from msgspec import Raw, Struct

from spanwatch.control.records import Judgement
from spanwatch.detectors.finding import Verdict
from spanwatch.detectors.plugin import Plugin
from spanwatch.detectors.run import VERSIONS, Summary, only
from spanwatch.engine.context import Context
from spanwatch.protocol.step import Step

REPORT_BYTES = 64 * 1024

_encode = msgspec.msgpack.Encoder().encode
_DECODERS: dict[str, Callable[[Raw], Any]] = {  # by hook
    "on_step": msgspec.msgpack.Decoder(Step).decode,
    "on_close": msgspec.msgpack.Decoder(Summary).decode,
    "on_report": msgspec.msgpack.decode,
    "on_verdict": msgspec.msgpack.Decoder(Verdict).decode,
}


class Origin(Protocol):
    """The run, and the moment in it, that an observation comes from."""

    trace_id: str
    span_id: str | None
    now: float
    dimensions: dict[str, str]

    @property
    def since(self) -> float:
        """When the run began."""


# Fleet detector, agent, subject, the hook to call, and its argument.
Observe = Callable[[str, str, str, str, Any, Origin], None]


class Observation(Struct, array_like=True, gc=False):
    # The host that carries it fills in `offset`, `number` and `nth`, so that it can drop repeats.
    offset: int  # of the input that gave rise to it
    number: int  # its place among that input's observations
    detector: str
    agent: str
    subject: str
    hook: str
    trace_id: str
    span_id: str | None
    now: float
    value: Raw
    nth: int = 0  # its place among those of them with the same trace, detector and subject
    began: float | None = None  # of its run, where that is known
    dimensions: dict[str, str] = {}  # only its run's versions

    @property
    def since(self) -> float:
        return self.now if self.began is None else self.began

    @classmethod
    def of(cls, detector: str, agent: str, subject: str, hook: str, value: Any, origin: Origin) -> "Observation":
        data = _encode(value)
        if len(data) + len(subject) > REPORT_BYTES:
            raise ValueError(f"a report may take {REPORT_BYTES // 1024} KiB at most")
        moment = origin.trace_id, origin.span_id, origin.now
        versions = only(origin.dimensions, VERSIONS)
        return cls(0, 0, detector, agent, subject, hook, *moment, Raw(data), began=origin.since, dimensions=versions)

    def argument(self) -> Any:
        return _DECODERS[self.hook](self.value)


def observations_of(record: Verdict | Judgement, context: Context) -> list[Observation]:
    """A verdict goes to the fleet detectors that go by its detector's name, and a score to those that follow scores."""
    plugins = context.fleet_plugins.values()
    told: list[tuple[Plugin, str, str, object]]
    if isinstance(record, Verdict):
        named = (plugin for plugin in plugins if plugin.name == record.detector and plugin.hook("on_verdict"))
        told = [(plugin, plugin.cls._verdict_subject(record), "on_verdict", record) for plugin in named]
    else:
        following = (plugin for plugin in plugins if plugin.cls._follows_scores)
        told = [(plugin, name, "on_report", score) for plugin in following for name, score in record.scores.items()]
    return [
        Observation(
            offset=0,
            number=0,
            detector=plugin.key,
            agent=record.agent if plugin.cls.per_agent else "",
            subject=subject,
            hook=hook,
            trace_id=record.trace_id,
            span_id=None,
            now=record.time,
            value=Raw(_encode(value)),
        )
        for plugin, subject, hook, value in told
    ]
