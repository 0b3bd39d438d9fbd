"""A recorded run as people read it: one conversation, with each message once."""

from typing import Literal

from msgspec import Struct

# A "gap" has no text. It stands where messages were left out to keep the recording within its size.
Speaker = Literal["system", "user", "model", "call", "result", "gap"]


class RecordedMessage(Struct):
    role: Speaker
    text: str | None  # of a call, its arguments; None where the spans do not say
    span_id: str  # of the tool's span for a call or a result that has one, else of the model call that told of it
    time: float  # Unix seconds on the agent's clock
    actor: str = ""  # the sub-agent, where the span says
    tool: str = ""
    call: int | None = None  # of a result: the place of its call among the messages
    failed: bool = False  # the text is then the error
    cut: bool = False  # the recorder kept only the start of the text
    truncated: bool = False  # the model's output hit its limit
    earlier: bool = False  # it is known only from the history in a prompt, such as an earlier turn of the session
    asked_in: str = ""  # of a call: the span of the model call that asked for it


class Transcript(Struct):
    trace_id: str
    run_id: str
    agent: str
    messages: list[RecordedMessage]
    judge_reason: str = ""
