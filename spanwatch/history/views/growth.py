"""What one run's context held at each model call."""

from collections import defaultdict
from collections.abc import Iterator
from math import ceil

from msgspec import Struct

from spanwatch.detectors.run import Summary
from spanwatch.history.store import causes
from spanwatch.history.store.causes import Layers, Origin

MOST_TOOLS = 4
MOST_COLUMNS = 120

_OTHER_TOOLS: Origin = ("cause", "(other tools)")
_BELOW_TOOLS: list[Origin] = [
    ("cause", name) for name in (causes.PROMPT, causes.SUMMARY, causes.USER, causes.EARLIER_OUTPUT)
]


class ContextCause(Struct):
    name: str
    is_tool: bool
    input_tokens: int  # over all the calls that read it
    cost_usd: float | None


class ContextColumn(Struct):
    call: int  # among the run's model calls that state their input, from 1
    count: int  # above 1, it is the mean of this many summed calls
    context: int  # from 1. A sub-agent has its own
    cached_tokens: int
    tokens: list[int]  # for each of the causes


class ContextGrowth(Struct):
    causes: list[ContextCause]
    columns: list[ContextColumn]  # of a long run, evenly spaced calls
    contexts: int


def growth(run: Summary) -> ContextGrowth | None:
    """None while the run is open, and if its model calls state no input tokens."""
    contexts = causes.layers_of(run)
    if not contexts:
        return None
    charged = {origin: charge for origin, charge in causes.charges(contexts).items() if charge.input_tokens}
    tools = sorted((origin for origin in charged if origin[0] == "result"), key=lambda at: -charged[at].input_tokens)
    groups = {origin: [origin] for origin in (*_BELOW_TOOLS, *tools[:MOST_TOOLS]) if origin in charged}
    if tools[MOST_TOOLS:]:
        groups[_OTHER_TOOLS] = tools[MOST_TOOLS:]
    places = {origin: place for place, members in enumerate(groups.values()) for origin in members}
    is_priced = any(charge.cost for charge in charged.values())
    shown = [
        ContextCause(
            name=name,
            is_tool=kind == "result",
            input_tokens=round(sum(charged[origin].input_tokens for origin in members)),
            cost_usd=sum(charged[origin].cost for origin in members) if is_priced else None,
        )
        for (kind, name), members in groups.items()
    ]
    held = [(turn, at, tokens) for at, context in enumerate(contexts, 1) for turn, tokens in _held(context, places)]
    columns, number = [], 1
    for turn, context, tokens in sorted(held, key=lambda each: each[0].call.start):
        call = turn.call
        heights = [round(tokens.get(place, 0)) for place in range(len(shown))]
        columns.append(ContextColumn(number, call.count, context, call.cached_input_tokens // call.count, heights))
        number += call.count
    stride = ceil(len(columns) / MOST_COLUMNS)
    return ContextGrowth(shown, columns[(len(columns) - 1) % stride :: stride], len(contexts))


def _held(context: list[Layers], places: dict[Origin, int]) -> Iterator[tuple[Layers, dict[int | None, float]]]:
    """The tokens at each turn, by the place of their cause."""
    tokens: dict[int | None, float] = {}
    for turn in context:
        tokens = defaultdict(float, {place: size * turn.kept for place, size in tokens.items()})
        tokens[places.get(("cause", causes.PROMPT))] = turn.prompt
        for tool, size in turn.results:
            tokens[places.get(("result", tool.name))] += size
        for cause, size in turn.others.items():
            tokens[places.get(("cause", cause))] += size
        yield turn, tokens
