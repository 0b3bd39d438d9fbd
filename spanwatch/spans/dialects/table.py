"""The form of a dialect, and shorthands for writing one."""

from dataclasses import dataclass

from spanwatch.protocol.step import Kind
from spanwatch.spans import wrappers
from spanwatch.spans.mapping import Mapping


@dataclass(frozen=True, kw_only=True)
class Dialect(Mapping):
    name: str
    scopes: tuple[str, ...] = ()  # its instrumentation scopes, with * for any text
    markers: tuple[str, ...] = ()  # attributes that only it writes
    unwrap: tuple[wrappers.Unwrap, ...] = ()
    ignores: tuple[str, ...] = ()  # attributes that mean something else in this dialect
    traces_tools: bool = False  # each tool that runs has a span
    omits_null: bool = False  # its messages leave out a result that is null
    # Its input count leaves out the cache if it is in one of these attributes, or comes from one of these providers.
    cache_beside_keys: tuple[str, ...] = ()
    cache_beside_providers: tuple[str, ...] = ()
    running_sums_unless: tuple[str, ...] = ()  # without these attributes, a model span has its tool loop's sum so far
    maybe_calls: tuple[str, ...] = ()  # model spans that are also opened when a callback answers in the model's place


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
