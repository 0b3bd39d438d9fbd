"""All dialects and the user's mapping as one set of tables, and what a span's attribute names say by them."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields
from functools import lru_cache, partial
from itertools import chain, product
from operator import itemgetter
from typing import Any

from spanwatch.content.values import Attributes, Memo, label
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Kind
from spanwatch.spans.dialects import RECOGNISED, TABLES
from spanwatch.spans.dialects.table import Dialect
from spanwatch.spans.mapping import Mapping, listed
from spanwatch.spans.patterns import fits, fits_any

MAX_NAMED = 32  # dimensions, scores or features on one span

EVALUATION = "gen_ai.evaluation."
FIRST_PROMPT_PART = "gen_ai.prompt.0.content"
# Messages in numbered attributes. A span that has any has the prefix itself in its Plan.
_NUMBERED_PROMPTS = ("llm.input_messages.", "gen_ai.prompt.")
_NUMBERED_OUTPUTS = ("llm.output_messages.", "gen_ai.completion.")
# Messages in events, one in each.
MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
CHOICE_EVENT = "gen_ai.choice"
FIRST_DOCUMENT = "retrieval.documents.0.document.content"
# The endings of attributes that are named for a tool, such as "web_search.error".
OWN_ERRORS = (".error", ".error_message", ".error.message", "_error")
OWN_RESULTS = (".result", ".output", ".response", "_result")

_FACTS = tuple(field.name for field in fields(Mapping) if field.default == () and field.name != "final_tools")
# Facts with few distinct values. Spans that agree in all of them share one template.
_LABELS = (
    *("model", "provider", "server", "server_port", "service_tier", "finish", "max_tokens"),
    *("tool", "status", "error_type", "actor", "workflow"),
)
_LABEL_STAMPS = (
    stamps.AGENT,
    stamps.KILLED,
    stamps.REFUSAL,
    stamps.REFUSAL_REASON,
    *stamps.BUDGET.values(),
    stamps.KIND,
    stamps.NAME,
    stamps.DIALECT,
    stamps.FLAGS,
)
_OTHER_KEYS = (
    *(stamps.RUN_ID, stamps.VERSION, stamps.ARGUMENTS, stamps.RESULT, stamps.PROMPT_SIZE, stamps.FEATURES),
    *(EVALUATION + "name", FIRST_PROMPT_PART, FIRST_DOCUMENT, "step.index", "http.method", "http.request.method"),
    *(stamps.DIALOGUE, stamps.UNREAD, "metadata"),
    *(
        f"{event}/{attribute}"
        for event in (*MESSAGE_EVENTS, CHOICE_EVENT)
        for attribute in ("content", "message", "gen_ai.event.content")
    ),
)
_NUMBERED = re.compile(rf"^({'|'.join(map(re.escape, _NUMBERED_PROMPTS + _NUMBERED_OUTPUTS))})\d", re.MULTILINE)
_OPENINFERENCE_SCORE = re.compile(r"eval\.(.+)\.score")


def _getter(keys: Collection[str]) -> Callable[[Attributes], tuple[Any, ...]]:
    """Reads several attributes in one call."""
    if len(keys) > 1:
        return itemgetter(*keys)
    return lambda attributes: tuple([attributes[key] for key in keys])


def _named(tables: Iterable[dict[str, Any]]) -> list[tuple[str, str]]:
    return [(name, key) for table in tables for name, keys in table.items() for key in listed(keys)]


@lru_cache(maxsize=1000)
def _in_scope(scope: str) -> set[str]:
    return {dialect.name for dialect in RECOGNISED if any(fits(scope, one) for one in dialect.scopes)}


class Vocabulary:
    def __init__(self, own: Mapping) -> None:
        tables = (own, *TABLES)
        self.uses: dict[str, list[tuple[int, str, str]]] = {}  # by attribute: its rank, a fact it holds, and itself
        mapped = ((fact, key) for table in tables for fact in _FACTS for key in listed(getattr(table, fact)))
        for rank, (fact, key) in enumerate(mapped):
            self.uses.setdefault(key, []).append((rank, fact, key))
        self.own_keys = {key for fact in _FACTS for key in listed(getattr(own, fact))}
        final_tools = [name for table in tables for name in listed(table.final_tools)]
        self.is_final: Callable[[str], bool] = Memo(partial(fits_any, patterns=final_tools), 200_000).__getitem__
        self.dimensions = _named(table.dimensions for table in tables)
        self.scores = _named(table.scores for table in tables)
        self._own = own
        self.kind_keys = [key for table in tables for key in table.kinds]
        self.known = frozenset(
            (
                *self.uses,
                *(key for _, key in (*self.dimensions, *self.scores)),
                *(key for dialect in RECOGNISED for key in dialect.markers + dialect.running_sums_unless),
                *self.kind_keys,
                *_LABEL_STAMPS,
                *_OTHER_KEYS,
            )
        )
        self.events: dict[str, list[tuple[str, str]]] = {}  # event -> its attribute, and that one's full name
        for key in sorted(self.known):
            event, found, attribute = key.partition("/")
            if found:
                self.events.setdefault(event, []).append((attribute, key))

    def relevant(self, keys: list[str]) -> frozenset[str]:
        """Those of a span's attribute names that mean something."""
        open_ended = sorted(
            key
            for key in keys
            if key.startswith((stamps.DIMENSION_PREFIX, stamps.SCORE_PREFIX, "eval."))
            or key.endswith(OWN_ERRORS + OWN_RESULTS)
        )
        numbered = _NUMBERED.findall("\n".join(keys))
        return self.known.intersection(keys).union(open_ended[: 4 * MAX_NAMED], numbered)

    def stated_kind(self, name: str, labels: dict[str, str]) -> Kind | None:
        """The kind that a table gives for this span's name or attributes."""
        return _stated_kind([self._own], name, labels) or _stated_kind(TABLES, name, labels)


