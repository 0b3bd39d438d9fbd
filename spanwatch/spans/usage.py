"""Reads a span's tokens, cost and other figures of a model call."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from spanwatch.content.values import Attributes, Decode, Memo, count, finish, number, parse, plain_name
from spanwatch.protocol import stamps
from spanwatch.protocol.step import UNITS, Step
from spanwatch.spans.dialects.table import Dialect
from spanwatch.spans.vocabulary import FIRST_PROMPT_PART, Plan

# Adds some of a span's attributes to its Step.
Filler = Callable[[Step, Attributes], None]

# A limit this low asks for one word or label, and reaching it is the plan.
_MIN_LIMIT = 17
# Text has about four characters a token. A longer prompt is measured exactly, in case the server cut it.
_USUAL_CHARACTERS = 5
# A Chinese, Japanese or Korean character takes about as many tokens as this many English ones.
_WIDE_WEIGHT = 2.5
_WIDE = re.compile(r"[\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]+")
_STRING = r'"(?:[^"\\]++|\\.)*+"'
# Servers drop earlier reasoning on purpose, so it is passed over.
_TEXTS = re.compile(rf'"(?:(?:reasoning|thinking)", ?"content": ?{_STRING}|(?:content|text)": ?({_STRING}))').findall

# Quotes inside a model's own words are escaped, so these match only the response's structure.
_FINISH_IN_TEXT = re.compile(r'"(?:finish_reason|stop_reason|finishReason)": ?"(\w+)"').search
_FINISH_IN_REPR = re.compile(r"Choices?\(finish_reason='(\w+)'").search
_CACHED_IN_TEXT = re.compile(r'cached_tokens(?:": ?|=)(\d{1,9})').search
_DETAIL = re.compile(r"(?!(in|out)put_tokens$|.*(cost|price|seconds))\w+_\w+").fullmatch
_LIMIT_IN_TEXT = re.compile(r'"max_?(?:completion_|output_|Output|new_)?[tT]okens": ?"?(\d{1,9})').search
_TIER_IN_TEXT = re.compile(r'"service_tier": ?"(\w{1,20})"').search
_SEARCHES_IN_TEXT = re.compile(r'"web_search_requests": ?(\d{1,4})|"type": ?"web_search_call"').findall
_USUAL_TIERS = ("default", "auto", "standard", "standard_only", "normal", "on_demand")
# Where a usage object has each of UNITS.
_IN_USAGE = {
    f"{side}_{medium}_tokens": (
        *(f"{side}_{medium}", f"{side}_{medium}_tokens"),
        *(f"{details}_details.{medium}_tokens" for details in (f"{older}_tokens", f"{side}_tokens", f"{side}_token")),
    )
    for side, older in (("input", "prompt"), ("output", "completion"))
    for medium in ("audio", "image")
} | {"web_searches": ("server_tool_use.web_search_requests",)}


def service_tier(stated: str) -> str:
    return "" if stated.lower() in _USUAL_TIERS else plain_name(stated).lower()


def check_limit(step: Step, _: Attributes = None) -> None:
    """Output that fills the limit was cut, whatever the finish reason says."""
    if step.max_tokens and step.output_tokens and step.output_tokens >= step.max_tokens >= _MIN_LIMIT:
        step.truncated = True


class Usage:
    """Makes the fillers that a plan needs, and no others, so that a lean span costs little."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._counts: Memo[Any, int | None] = Memo(lambda raw: count(decode(raw)))

    def fillers(self, plan: Plan, template: Step, dialects: list[Dialect]) -> Iterator[Filler]:
        first = plan.first
        hides_thinking = "gemini" in (template.model or template.name).lower() and template.kind != "embedding"
        if first("input_tokens") or first("output_tokens"):
            yield self._tokens(first("input_tokens"), first("output_tokens"))
        elif first("usage"):
            yield self._usage_object(first("usage"), hides_thinking)
        elif first("total_tokens") and template.kind == "embedding":
            yield self._tokens(first("total_tokens"), "")
        if first("cached_input_tokens") or first("cache_write_tokens"):
            beside = any(dialect.leaves_out_cache(first("input_tokens"), template.provider) for dialect in dialects)
            yield self._cache(plan, beside)
        if first("cache_write_1h_tokens") or first("cache_ttl"):
            yield self._hour_cache(first("cache_write_1h_tokens"), first("cache_ttl"))
        if first("reasoning_tokens") or (hides_thinking and first("total_tokens")):
            yield self._reasoning(first("reasoning_tokens"), first("total_tokens"), hides_thinking)
        if keys := {unit: first(unit) for unit in UNITS if first(unit)}:
            yield self._units(keys)
        if stamps.VERSION in plan.present:
            if stamps.PROMPT_SIZE in plan.present:
                yield self._stated_prompt_size
        elif template.kind == "model":
            yield from self._model_fillers(plan, template)
        if first("first_token_seconds") or first("first_token_ms"):
            yield self._first_token(first("first_token_seconds"), first("first_token_ms"))

    def _model_fillers(self, plan: Plan, template: Step) -> Iterator[Filler]:
        first = plan.first
        wants_cache = not (first("cached_input_tokens") or first("usage") or first("response").startswith("gen_ai"))
        may_be_whole = not first("response").startswith("gen_ai")  # as the provider sent it
        if first("response") and (may_be_whole or not template.finish):
            yield self._response(first("response"), wants_cache)
        if template.max_tokens and not template.running_sum:
            yield check_limit
        elif first("request") and not template.running_sum:
            yield self._limit(first("request"))
        if first("prompt"):
            yield self._prompt(first("prompt"))
        elif FIRST_PROMPT_PART in plan.present:
            yield self._prompt_parts

    def _tokens(self, input_key: str, output_key: str) -> Filler:
        counts = self._counts

        def fill(step: Step, attributes: Attributes) -> None:
            if input_key:
                step.input_tokens = counts[attributes[input_key]]
            if output_key:
                step.output_tokens = counts[attributes[output_key]]

        return fill

    def _cache(self, plan: Plan, beside: bool) -> Filler:
        counts = self._counts
        read_key, write_key, total_key = map(plan.first, ("cached_input_tokens", "cache_write_tokens", "total_tokens"))

        def fill(step: Step, attributes: Attributes) -> None:
            read = (read_key and counts[attributes[read_key]]) or 0
            written = (write_key and counts[attributes[write_key]]) or 0
            if read or written:
                _add_cache(step, read, written, counts[attributes[total_key]] if total_key else None, beside)

        return fill

    def _hour_cache(self, count_key: str, ttl_key: str) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            if count_key:
                step.cache_write_1h_tokens = min(self._counts[attributes[count_key]] or 0, step.cache_write_tokens)
            elif self._decode(attributes[ttl_key]) == "1h":
                step.cache_write_1h_tokens = step.cache_write_tokens

        return fill

    def _units(self, keys: dict[str, str]) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            _add_units(step, {unit: self._counts[attributes[key]] for unit, key in keys.items()})

        return fill

    def _reasoning(self, reasoning_key: str, total_key: str, hides_thinking: bool) -> Filler:
        counts = self._counts

        def fill(step: Step, attributes: Attributes) -> None:
            reasoning = counts[attributes[reasoning_key]] if reasoning_key else None
            if reasoning or hides_thinking:
                _add_reasoning(step, reasoning, counts[attributes[total_key]] if total_key else None, hides_thinking)

        return fill

    def _usage_object(self, key: str, hides_thinking: bool) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            usage = parse(self._decode(attributes[key]))
            if isinstance(usage, dict):
                _read_usage_object(step, usage, hides_thinking)

        return fill

    def _response(self, key: str, wants_cache: bool) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            text = str(self._decode(attributes[key]))
            if not text.startswith(("{", "[")):
                return
            if not step.finish and (found := _FINISH_IN_TEXT(text) or _FINISH_IN_REPR(text)):
                step.finish = finish(found[1])
                step.truncated = step.finish == "length"
                step.failed = step.failed or (step.finish == "error" and not step.paused)
            if found := _TIER_IN_TEXT(text):
                step.service_tier = service_tier(found[1])
            if "web_search_" in text and (searches := sum(int(n or 1) for n in _SEARCHES_IN_TEXT(text))):
                step.units = {"web_searches": searches} | (step.units or {})
            if wants_cache and (found := _CACHED_IN_TEXT(text)) and int(found[1]) <= (step.input_tokens or 0):
                step.cached_input_tokens = min(int(found[1]), (step.input_tokens or 0) - step.cache_write_tokens)

        return fill

    def _limit(self, key: str) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            if found := _LIMIT_IN_TEXT(str(self._decode(attributes[key]))):
                step.max_tokens = int(found[1]) or None
                check_limit(step)

        return fill

    def _first_token(self, seconds_key: str, ms_key: str) -> Filler:
        key, scale = (seconds_key, 1) if seconds_key else (ms_key, 1000)

        def fill(step: Step, attributes: Attributes) -> None:
            value = number(self._decode(attributes[key]))
            step.first_token_seconds = None if value is None else value / scale

        return fill

    def _prompt(self, key: str) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            prompt = self._decode(attributes[key])
            if step.input_tokens and isinstance(prompt, str):
                most = len(prompt) if prompt.isascii() else _WIDE_WEIGHT * len(prompt)
                usual = most <= _USUAL_CHARACTERS * step.input_tokens
                step.prompt_size = len(prompt) if usual else _text_size(prompt)

        return fill

    def _prompt_parts(self, step: Step, attributes: Attributes) -> None:
        keys = [key for key in attributes if key.startswith("gen_ai.prompt.") and key.endswith(".content")]
        parts = (str(self._decode(attributes[key])) for key in keys)
        step.prompt_size = sum(map(_text_size, parts))

    def _stated_prompt_size(self, step: Step, attributes: Attributes) -> None:
        step.prompt_size = count(self._decode(attributes[stamps.PROMPT_SIZE]))

    def cost(self, key: str) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            stated = parse(self._decode(attributes[key]))
            if isinstance(stated, dict):
                stated = stated.get("total") or sum(number(part) or 0 for part in stated.values())
            step.cost_usd = number(stated)

        return fill


