"""The form of a dialect, and shorthands for writing one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from spanwatch.protocol.step import Kind
from spanwatch.spans import wrappers
from spanwatch.spans.mapping import Mapping


@dataclass(frozen=True)
class Dialect:
    name: str
    mapping: Mapping
    scopes: tuple[str, ...] = ()  # its instrumentation scopes, with * for any text
    markers: tuple[str, ...] = ()  # attributes that only it writes
    unwrap: tuple[Callable[[wrappers.ToolCall], None], ...] = ()
    ignores: tuple[str, ...] = ()  # attributes that mean something else in this dialect
    traces_tools: bool = False  # each tool that runs has a span
    omits_null: bool = False  # its messages leave out a result that is null
    # Its input count leaves out the cache if it is in one of these attributes, or comes from one of these providers.
    cache_beside_keys: tuple[str, ...] = ()
    cache_beside_providers: tuple[str, ...] = ()
    running_sums_unless: tuple[str, ...] = ()  # without these attributes, a model span has its tool loop's sum so far
    maybe_calls: tuple[str, ...] = ()  # model spans that are also opened when a callback answers in the model's place

    def has_running_sums(self, present: frozenset[str]) -> bool:
        return bool(self.running_sums_unless) and present.isdisjoint(self.running_sums_unless)

    def leaves_out_cache(self, input_key: str, provider: str) -> bool:
        return input_key in self.cache_beside_keys or provider in self.cache_beside_providers


def unwrappers(dialects: Iterable[Dialect]) -> list[Callable[[wrappers.ToolCall], None]]:
    return list(dict.fromkeys(unwrap for dialect in dialects for unwrap in dialect.unwrap))


def kinds(**values: str) -> dict[str, Kind]:
    """From `model="chat completion"` to a table of those words."""
    return {word: kind for kind, words in values.items() for word in words.split()}  # type: ignore[misc]


def prefixed(prefix: str, endings: str) -> tuple[str, ...]:
    return tuple(prefix + ending for ending in endings.split())


def either(prefixes: str, endings: str) -> tuple[str, ...]:
    """Each ending under each prefix, and last of all bare."""
    return tuple(key for prefix in (*prefixes.split(), "") for key in prefixed(prefix, endings))


# The event in which the newer GenAI conventions put what is too large for attributes.
DETAILS = "gen_ai.client.inference.operation.details/"
