"""A span, reduced to what detection needs. It holds no prompt and no result.

These types are stored as arrays, so a new field goes at the end, with a default.
"""

from typing import Literal

from msgspec import Struct

Kind = Literal[
    "workflow",
    "agent",
    "step",
    "model",
    "embedding",
    "tool",
    "retrieval",
    "handoff",
    "approval",
    "guardrail",
    "sandbox",
    "evaluation",
    "other",
]
Finish = Literal["", "stop", "tool_calls", "length", "filter", "error"]
# A model's call may also hand over to another agent, only give the answer, or be rejected before any tool has run.
ExchangeKind = Literal["tool", "handoff", "answer", "rejected"]
# How a reply that calls no tool leaves the task. "" if it calls one, or was not captured.
Ending = Literal["", "answers", "blank", "announces", "writes_call", "gives_up"]
Feature = bool | int | float | str

SELF_HOSTED = "self-hosted"
# The tokens are among the input's and the output's. Each has the attribute that the agent library sends it in.
UNITS = {
    "input_audio_tokens": "gen_ai.usage.audio.input_tokens",
    "cached_audio_tokens": "gen_ai.usage.audio.cache_read.input_tokens",
    "output_audio_tokens": "gen_ai.usage.audio.output_tokens",
    "input_image_tokens": "gen_ai.usage.image.input_tokens",
    "cached_image_tokens": "gen_ai.usage.image.cache_read.input_tokens",
    "output_image_tokens": "gen_ai.usage.image.output_tokens",
    "web_searches": "gen_ai.usage.server_tool_use.web_search_requests",
}


class Content(Struct, array_like=True, frozen=True, gc=False):
    """What is kept of a tool's arguments or result. Equal fingerprints mean equal text, in any process."""

    size: int
    exact: int
    masked: int  # the fingerprint once ids, times and durations are masked; in arguments, every digit too
    empty: bool = False
    failed: bool = False  # the body itself reports a failure
    pending: bool = False  # a job is still going, or the failure is a passing one; in arguments, the call sleeps
    cut: bool = False  # truncated or malformed
    sketch: bytes = b""  # unused: it keeps its place in stored arrays
    writes: bool = False  # the arguments hold a statement that changes a database
    # The fingerprint of what matters, or 0 if it is unknown. In a result it also leaves out scores, the order of a
    # list, attempt counters and a quoted query. In arguments it leaves out only attempt counters and descriptions.
    gist: int = 0
    status: bool = False  # the result has a status, a state, a stage or the like, whatever its value
    listing: bool = False  # the result is a list with something in it, bare or in an envelope
    refused: bool = False  # the failure is a refusal, such as a denied permission
    missing: bool = False  # the failure says that the thing asked for does not exist
    settled: bool = False  # the result has a status, and each one says plainly that all is done or well
    lone: bool = False  # unused, as `sketch` is
    core: int = 0  # the fingerprint of a list's items without what surrounds them, or of a short result without digits


class Exchange(Struct, array_like=True, frozen=True, gc=False):
    """A tool call and its result, as a model's prompt tells of them."""

    tool: str
    call_id: str
    arguments: Content | None
    result: Content | None
    failed: bool = False
    turns_ago: int = 0  # 0 for the turn just before this model call
    kind: ExchangeKind = "tool"


class AnswerCheck(Struct, array_like=True, frozen=True, gc=False):
    """What is kept of an answer that may have come after an empty, a failed or a cut result."""

    admits: bool  # it says that nothing was found
    unsupported: int | None = None  # its specifics that are not in its prompt; None if the two were not compared
    quotes: bool = False  # some specific of it is in its prompt


