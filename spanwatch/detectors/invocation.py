"""A call of a tool, as the detectors that look for repeats see it."""

from msgspec import Struct

from spanwatch.detectors.purposes import Verb, verb_of
from spanwatch.protocol.step import Content, Step

SLOW_SECONDS = 10.0


class Invocation(Struct, array_like=True, gc=False):
    """From its span, or from a prompt."""

    tool: str
    arguments: Content | None
    result: Content | None
    failed: bool = False
    seconds: float = 0.0
    actor: str = ""  # each named agent's calls are its own
    retrieval: bool = False

    def waits(self) -> bool:
        """It lets time pass, or says that a job is still going."""
        if (self.arguments and self.arguments.pending) or verb_of(self.tool) == "waits":
            return True
        result = None if self.failed else self.result
        return result is not None and (result.pending or (result.empty and self.seconds >= SLOW_SECONDS))

    def verb(self) -> Verb:
        if self.arguments and self.arguments.writes:
            return "acts"
        return "searches" if self.retrieval else verb_of(self.tool)


def invocation_of(step: Step) -> Invocation:
    seconds, retrieval = step.end - step.start, step.kind == "retrieval"
    return Invocation(step.name, step.arguments, step.result, step.failed, seconds, step.actor, retrieval)
