"""Turns a span from any source into a Step.

Spans of one agent differ in few ways, so nearly all the work is done once and remembered: a Plan for each set of
attribute names, and a template for each set of labels. A span then costs two look-ups, a copy and a few fillers.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Struct

from spanwatch.content.messages.formats import Prompt
from spanwatch.content.messages.message import ChatMessage
from spanwatch.content.results.reduction import reduce_result
from spanwatch.content.values import MAX_LABEL, Attributes, Memo, label, number
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Step
from spanwatch.spans import template
from spanwatch.spans.calls import call_fillers, call_of
from spanwatch.spans.dialects.oddities import odd_fillers
from spanwatch.spans.extractors import Extractors
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.messages.attributes import Messages, message_fillers
from spanwatch.spans.messages.exchanges import Exchanges
from spanwatch.spans.own_phrases import GivenPhrases, as_phrases
from spanwatch.spans.span import Filler, Shape, Source, Span
from spanwatch.spans.stamped import stamp_fillers
from spanwatch.spans.unread import unread_fillers
from spanwatch.spans.usage import read_cost, request_fillers, usage_fillers
from spanwatch.spans.vocabulary import EVALUATION, MAX_NAMED, Plan, Vocabulary
from spanwatch.spans.wrappers import ToolCall

_CUT_IN_ERROR = re.compile(
    r"reason\W{1,4}max_output_tokens|LengthFinishReason|MaxTokensReached|length limit was reached"
)
_VERDICTS = {"pass": 1.0, "passed": 1.0, "true": 1.0, "correct": 1.0}
_VERDICTS |= {"fail": 0.0, "failed": 0.0, "false": 0.0, "incorrect": 0.0}


class SpanContent(Struct):
    """The content of a span that has been read. Nothing is parsed until it is asked for."""

    span: Span

    def messages(self) -> tuple[Iterator[Prompt], Iterator[list[ChatMessage]]] | None:
        """Each form in which it has its prompt, and each in which it has its output."""
        messages = Messages(self.span)
        return (messages.prompts(), messages.outputs()) if message_fillers(self.span.shape) else None

    def tool_call(self) -> ToolCall | None:
        shape = self.span.shape
        has_call = shape.template.kind in ("tool", "retrieval") and stamps.VERSION not in shape.plan.present
        return call_of(self.span) if has_call else None

    def error(self) -> str | None:
        stated = self.span.fact("error_message")
        return stated if isinstance(stated, str) and stated not in ("", "true", "false") else self.span.error or None


# Is shown each span's content, together with its finished Step.
Tap = Callable[[Step, SpanContent], None]


class Reader:
    def __init__(self, mapping: Mapping | None, extractors: Extractors, phrases: GivenPhrases) -> None:
        self._extractors = extractors
        self._phrases = as_phrases(phrases)
        self._vocabulary = vocabulary = Vocabulary(mapping or Mapping())
        plans_by_set: Memo[frozenset[str], Plan] = Memo(lambda present: Plan(vocabulary, present), 500_000)
        self._plans: Memo[str, Plan] = Memo(lambda names: plans_by_set[vocabulary.relevant(names.split("\0"))])
        self._shapes: Memo[tuple[Plan, Source, str, Any, tuple[Any, ...]], Shape] = Memo(self._new_shape, 8_000_000)

    def shape(self, span: Span) -> Shape:
        span.names = "\0".join(span.attributes)
        plan = self._plans[span.names]
        span.shape = self._shapes[plan, span.source, span.scope, span.name, plan.labels(span.attributes)]
        return span.shape

    def read(self, span: Span) -> Step:
        """A Step without ids or times. May add to the span's attributes."""
        scores = self._lift_events(span) if span.events else None
        shape = self.shape(span)
        step: Step = shape.template.__copy__()  # type: ignore[attr-defined]
        has_content = stamps.VERSION not in shape.plan.present
        if span.error is not None and has_content:
            step.failed = True  # so that the result is read as a failure's
        for fill in shape.fillers:
            fill(step, span)
        if scores:
            step.scores = dict(list((scores | (step.scores or {})).items())[:MAX_NAMED])
        if has_content and (span.error is not None or step.failed):
            self._fail(step, SpanContent(span))
        if self._extractors.all and has_content and step.kind != "other":
            values = {key: span.value(key) for key in span.attributes}
            self._extractors.apply(step, SpanContent(span).tool_call() or ToolCall(), values)
        return step

    def content(self, span: Span) -> SpanContent:
        """For a span that `read` has been given."""
        if stamps.RECORDED in span.attributes:
            span.attributes = {key: span.attributes[key] for key in span.attributes if key != stamps.VERSION}
            self.shape(span)
        return SpanContent(span)

    def resource(self, source: Source, attributes: Attributes) -> tuple[str, dict[str, str] | None]:
        """The agent's name and the dimensions that a resource gives its spans."""
        names = (source.labels[attributes[key]] for key in (stamps.AGENT, "service.name") if key in attributes)
        dimensions = _dimensions(self._plans["\0".join(attributes)], source, attributes)
        return next(filter(None, names), "unknown_service"), dimensions

    def _lift_events(self, span: Span) -> dict[str, float]:
        """Copies what the tables want from events among the attributes, and returns the evaluations' scores."""
        wanted, scores = self._vocabulary.events, {}
        for event in span.events or ():
            name = event.name
            if name in wanted:
                own = event.attributes
                for attribute, key in wanted[name]:
                    if attribute in own:
                        span.attributes[key] = own[attribute]
            elif name == EVALUATION + "result":
                scores.update(_evaluation(Span(span.source, span.scope, name, event.attributes)))
        return scores

    def _fail(self, step: Step, content: SpanContent) -> None:
        status, message = content.span.error, content.error() or ""
        step.paused = step.paused or bool(status and template.PAUSING_ERROR(status[:200]))
        step.failed, step.empty = not step.paused, False
        if step.paused:
            step.result = None
        elif step.kind == "model":
            step.truncated = step.truncated or bool(_CUT_IN_ERROR.search(f"{step.error_type} {message[:2000]}"))
        elif step.result is None and _tells_apart(message) and (call := content.tool_call()):
            step.result = reduce_result(message, True, call.arguments, self._phrases)

    def _new_shape(self, key: tuple[Plan, Source, str, Any, tuple[Any, ...]]) -> Shape:
        plan, source, scope, name, values = key
        labels = {key: label(source.decode(raw)) for key, raw in zip(plan.label_keys, values, strict=True)}
        name = label(name.decode(errors="replace") if isinstance(name, bytes) else name)
        dialects = [] if stamps.VERSION in plan.present else plan.dialects(scope)
        wrappers = list(dict.fromkeys(unwrap for dialect in dialects for unwrap in dialect.unwrap))
        exchanges = Exchanges(self._vocabulary.is_final, self._phrases, dialects, wrappers)
        shape = Shape(plan, template.build(self._vocabulary, plan, scope, name, labels), dict(plan.best), exchanges)
        shape.fillers += self._fillers(shape)
        return shape

    def _fillers(self, shape: Shape) -> Iterator[Filler]:
        plan, keys, kind = shape.plan, shape.keys, shape.template.kind
        keys["id"] = keys["tool_call_id" if kind == "tool" else "response_id"]
        if keys["id"] and kind in ("model", "embedding", "tool"):
            yield _read_call_id
        if stamps.RUN_ID in plan.present:
            yield _read_run_id
        if plan.dimensions:
            yield _read_dimensions
        if plan.scores or EVALUATION + "name" in plan.present:
            yield _read_scores
        if keys["cost_usd"] and kind != "other":
            yield read_cost
        if kind in ("model", "embedding", "agent", "workflow", "step"):
            yield from usage_fillers(shape)
        yield from stamp_fillers(shape)
        if stamps.VERSION in plan.present:
            return
        if kind == "model":
            yield from (*request_fillers(shape), *message_fillers(shape))
        elif kind in ("tool", "retrieval", "handoff"):
            yield from call_fillers(shape)
        yield from (*odd_fillers(shape.template), *unread_fillers(shape, self._vocabulary.known))


