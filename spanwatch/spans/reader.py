"""Turns a span from any source into a Step.

Spans of one agent differ in few ways, so nearly all the work is done once and remembered: a Plan for each set of
attribute names, and a template for each set of labels. A span then costs two look-ups, a copy and a few fillers.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from spanwatch.content.messages.formats import Prompt
from spanwatch.content.messages.message import ChatMessage
from spanwatch.content.results.own_phrases import NO_PHRASES, Phrases
from spanwatch.content.results.reduction import reduce_result
from spanwatch.content.values import MAX_LABEL, Attributes, Decode, Event, Memo, Undecoded, label, number, parse
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Step
from spanwatch.spans import handoffs, template
from spanwatch.spans.calls import Calls, digests
from spanwatch.spans.dialects.oddities import Oddities
from spanwatch.spans.dialects.table import Dialect, unwrappers
from spanwatch.spans.extractors import Extractor, Extractors, bounded
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.messages.attributes import Conversations
from spanwatch.spans.messages.exchanges import Exchanges
from spanwatch.spans.messages.stamp import stamped_dialogue
from spanwatch.spans.unread import FACTS, Unread, lacking
from spanwatch.spans.usage import Filler, Usage
from spanwatch.spans.vocabulary import EVALUATION, MAX_NAMED, Plan, Vocabulary
from spanwatch.spans.wrappers import ToolCall

_SPAN_ID = re.compile(r"[0-9a-f]{16}").fullmatch
_CUT_IN_ERROR = re.compile(
    r"reason\W{1,4}max_output_tokens|LengthFinishReason|MaxTokensReached|length limit was reached"
)
_VERDICTS = {"pass": 1.0, "passed": 1.0, "true": 1.0, "correct": 1.0}
_VERDICTS |= {"fail": 0.0, "failed": 0.0, "false": 0.0, "incorrect": 0.0}


class Shape(Struct):
    plan: Plan
    template: Step
    fillers: list[Filler]
    calls: Calls | None = None
    conversations: Conversations | None = None
    unread: Unread | None = None


class SpanContent(Struct):
    """The content of a span that has been read. Nothing is parsed until it is asked for."""

    shape: Shape
    decode: Decode
    attributes: Attributes
    events: Sequence[Event]
    status: str | None
    dropped: int

    def messages(self) -> tuple[Iterator[Prompt], Iterator[list[ChatMessage]]] | None:
        conversations = self.shape.conversations
        return conversations.messages(self.attributes, self.events, self.dropped) if conversations else None

    def tool_call(self) -> ToolCall | None:
        return self.shape.calls.whole(self.attributes) if self.shape.calls else None

    def error(self) -> str | None:
        return _error_message(self.shape, self.decode, self.attributes, self.status) or None


# Is shown each span's content, together with its finished Step.
Tap = Callable[[Step, SpanContent], None]


class Reader:
    """`decode` gives the Value of an attribute as the source holds it. Names may be text or UTF-8 bytes."""

    def __init__(
        self,
        mapping: Mapping,
        extractors: Iterable[Extractor],
        decode: Decode,
        phrases: Phrases = NO_PHRASES,
        undecoded: Undecoded | None = None,
    ) -> None:
        self._phrases = phrases
        self.extractors = Extractors(extractors)
        self._extracts = bool(self.extractors.all)
        self._decode, self._undecoded = decode, undecoded or decode
        self._vocabulary = vocabulary = Vocabulary(mapping)
        self._usage = Usage(decode)
        self._plans_by_set: Memo[frozenset[str], Plan] = Memo(lambda present: Plan(vocabulary, present), 500_000)
        self._plans: Memo[str, Plan] = Memo(lambda names: self._plans_by_set[vocabulary.relevant(names.split("\0"))])
        self._shapes: Memo[tuple[Plan, str, Any, tuple[Any, ...]], Shape] = Memo(self._shape, 8_000_000)
        # Room for a value of each of 100,000 open runs.
        self._run_ids: Memo[Any, str] = Memo(self._run_id, 16_000_000)
        self._labels: Memo[Any, str] = Memo(lambda raw: label(decode(raw)), 16_000_000)

    def shape(self, scope: str, name: str | bytes, attributes: Attributes) -> Shape:
        plan = self._plans["\0".join(attributes)]
        return self._shapes[plan, scope, name, plan.labels(attributes)]

    def read(
        self,
        scope: str,
        name: str | bytes,
        attributes: Attributes,
        events: Sequence[Event],
        error: str | None,
        root: bool = False,
        dropped: int = 0,
    ) -> Step:
        """A Step without ids or times. May add to `attributes`.

        `error` is the status message of a failed span, `root` says that it has no parent, and `dropped` is the number
        of attributes that its SDK left out.
        """
        scores = self._lift(events, attributes) if events else None
        names = "\0".join(attributes)
        plan = self._plans[names]
        shape = self._shapes[plan, scope, name, plan.labels(attributes)]
        step: Step = shape.template.__copy__()  # type: ignore[attr-defined]
        if error is not None and stamps.VERSION not in plan.present:
            step.failed = True  # so that the result is read as a failure's
        for fill in shape.fillers:
            fill(step, attributes)
        if shape.conversations is not None:
            step.dialogue = shape.conversations.read(step, attributes, events, root, dropped)
        if (error is not None or step.failed) and stamps.VERSION not in plan.present:
            self._fail(step, shape, attributes, error)
        if shape.unread is not None:
            step.unread = shape.unread.among(names, attributes)
        if scores:
            step.scores = dict(list((scores | (step.scores or {})).items())[:MAX_NAMED])
        if self._extracts and step.kind != "other" and stamps.VERSION not in plan.present:
            values = {key: self._decode(attributes[key]) for key in attributes}
            self.extractors.apply(step, shape.calls.read(attributes) if shape.calls else ToolCall(), values)
        return step

    def content(
        self,
        scope: str,
        name: str | bytes,
        attributes: Attributes,
        events: Sequence[Event],
        error: str | None,
        dropped: int,
    ) -> SpanContent:
        """For a span that `read` has been given."""
        if stamps.RECORDED in attributes:
            attributes = {key: attributes[key] for key in attributes if key != stamps.VERSION}
        return SpanContent(self.shape(scope, name, attributes), self._decode, attributes, events, error, dropped)

    def resource(self, attributes: Attributes) -> tuple[str, dict[str, str] | None]:
        """The agent's name and the dimensions that a resource gives its spans."""
        plan = self._plans["\0".join(attributes)]
        names = (self._labels[attributes[key]] for key in (stamps.AGENT, "service.name") if key in attributes)
        dimensions = {name: value for name, key in plan.dimensions if (value := self._labels[attributes[key]])}
        return next(filter(None, names), "unknown_service"), dimensions or None

    def _lift(self, events: Iterable[Event], attributes: Attributes) -> dict[str, float]:
        """Copies what the tables want from events among the attributes, and returns the evaluations' scores."""
        wanted, scores = self._vocabulary.events, {}
        for event in events:
            name = event.name
            if name in wanted:
                own = event.attributes
                for attribute, key in wanted[name]:
                    if attribute in own:
                        attributes[key] = own[attribute]
            elif name == EVALUATION + "result":
                scores.update(self._evaluation(event.attributes))
        return scores

    def _fail(self, step: Step, shape: Shape, attributes: Attributes, status: str | None) -> None:
        message = _error_message(shape, self._decode, attributes, status)
        step.paused = step.paused or bool(status and template.PAUSING_ERROR(status[:200]))
        step.failed, step.empty = not step.paused, False
        if step.paused:
            step.result = None
        elif step.kind == "model":
            step.truncated = step.truncated or bool(_CUT_IN_ERROR.search(f"{step.error_type} {message[:2000]}"))
        elif step.result is None and shape.calls and _tells_apart(message):
            arguments = shape.calls.read(attributes).arguments
            step.result = reduce_result(message, True, arguments, self._phrases)

    def _shape(self, key: tuple[Plan, str, Any, tuple[Any, ...]]) -> Shape:
        plan, scope, name, values = key
        labels = {key: label(self._decode(raw)) for key, raw in zip(plan.label_keys, values, strict=True)}
        name = label(name.decode(errors="replace") if isinstance(name, bytes) else name)
        step = template.build(self._vocabulary, plan, scope, name, labels)
        shape = Shape(plan, step, list(self._fillers(plan, step)))
        reduced = stamps.VERSION in plan.present
        dialects = [] if reduced else plan.dialects(scope)
        if step.kind in ("model", "embedding", "agent", "workflow", "step"):
            shape.fillers += self._usage.fillers(plan, step, dialects)
        if reduced:
            self._add_stamp_readers(shape)
        else:
            self._add_content_readers(shape, dialects)
        return shape

    def _add_stamp_readers(self, shape: Shape) -> None:
        kind = shape.template.kind
        if kind in ("tool", "retrieval", "handoff"):
            shape.fillers.append(digests(self._decode, shape.plan))
        elif kind == "model" and stamps.DIALOGUE in shape.plan.present:
            shape.fillers.append(stamped_dialogue(self._decode))

    def _add_content_readers(self, shape: Shape, dialects: list[Dialect]) -> None:
        plan, step = shape.plan, shape.template
        if step.kind == "model":
            exchanges = Exchanges(dialects, self._vocabulary.final_tools, self._phrases)
            shape.conversations = Conversations(self._decode, self._undecoded, plan, step, exchanges) or None
        elif step.kind in ("tool", "retrieval", "handoff"):
            calls = Calls(self._decode, plan, step.name, unwrappers(dialects), self._phrases)
            if step.kind != "handoff":
                shape.calls = calls
                if calls.has_content or step.paused:
                    shape.fillers.append(calls.fill)
            shape.fillers += handoffs.fillers(self._decode, plan, step, calls)
        if facts := lacking(step.kind, step.name, plan):
            shape.unread = Unread(self._decode, self._vocabulary.known, facts)
        shape.fillers += Oddities(self._decode, self._phrases).fillers(step)

    def _fillers(self, plan: Plan, step: Step) -> Iterator[Filler]:
        """Those that are the same for every kind."""
        decode, run_ids, labels = self._decode, self._run_ids, self._labels
        id_key = plan.first({"model": "response_id", "embedding": "response_id"}.get(step.kind, "tool_call_id"))

        def run_id(step: Step, attributes: Attributes) -> None:
            step.run_id = run_ids[attributes[stamps.RUN_ID]]

        def call_id(step: Step, attributes: Attributes) -> None:
            value = decode(attributes[id_key])
            step.call_id = value[:MAX_LABEL] if type(value) is str else label(value)

        def dimension(step: Step, attributes: Attributes) -> None:
            found = {}
            for name, key in plan.dimensions:
                if value := labels[attributes[key]]:
                    found[name] = value
            step.dimensions = found or None

        def scores(step: Step, attributes: Attributes) -> None:
            named = [(name, _score(decode(attributes[key]))) for name, key in plan.scores]
            found = {name: score for name, score in named if score is not None}
            step.scores = found | self._evaluation(attributes) or None

        def features(step: Step, attributes: Attributes) -> None:
            with suppress(ValueError, AttributeError):
                step.features = bounded(parse(decode(attributes[stamps.FEATURES]))) or None

        def stated_unread(step: Step, attributes: Attributes) -> None:
            if isinstance(stated := parse(decode(attributes[stamps.UNREAD])), dict):
                step.unread = {fact: label(stated[fact]) for fact in FACTS if fact in stated}

        if stamps.UNREAD in plan.present:
            yield stated_unread
        if stamps.RUN_ID in plan.present:
            yield run_id
        if id_key and step.kind in ("model", "embedding", "tool"):
            yield call_id
        if plan.dimensions:
            yield dimension
        if plan.scores or EVALUATION + "name" in plan.present:
            yield scores
        if stamps.FEATURES in plan.present:
            yield features
        if plan.first("cost_usd") and step.kind != "other":
            yield self._usage.cost(plan.first("cost_usd"))

    def _run_id(self, raw: Any) -> str:
        text = label(self._decode(raw)).lower()
        return text if _SPAN_ID(text) else ""

    def _evaluation(self, attributes: Attributes) -> dict[str, float]:
        name, value, verdict = (
            self._decode(attributes[key]) if (key := EVALUATION + part) in attributes else None
            for part in ("name", "score.value", "score.label")
        )
        score = _score(verdict if value is None else value)
        return {label(name): score} if name and score is not None else {}


def _error_message(shape: Shape, decode: Decode, attributes: Attributes, status: str | None) -> str:
    key = shape.plan.first("error_message") or (shape.calls.error_key if shape.calls else "")
    stated = decode(attributes[key]) if key else None
    return stated if isinstance(stated, str) and stated not in ("", "true", "false") else status or ""


def _tells_apart(message: str) -> bool:
    """A bare class of error, or a redacted one, would make different failures look like a repeat."""
    return " " in message.strip() and "redacted" not in message.lower()


def _score(value: object) -> float | None:
    return _VERDICTS.get(str(value).lower(), number(value, -1e9, 1e9))
