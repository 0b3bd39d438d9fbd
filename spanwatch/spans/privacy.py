"""Reduces a span inside the agent, so that its content never leaves the process.

Nothing is copied from the span. It is read into a Step, and the Step is written out as attributes.
"""

import re
from collections.abc import Iterable
from collections.abc import Mapping as AnyMapping
from typing import TYPE_CHECKING, Any, NamedTuple

from spanwatch.content.values import Value, label, to_json
from spanwatch.protocol import stamps
from spanwatch.protocol.step import UNITS, Feature, Kind, Step
from spanwatch.spans.extractors import Extractor, Extractors
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.own_phrases import GivenPhrases
from spanwatch.spans.reader import Reader, Tap
from spanwatch.spans.span import Source, Span

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

_OPERATIONS = {
    "model": "chat",
    "embedding": "embeddings",
    "tool": "execute_tool",
    "agent": "invoke_agent",
    "workflow": "invoke_workflow",
    "retrieval": "retrieval",
}
_NAME_KEYS = {
    "model": "gen_ai.request.model",
    "embedding": "gen_ai.request.model",
    "tool": "gen_ai.tool.name",
    "workflow": "gen_ai.workflow.name",
}
_FIELD_KEYS = {
    "run_id": stamps.RUN_ID,
    "agent": stamps.AGENT,
    "dialect": stamps.DIALECT,
    "prompt_size": stamps.PROMPT_SIZE,
    "model": "gen_ai.request.model",
    "provider": "gen_ai.provider.name",
    "server": "server.address",
    "service_tier": "gen_ai.response.service_tier",
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cost_usd": "gen_ai.usage.cost",
    "finish": "gen_ai.response.finish_reason",
    "max_tokens": "gen_ai.request.max_tokens",
    "first_token_seconds": "gen_ai.response.time_to_first_chunk",
    "error_type": "error.type",
    "actor": "gen_ai.agent.name",
}
# Some instrumentors set their attributes only when a span ends.
_MODEL_AT_START = re.compile(
    r"(chat|generate_content|text_completion) \S+$|(Azure)?Chat(?!Prompt|Message|Agent)[A-Z]\w+$|[\w.]+\.chat$"
    r"|\w+Model\.generate(_stream)?$|ai\.\w+\.do(Generate|Stream)$|anthropic\.messages\.(create|stream)$"
).match


class _Event(NamedTuple):
    name: str
    attributes: dict[str, Any]


class Redactor:
    def __init__(
        self, mapping: Mapping | None = None, extractors: Iterable[Extractor] = (), phrases: GivenPhrases = None
    ) -> None:
        self._reader = Reader(mapping, Extractors(extractors), phrases)

    def reduce(self, span: "ReadableSpan", tap: Tap | None = None) -> tuple[str, dict[str, Feature]] | None:
        """The name and attributes to send in place of the span's own, or None if it is not to be sent."""
        scope = label(span.instrumentation_scope.name) if span.instrumentation_scope else ""
        if scope == stamps.FINDINGS_SCOPE:
            return None
        events = [_Event(event.name, _hashable(event.attributes)) for event in span.events]
        error = None if span.status.is_ok else str(_decode(span.status.description or ""))
        own = Span(_SDK, scope, span.name, _hashable(span.attributes), events, error)
        own.root, own.dropped = span.parent is None, span.dropped_attributes
        step = self._reader.read(own)
        reduced = step.name, step_attributes(step)
        if tap:
            tap(step, self._reader.content(own))
        return reduced

    def resource(self, attributes: AnyMapping[str, Any]) -> dict[str, str]:
        """The resource's attributes to send: the agent's name and its dimensions."""
        agent, dimensions = self._reader.resource(_SDK, _hashable(attributes))
        return {"service.name": agent} | _prefixed(stamps.DIMENSION_PREFIX, dimensions)

    def kind_at_start(self, name: str, attributes: AnyMapping[str, Any] | None) -> Kind:
        """The kind of a span that has only just started, and may have nothing but a name."""
        kind = self._reader.shape(Span(_SDK, "", name, _hashable(attributes))).template.kind
        return "model" if kind == "other" and _MODEL_AT_START(name) else kind


def _hashable(attributes: AnyMapping[str, Any] | None) -> dict[str, Any]:
    pairs = attributes.items() if attributes else ()
    return {key: value if type(value) in (str, int, float) else _decode(value) for key, value in pairs}


def _decode(value: Any) -> Value:
    if value is None or type(value) is int or type(value) is float:
        return value
    if isinstance(value, str):  # it may be of a subclass, or have half a surrogate pair
        return value if type(value) is str and value.isascii() else value.encode(errors="replace").decode()
    try:
        return value.decode(errors="replace") if isinstance(value, bytes) else to_json(value)
    except (ValueError, RecursionError, OverflowError):
        return None


_SDK = Source(_decode)


def _prefixed(prefix: str, values: dict[str, Any] | None) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()} if values else {}


def step_attributes(step: Step) -> dict[str, Feature]:
    """The attributes of a span that is read back as this Step."""
    found: dict[str, Feature] = {stamps.VERSION: stamps.CURRENT_VERSION, stamps.KIND: step.kind}
    for field, key in _FIELD_KEYS.items():
        value = getattr(step, field)
        if value is not None and value != "":
            found[key] = value
    optional = {
        "gen_ai.operation.name": _OPERATIONS.get(step.kind),
        _NAME_KEYS.get(step.kind, stamps.NAME): step.name,
        "gen_ai.tool.call.id" if step.kind == "tool" else "gen_ai.response.id": step.call_id,
        "gen_ai.usage.cache_read.input_tokens": step.cached_input_tokens,
        "gen_ai.usage.cache_write.input_tokens": step.cache_write_tokens,
        "gen_ai.usage.cache_creation.ephemeral_1h_input_tokens": step.cache_write_1h_tokens,
        stamps.FLAGS: " ".join([flag for flag in stamps.FLAG_NAMES if getattr(step, flag)]),
        stamps.KILLED: step.killed,
        stamps.ARGUMENTS: step.arguments and to_json(step.arguments),
        stamps.RESULT: step.result and to_json(step.result),
        stamps.DIALOGUE: step.dialogue and to_json(step.dialogue),
        stamps.UNREAD: step.unread and to_json(step.unread),
        stamps.FEATURES: step.features and to_json(step.features),
    }
    found |= {key: value for key, value in optional.items() if value}
    if step.units:
        found |= {UNITS[unit]: amount for unit, amount in step.units.items()}
    if step.refusal:
        found[stamps.REFUSAL], found[stamps.REFUSAL_REASON] = step.refusal
    if step.allowance:
        limits = ((key, getattr(step.allowance, field)) for field, key in stamps.BUDGET.items())
        found |= {key: limit for key, limit in limits if limit is not None}
    return found | _prefixed(stamps.DIMENSION_PREFIX, step.dimensions) | _prefixed(stamps.SCORE_PREFIX, step.scores)
