"""A run's spans, as far as loops care. Checkpoints hold them as arrays, so a new field goes at the end."""

from msgspec import Struct

from spanwatch.detectors.builtin.purposes import Verb, verb_of
from spanwatch.protocol.step import Content, Dialogue, Finish, Kind, Step

MODEL, CALL, AGENT, HANDOFF = 1, 2, 3, 5
ROLES: dict[Kind, int] = {"model": MODEL, "tool": CALL, "retrieval": CALL, "agent": AGENT, "handoff": HANDOFF}
SLOW_SECONDS = 10.0
USD_PER_TOKEN = 10 / 4_000_000  # for a call that has no price


class Invocation(Struct, array_like=True, gc=False):
    tool: str
    arguments: Content | None
    result: Content | None
    failed: bool = False
    seconds: float = 0.0
    actor: str = ""  # each named agent's calls are its own
    retrieval: bool = False

    @classmethod
    def of(cls, step: Step) -> "Invocation":
        seconds = step.end - step.start
        return cls(step.name, step.arguments, step.result, step.failed, seconds, step.actor, step.kind == "retrieval")

    def waits(self) -> bool:
        """It lets time pass, or says that a job is still going."""
        if (self.arguments and self.arguments.pending) or verb_of(self.tool) == "waits":
            return True
        result = None if self.failed else self.result
        return result is not None and (result.pending or (result.empty and self.seconds >= SLOW_SECONDS))

    @property
    def verb(self) -> Verb:
        if self.arguments and self.arguments.writes:
            return "acts"
        return "searches" if self.retrieval else verb_of(self.tool)


class Event(Struct, array_like=True, gc=False):
    end: float
    start: float
    role: int
    span_id: str
    parent_id: str
    name: str = ""
    call: Invocation | None = None
    output_tokens: int | None = None
    input_tokens: int | None = None
    dialogue: Dialogue | None = None
    actor: str = ""
    finish: Finish = ""
    usd: float = 0.0
    again: bool = False  # another span tells of the same call


def event_of(step: Step, again: bool) -> Event | None:
    """None for the root, for a call that did not run, and for one of which a prompt tells better."""
    role = ROLES.get(step.kind)
    if role is None or step.inferred or step.whole_turn or step.paused or step.killed:
        return None
    event = Event(step.end, step.start, role, step.span_id, step.parent_id, step.name, again=again)
    if role == AGENT:
        return event if step.parent_id and step.span_id != step.run_id else None
    if role == MODEL:
        event.input_tokens, event.output_tokens, event.actor = step.input_tokens, step.output_tokens, step.actor
        event.dialogue, event.finish = (None, "error") if step.failed else (step.dialogue, step.finish)
    else:
        event.call = Invocation.of(step)
    tokens = (step.input_tokens or 0) + (step.output_tokens or 0)
    event.usd = tokens * USD_PER_TOKEN if step.cost_usd is None else step.cost_usd
    return event
