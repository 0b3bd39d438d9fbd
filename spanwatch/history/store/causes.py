"""Charges a model call's tokens and cost to what put them in its context.

A call's input has three layers: the fixed prompt, what earlier calls have read, and what is new. A cache holds the
start of a prompt, so cached tokens fill the layers in that order. What is new is the growth since the call before.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field

from spanwatch.detectors.run import Call, Summary
from spanwatch.history.store.contexts import CHARACTERS_A_TOKEN, ModelTurn, contexts_of
from spanwatch.history.store.schema import Sums
from spanwatch.prices import PriceRatios

PROMPT = "(fixed prompt)"
EARLIER_OUTPUT = "(earlier output)"
USER = "(user)"
SUMMARY = "(compacted history)"
OUTPUT = "(new output)"

USUAL_RATIOS = PriceRatios(output=4.0, cache_read=0.1, cache_write=1.0)  # to split a cost that only a span stated
COMPACTED = 0.5  # a history that falls below this share of itself was replaced by a summary, and not just trimmed
_MOST_CHARACTERS_A_TOKEN = 6
_ENVELOPE = 8  # tokens around any result

Origin = tuple[Literal["result", "cause"], str]  # a tool's name, or one of the names above


class Layers(Struct, gc=False):
    """One turn's input, in tokens, and its prices. Summed calls have the layers of their mean."""

    call: Call
    prompt: float
    kept: float  # the share still there of all that the turn before had beyond the prompt
    older: float
    results: list[tuple[Call, float]]
    others: dict[str, float]  # the rest of what is new, by cause
    unread: Sequence[Call] = ()  # as in ModelTurn
    # US dollars a token. They are 0 for a call with no price.
    plain_price: float = 0.0  # with no cache
    cached_price: float = 0.0
    uncached_price: float = 0.0  # the mean of plain tokens and those written to the cache
    output_price: float = 0.0
    lifetime: Sums = field(default_factory=Sums)  # of one new token, in this call and all that reread it

    # What this turn alone charges one token of each layer:

    def prompt_token(self) -> Sums:
        return self._token(0, self.prompt)

    def older_token(self) -> Sums:
        return self._token(self.prompt, self.older)

    def new_token(self) -> Sums:
        start = self.prompt + self.older
        return self._token(start, self.call.input_tokens / self.call.count - start)

    def _token(self, start: float, tokens: float) -> Sums:
        count = self.call.count
        cached = self.call.cached_input_tokens / count - start
        if cached <= 0 or tokens <= 0:
            return Sums(count, 0.0, count * self.uncached_price)
        hits = count * cached / tokens if cached < tokens else count
        return Sums(count, hits, hits * self.cached_price + (count - hits) * self.uncached_price)


def layers_of(run: Summary) -> list[list[Layers]]:
    """The turns of each of the run's contexts. There are none if it was summarised without what this needs."""
    if run.price_ratios is None:
        return []
    contexts = []
    for turns in contexts_of(run.calls):
        context = [_opening(turns[0])]
        for turn in turns[1:]:
            context.append(_following(context[-1], turn))
        context[-1].unread = turns[-1].unread
        _price(context, run.price_ratios)
        contexts.append(context)
    return contexts


def charges(contexts: list[list[Layers]]) -> dict[Origin, Sums]:
    """They add up to the model calls of these contexts, in whole tokens."""
    by_origin: dict[Origin, Sums] = defaultdict(Sums)
    priced_calls = 0
    for context in contexts:
        prompt, output = by_origin["cause", PROMPT], by_origin["cause", OUTPUT]
        for turn in context:
            prompt.add_input(turn.prompt_token(), turn.prompt)
            for tool, tokens in turn.results:
                by_origin["result", tool.name].add_input(turn.lifetime, tokens)
            for cause, tokens in turn.others.items():
                by_origin["cause", cause].add_input(turn.lifetime, tokens)
            output.calls += turn.call.count
            output.output_tokens += turn.call.output_tokens
            output.cost += turn.call.output_tokens * turn.output_price
            if turn.call.cost_usd is None:
                output.unpriced += turn.call.count
            else:
                priced_calls += 1
    paying = [charge for charge in by_origin.values() if charge.cost] or list(by_origin.values())
    for charge in paying:
        charge.priced = priced_calls / len(paying)
    # Rounding the running sum keeps the total exact.
    sent = cached = 0.0
    for charge in by_origin.values():
        sent_before, cached_before = round(sent), round(cached)
        sent, cached = sent + charge.input_tokens, cached + charge.cached_input_tokens
        charge.input_tokens, charge.cached_input_tokens = round(sent) - sent_before, round(cached) - cached_before
    return by_origin