def _stated_kind(tables: Collection[Mapping], name: str, labels: dict[str, str]) -> Kind | None:
    by_name = (kind for table in tables for pattern, kind in table.names.items() if fits(name, pattern))
    by_value = (
        {value.lower(): kind for value, kind in kinds.items()}.get(labels[key].lower(), kinds.get("*"))
        for table in tables
        for key, kinds in table.kinds.items()
        if key in labels
    )
    return next(filter(None, chain(by_name, by_value)), None)


class Plan:
    """Where to find each fact, for all spans that have one set of attribute names."""

    def __init__(self, vocabulary: Vocabulary, present: frozenset[str]) -> None:
        self.present = present
        self._marked = {dialect.name for dialect in RECOGNISED if not present.isdisjoint(dialect.markers)}
        ignored = {key for dialect in self.dialects("") for key in dialect.ignores} - vocabulary.own_keys
        usable = present - ignored
        self.keys: dict[str, tuple[str, ...]] = dict.fromkeys(_FACTS, ())  # for each fact, the best first
        self.best = dict.fromkeys(_FACTS, "")
        for _, fact, key in sorted(use for one in usable for use in vocabulary.uses.get(one, ())):
            self.keys[fact] += (key,)
            self.best[fact] = self.keys[fact][0]
        self.dimensions = self._named(stamps.DIMENSION_PREFIX, vocabulary.dimensions)
        evaluations = [(found[1], key) for key in sorted(present) if (found := _OPENINFERENCE_SCORE.fullmatch(key))]
        self.scores = self._named(stamps.SCORE_PREFIX, vocabulary.scores + evaluations)
        candidates = (*vocabulary.kind_keys, *_LABEL_STAMPS, *(key for fact in _LABELS for key in self.keys[fact]))
        self.label_keys = [key for key in dict.fromkeys(candidates) if key in present]
        self.labels = _getter(self.label_keys)
        self.numbered_prompts = [prefix for prefix in _NUMBERED_PROMPTS if prefix in present]
        self.numbered_outputs = [prefix for prefix in _NUMBERED_OUTPUTS if prefix in present]
        self.has_events = any(key.partition("/")[0] in (*MESSAGE_EVENTS, CHOICE_EVENT) for key in present)
        self.has_prompt = bool(self.keys["prompt"] or self.numbered_prompts or self.has_events)
        self.has_output = any(map(self.keys.get, ("response", "response_text", "response_calls")))
        self.has_output |= bool(self.numbered_outputs)

    def __repr__(self) -> str:
        return " ".join(self.present)  # by which a Memo weighs it

    def _named(self, prefix: str, mapped: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Names and their attributes, the best last, so that it overwrites the others. Stamps are best."""
        stamped = [(label(key.removeprefix(prefix)), key) for key in sorted(self.present) if key.startswith(prefix)]
        pairs = stamped + [(label(name), key) for name, key in mapped if key in self.present]
        names = list(dict.fromkeys(name for name, _ in pairs))[:MAX_NAMED]
        return [(name, key) for name, key in reversed(pairs) if name in names]

    def named_for(self, tool: str, endings: tuple[str, ...]) -> str:
        """The attribute that has a tool's name, or a part of it, before one of these endings, or ""."""
        names = {tool.lower(), *re.split(r"[\W_]", tool.lower())}
        for key, ending in product(sorted(self.present), endings):
            if key.endswith(ending) and key.removesuffix(ending).rpartition(".")[2].lower() in names:
                return key
        return ""

    def dialects(self, scope: str) -> list[Dialect]:
        names = self._marked | _in_scope(scope)
        return [dialect for dialect in RECOGNISED if dialect.name in names]