def _add_cache(step: Step, read: int, written: int, total: int | None, beside: bool) -> None:
    """Providers differ on whether the input count includes cache tokens. A Step's always does."""
    step.cached_input_tokens, step.cache_write_tokens = read, written
    stated, cache = step.input_tokens or 0, read + written
    if beside or cache > stated or total == stated + cache + (step.output_tokens or 0):
        step.input_tokens = stated + cache


def _add_units(step: Step, stated: dict[str, int | None]) -> None:
    """No part is greater than its whole. What was cached beyond all the text must have been audio or images."""
    units = {unit: amount for unit, amount in stated.items() if amount}
    if not units:
        return
    sent, cached, received = step.input_tokens or 0, step.cached_input_tokens, step.output_tokens or 0
    for medium in ("audio", "image"):
        names = f"input_{medium}_tokens", f"cached_{medium}_tokens", f"output_{medium}_tokens"
        own_sent, own_cached, own_received = (units.get(name, 0) for name in names)
        own_sent, own_received = min(own_sent, sent), min(own_received, received)
        own_cached = min(max(own_cached, cached - (sent - own_sent)), own_sent, cached)
        units.update(zip(names, (own_sent, own_cached, own_received), strict=True))
        sent, cached, received = sent - own_sent, cached - own_cached, received - own_received
    step.units = {unit: amount for unit, amount in units.items() if amount} or None


