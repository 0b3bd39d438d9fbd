"""Users' extractors: stateless functions that see a span's content and keep a few small features of it."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from spanwatch.content.values import Value, label, parse
from spanwatch.protocol.step import Feature, Kind, Step
from spanwatch.spans.vocabulary import MAX_NAMED
from spanwatch.spans.wrappers import ToolCall


class SpanView(Struct, frozen=True):
    """What an extractor sees. `arguments` and `result` are unwrapped, parsed if they are JSON, and None if unknown."""

    kind: Kind
    name: str
    arguments: Any = None
    result: Any = None
    failed: bool = False
    attributes: Mapping[str, Value] = MappingProxyType({})  # booleans, arrays and maps as JSON text


# Returns features by name, or one feature that takes the function's name, or None.
Extractor = Callable[[SpanView], Mapping[str, Feature | None] | Feature | None]


class Extractors:
    def __init__(self, extractors: Iterable[Extractor], on_error: Callable[[str], None] = lambda name: None) -> None:
        self.all = [(getattr(one, "__name__", type(one).__name__), one) for one in dict.fromkeys(extractors)]
        self._on_error = on_error  # hears only the extractor's name, because an error's text may hold content

    def apply(self, step: Step, call: ToolCall, attributes: dict[str, Value]) -> None:
        arguments, result = parse(call.arguments), parse(call.result)
        view = SpanView(step.kind, step.name, arguments, result, step.failed, MappingProxyType(attributes))
        found: dict[str, Feature] = {}
        for name, extractor in self.all:
            try:
                features = extractor(view)
                found |= bounded(features if isinstance(features, Mapping) else {name: features})
            except Exception:
                self._on_error(name)
        step.features = dict(islice(found.items(), MAX_NAMED)) or None


def bounded(features: Mapping[str, object]) -> dict[str, Feature]:
    """The features, cut to size. Raises ValueError for a value that cannot be one."""
    return {label(name): _feature(value) for name, value in islice(features.items(), MAX_NAMED) if value is not None}


def _feature(value: object) -> Feature:
    match value:
        case bool():
            return value
        case str():
            return str.__str__(label(value))
        case int() if -(2**63) <= value < 2**64:
            return int(value)
        case float() if math.isfinite(value):
            return float(value)
    raise ValueError("a feature is a boolean, a finite number or a short text")
