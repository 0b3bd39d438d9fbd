"""The model calls that a transcript leaves out: those behind a web search, a fetch, a compaction or a title.

Only the total that Claude Code writes as a session ends has them. What it has beyond the calls that were reported is
shared among the places where such calls were made.
"""

import mmap
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from spanwatch.agent.claude_code.session import digest
from spanwatch.agent.claude_code.transcript import CacheCreation, ServerToolUse, TranscriptUsage
from spanwatch.content.values import label
from spanwatch.protocol.step import Step

TOOLS = ("WebSearch", "WebFetch")  # each asks a model
_TOTAL = b'"cost-state"'

Counts = dict[str, Counter[str]]  # by model


class ModelTotal(Struct, rename="camel"):
    input_tokens: int = 0  # beside the cache's
    output_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    for_an_hour: int = msgspec.field(default=0, name="cacheCreationEphemeral1hInputTokens")
    web_search_requests: int = 0

    @classmethod
    def of(cls, call: Step) -> "ModelTotal":
        read, written = call.cached_input_tokens, call.cache_write_tokens
        sent, searches = (call.input_tokens or 0) - read - written, (call.units or {}).get("web_searches", 0)
        return cls(sent, call.output_tokens or 0, read, written, call.cache_write_1h_tokens, searches)

    def usage(self) -> TranscriptUsage:
        sent, received, read, written, for_an_hour, searches = msgspec.structs.astuple(self)
        return TranscriptUsage(sent, received, read, written, CacheCreation(for_an_hour), ServerToolUse(searches))


class SessionTotal(Struct, rename="camel"):
    model_usage: dict[str, ModelTotal] = {}


def model_calls(transcript: Path | None, reported: list[Step]) -> Iterator[Step]:
    """`reported` has the session's model calls, and its calls of TOOLS."""
    calls = sorted(
        {step.call_id: step for step in reported if step.kind == "model"}.values(), key=lambda step: step.end
    )
    if not (transcript and calls):
        return
    left = _spent(transcript, calls)
    for call in calls if left else ():
        # The total names the model that was asked for, which a provider or a gateway may answer under another name.
        model = max(
            left, key=lambda model: (model == call.name, model in call.name or call.name in model, left[model].total())
        )
        left[model].subtract(msgspec.structs.asdict(ModelTotal.of(call)))
    places = [step for step in reported if step.kind == "tool"] + list(_after_compactions(calls)) or calls[-1:]
    tiers = {call.name: call.service_tier for call in calls}
    for model, counts in left.items():
        for number, place in enumerate(places):
            share = {name: (amount + number) // len(places) for name, amount in (+counts).items()}
            if any(share.values()):
                ids = place.trace_id, digest(place.span_id, model), place.parent_id
                step = Step(*ids, "", "model", label(model), place.start, place.start, 0.0, dialect=place.dialect)
                ModelTotal(**share).usage().fill(step)
                step.call_id, step.actor, step.service_tier = step.span_id, "background", tiers.get(model, "")
                yield step


def _after_compactions(calls: list[Step]) -> Iterator[Step]:
    """The calls whose prompt is less than half of that before."""
    sizes: dict[tuple[str, str], int] = {}
    for call in calls:
        if 2 * (call.input_tokens or 0) < sizes.get((call.parent_id, call.actor), 0):
            yield call
        sizes[call.parent_id, call.actor] = call.input_tokens or 0


def _spent(transcript: Path, calls: list[Step]) -> Counts:
    """Since the first of these calls. A resumed session goes on from the total that it ended with before."""
    spent: Counts = defaultdict(Counter)
    with suppress(ValueError, OSError), transcript.open("rb") as file:
        text = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        begin = next((at for call in calls if (at := text.find(call.call_id.encode())) >= 0), len(text))
        before, after = _total(text, 0, begin), _total(text, begin, len(text))
        if not before.model_usage and text.find(b'"output_tokens"', 0, text.rfind(b"\n", 0, begin) + 1) >= 0:
            return spent  # a fork goes on from a total that is in another transcript
        for total, add in (after, Counter.update), (before, Counter.subtract):
            for model, counts in total.model_usage.items():
                add(spent[model.partition("[")[0]], msgspec.structs.asdict(counts))  # "[1m]" is the context's size
    return spent


def _total(text: mmap.mmap, begin: int, end: int) -> SessionTotal:
    """The last in this part of the transcript."""
    at = text.rfind(_TOTAL, begin, end)
    if at < 0:
        return SessionTotal()
    return msgspec.json.decode(text[text.rfind(b"\n", 0, at) + 1 : text.find(b"\n", at)], type=SessionTotal)