def _add_reasoning(step: Step, reasoning: int | None, total: int | None, hides_thinking: bool) -> None:
    """Reasoning is billed as output, but some providers count it apart, and Gemini may show it only in the total."""
    output = step.output_tokens or 0
    unexplained = 0 if total is None or step.input_tokens is None else total - step.input_tokens - output
    if reasoning and (reasoning > output or reasoning == unexplained or (hides_thinking and reasoning < unexplained)):
        step.output_tokens = output + reasoning
    elif hides_thinking and not reasoning and unexplained > 0:
        step.output_tokens = output + unexplained


def _read_usage_object(step: Step, usage: dict[str, Any], hides_thinking: bool) -> None:
    """Flat details stand beside the input and the output (Langfuse, Anthropic), and nested ones inside (OpenAI)."""
    counts = {name: found for name, value in usage.items() if (found := count(value)) is not None}

    def first(*names: str) -> int | None:
        return next((counts[name] for name in names if name in counts), None)

    def with_details(stated: int | None, side: str) -> int | None:
        details = [found for name, found in counts.items() if _DETAIL(name) and side in name.split("_")]
        return (stated or 0) + sum(details) if details else stated

    sent = first("input", "input_tokens", "prompt_tokens", "inputTokens", "promptTokens")
    received = first("output", "output_tokens", "completion_tokens", "outputTokens", "completionTokens")
    total = first("total", "total_tokens", "totalTokens")
    if total != (sent or 0) + (received or 0):
        sent, received = with_details(sent, "input"), with_details(received, "output")
        if total and sent and (received or 0) < total < sent + (received or 0):  # its details overlap
            sent = total - (received or 0)
    step.input_tokens, step.output_tokens = sent, received

    read = first("input_cache_read", "input_cached_tokens", "cache_read_input_tokens") or 0
    for_an_hour = first("input_cache_creation_1h") or 0
    parts = "input_cache_creation", "cache_creation_input_tokens", "input_cache_creation_5m"
    written = for_an_hour + sum(counts.get(name, 0) for name in parts)
    match usage:
        case {"prompt_tokens_details": {"cached_tokens": inside}} | {"input_tokens_details": {"cached_tokens": inside}}:
            read = count(inside) or 0
        case {"cache_creation": {"ephemeral_1h_input_tokens": inside}}:
            for_an_hour = min(count(inside) or 0, written)
    if read or written:
        _add_cache(step, read, written, None, beside=False)
        step.cache_write_1h_tokens = for_an_hour
    _add_reasoning(step, None, total, hides_thinking)
    flat = counts | {
        f"{name}.{key}": count(value)
        for name, inner in usage.items()
        if isinstance(inner, dict)
        for key, value in inner.items()
    }
    _add_units(step, {unit: next(filter(None, map(flat.get, names)), None) for unit, names in _IN_USAGE.items()})


def _text_size(prompt: str) -> int:
    """Characters of the messages' own text, without their structure, pictures or files."""
    texts = parse(f"[{','.join(filter(None, _TEXTS(prompt)))}]") if prompt.startswith(("[", "{")) else [prompt]
    if not isinstance(texts, list):
        return 0
    return sum(_weighted_length(text) for text in texts if " " in text[:500] or not text.isascii())


def _weighted_length(text: str) -> int:
    wide = 0 if text.isascii() else sum(map(len, _WIDE.findall(text)))
    return round(len(text) + (_WIDE_WEIGHT - 1) * wide)