class Dialogue(Struct, array_like=True, frozen=True, gc=False):
    """What is kept of a model call's messages."""

    reply: int | None = None  # the fingerprint of its output: text and tool calls, without their ids
    requests: tuple[int, ...] = ()  # the fingerprint of each tool call in its output: the name and the arguments' gist
    # The fingerprint of what the prompt shows besides history and tool results: the instructions, the task, and what
    # follows the model's last reply. Times and step counters are masked. None if any of it is unknown.
    observation: int | None = None
    exchanges: tuple[Exchange, ...] = ()  # oldest first
    after_user: bool = False  # a message from the user follows the model's last reply
    position: int = 0  # the number of messages before that reply, which tells a new turn from a retry
    # The calls in its output, without results. A gateway gives them where the provider keeps the history, since the
    # next prompt may then hold results alone. Those come as exchanges with no arguments, and the same call ids.
    asked: tuple[Exchange, ...] = ()
    answer: AnswerCheck | None = None  # None if the output is no answer, or follows results that were good and whole
    ending: Ending = ""
    tool: str = ""  # the last one that its output calls
    continues: bool = False  # the prompt asks for the rest of the model's last reply


class Allowance(Struct, array_like=True, frozen=True, gc=False):
    """The budget that an agent gave one run."""

    usd: float | None = None
    tokens: int | None = None
    steps: int | None = None
    seconds: float | None = None


class Step(Struct, array_like=True, omit_defaults=True, gc=False):
    """One span of an agent. `None` always means unknown, never zero or empty."""

    trace_id: str
    span_id: str
    parent_id: str  # "" for a trace's root
    agent: str  # the stamped name, else service.name
    kind: Kind
    name: str  # of the tool, model or sub-agent; else of the span
    start: float  # Unix seconds on the agent's clock
    end: float
    arrival: float  # Unix seconds on ours
    source: str = ""  # the instrumentation scope
    dialect: str = ""
    run_id: str = ""  # stamped by the agent library: the id of the run's own root span
    call_id: str = ""  # a model's response id, or a tool call's id
    failed: bool = False  # by status or by body; a pause or a cancellation is no failure

    input_tokens: int | None = None  # includes cache reads and writes
    output_tokens: int | None = None
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    finish: Finish = ""
    provider: str = ""
    cost_usd: float | None = None  # as the span states it; the engine prices it before detectors see it

    arguments: Content | None = None  # None when absent or redacted
    result: Content | None = None  # of a failed call with no result: its error message
    empty: bool = False  # returned nothing, and did not fail
    truncated: bool = False  # a model's output hit its limit, whatever `finish` says

    max_tokens: int | None = None
    prompt_size: int | None = None  # characters sent to a model; a Chinese, Japanese or Korean one counts 2.5
    first_token_seconds: float | None = None
    error_type: str = ""
    paused: bool = False  # an approval, an interrupt or a cancellation
    final: bool = False  # a tool that only hands over the agent's answer
    redacted: bool = False
    actor: str = ""  # the sub-agent that made the call, where the span says
    dropped_attributes: int = 0
    dimensions: dict[str, str] | None = None  # session, user, tenant, task_type, outcome, ...
    scores: dict[str, float] | None = None  # evaluations, by name
    features: dict[str, Feature] | None = None  # from users' extractors
    allowance: Allowance | None = None
    killed: bool = False  # the agent library ended this span because of a kill
    model: str = ""  # on an agent, workflow or step that reports usage: the model that it names
    dialogue: Dialogue | None = None  # on a model call whose span has its messages
    inferred: bool = False  # a tool call with no span, which the engine took from a model's prompt
    refusal: tuple[str, str] | None = None  # the cause and the reason, if the agent refused to start this run
    server: str = ""  # where a model call went: a public host's name, or SELF_HOSTED
    cache_write_1h_tokens: int = 0  # those of `cache_write_tokens` that are kept for an hour
    running_sum: bool = False  # its tokens are its tool loop's so far; detectors are shown the call's own
    whole_turn: bool = False  # a tool's span that also holds the model call which asked for it
    service_tier: str = ""  # such as "priority", "fast", "flex" or "batch"
    units: dict[str, int] | None = None  # counts that have prices of their own, by the names in UNITS
    unread: dict[str, str] | None = None  # by a key of the mapping: an attribute that seems to hold it, and is not read

    @property
    def since(self) -> float:
        """When it began, by our clock or by the agent's, whichever is earlier: a span may be held up on its way."""
        return min(self.arrival - (self.end - self.start), self.start)