def _read_call_id(step: Step, span: Span) -> None:
    value = span.fact("id")
    step.call_id = value[:MAX_LABEL] if type(value) is str else label(value)


def _read_run_id(step: Step, span: Span) -> None:
    step.run_id = span.source.run_ids[span.attributes[stamps.RUN_ID]]


def _read_dimensions(step: Step, span: Span) -> None:
    step.dimensions = _dimensions(span.shape.plan, span.source, span.attributes)


def _dimensions(plan: Plan, source: Source, attributes: Attributes) -> dict[str, str] | None:
    found = {}
    for name, key in plan.dimensions:
        if value := source.labels[attributes[key]]:
            found[name] = value
    return found or None


def _read_scores(step: Step, span: Span) -> None:
    named = [(name, _score(span.value(key))) for name, key in span.shape.plan.scores]
    step.scores = {name: score for name, score in named if score is not None} | _evaluation(span) or None


def _evaluation(span: Span) -> dict[str, float]:
    name, value, verdict = (span.value(EVALUATION + part) for part in ("name", "score.value", "score.label"))
    score = _score(verdict if value is None else value)
    return {label(name): score} if name and score is not None else {}


def _tells_apart(message: str) -> bool:
    """A bare class of error, or a redacted one, would make different failures look like a repeat."""
    return " " in message.strip() and "redacted" not in message.lower()


def _score(value: object) -> float | None:
    return _VERDICTS.get(str(value).lower(), number(value, -1e9, 1e9))