def _opening(turn: ModelTurn) -> Layers:
    """A first call's input is the fixed prompt, but for what was fetched to go into it."""
    size = turn.call.input_tokens / turn.call.count
    fetched = _estimate(turn.results)
    if fetched >= size:  # so they were fetched for something else
        fetched = 0.0
    return Layers(turn.call, size - fetched, 0.0, 0.0, _shared(turn.results, fetched), {})


def _following(before: Layers, turn: ModelTurn) -> Layers:
    call, last, results = turn.call, before.call, turn.results
    size, size_before = call.input_tokens / call.count, last.input_tokens / last.count
    growth, history = size - size_before, size_before - before.prompt
    if growth < 0:
        return _shrunk(before, turn, size, history)
    if not results:
        output = min(last.output_tokens, growth)
        return Layers(call, before.prompt, 1.0, history, [], {EARLIER_OUTPUT: output, USER: growth - output})
    if call.count > 1 or last.count > 1:
        written = max(call, last, key=lambda each: each.count).output_tokens
        read = max(_estimate(results), 2 * growth - written, 1)  # the mean of summed calls is half way through them
        read *= growth / (read + written)
    else:
        # Reasoning is output too, but is often not sent again. So results get at least what their text must take.
        least = _estimate(results) * CHARACTERS_A_TOKEN / _MOST_CHARACTERS_A_TOKEN
        read = max(growth - last.output_tokens, min(least, growth))
    return Layers(call, before.prompt, 1.0, history, _shared(results, read), {EARLIER_OUTPUT: growth - read})


def _shrunk(before: Layers, turn: ModelTurn, size: float, history: float) -> Layers:
    prompt = min(before.prompt, size)
    read = _estimate(turn.results)
    if read > size - prompt:  # so they too were compacted
        read = 0.0
    rest, results = size - prompt - read, _shared(turn.results, read)
    if rest > COMPACTED * history:
        return Layers(turn.call, prompt, rest / history, rest, results, {})
    return Layers(turn.call, prompt, 0.0, 0.0, results, {SUMMARY: rest})


def _estimate(results: list[Call]) -> float:
    return sum([tool.result_size or 0 for tool in results]) / CHARACTERS_A_TOKEN


def _shared(results: list[Call], tokens: float) -> list[tuple[Call, float]]:
    """Parallel results share the tokens by size. Those of unknown size share what the others leave."""
    if len(results) < 2:
        return [(results[0], tokens)] if results else []
    unknown = sum(tool.count for tool in results if tool.result_size is None)
    left = max(tokens - _estimate(results), 0) / (unknown or 1)
    weights = [
        _ENVELOPE + (left * tool.count if tool.result_size is None else tool.result_size / CHARACTERS_A_TOKEN)
        for tool in results
    ]
    scale = tokens / sum(weights)
    return [(tool, weight * scale) for tool, weight in zip(results, weights, strict=True)]


def _price(context: list[Layers], ratios: dict[str, PriceRatios]) -> None:
    """Split each call's cost among its tokens, and add up from the end what a token has still to cost."""
    later = Sums()
    for turn in reversed(context):
        call = turn.call
        if call.cost_usd:
            _split_cost(turn, call.cost_usd, ratios.get(call.name, USUAL_RATIOS))
        turn.lifetime = turn.new_token()
        turn.lifetime.add_input(later, 1.0)
        later.add_input(turn.older_token(), 1.0)
        if turn.kept < 1:
            later.add_input(later, turn.kept - 1)


def _split_cost(turn: Layers, usd: float, ratio: PriceRatios) -> None:
    call = turn.call
    cached = min(call.cached_input_tokens, call.input_tokens)
    uncached = call.input_tokens - cached
    uncached_weight = uncached + min(call.cache_write_tokens, uncached) * (ratio.cache_write - 1)
    weight = uncached_weight + cached * ratio.cache_read + call.output_tokens * ratio.output
    if not weight:  # its tokens are all free, so the cost is a fee
        turn.cached_price = turn.uncached_price = usd / call.input_tokens
        return
    price = turn.plain_price = usd / weight
    turn.cached_price, turn.output_price = price * ratio.cache_read, price * ratio.output
    turn.uncached_price = price * uncached_weight / uncached if uncached else price
