"""Reads a span's tokens, cost and other figures of a model call."""

import re
from collections.abc import Iterator
from functools import partial

from spanwatch.content.values import count, finish, number, parse, plain_name
from spanwatch.protocol.step import UNITS, Step
from spanwatch.spans.span import Filler, Shape, Span
from spanwatch.spans.vocabulary import FIRST_PROMPT_PART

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


def check_limit(step: Step, _: Span | None = None) -> None:
    """Output that fills the limit was cut, whatever the finish reason says."""
    if step.max_tokens and step.output_tokens and step.output_tokens >= step.max_tokens >= _MIN_LIMIT:
        step.truncated = True


def usage_fillers(shape: Shape) -> Iterator[Filler]:
    """Those that such spans need, and no others, so that a lean span costs little."""
    keys, template = shape.keys, shape.template
    if template.kind == "embedding" and not (keys["input_tokens"] or keys["output_tokens"] or keys["usage"]):
        keys["input_tokens"] = keys["total_tokens"]
    if keys["input_tokens"] or keys["output_tokens"]:
        yield _read_tokens
    elif keys["usage"]:
        yield _read_usage_object
    if keys["cached_input_tokens"] or keys["cache_write_tokens"]:
        beside = any(
            keys["input_tokens"] in dialect.cache_beside_keys or template.provider in dialect.cache_beside_providers
            for dialect in shape.exchanges.dialects
        )
        yield partial(_read_cache, beside)
    if keys["cache_write_1h_tokens"] or keys["cache_ttl"]:
        yield _read_hour_cache
    if keys["reasoning_tokens"] or (keys["total_tokens"] and _hides_thinking(template)):
        yield lambda step, span: _add_reasoning(step, span.count("reasoning_tokens"), span.count("total_tokens"))
    if units := [unit for unit in UNITS if keys[unit]]:
        yield lambda step, span: _add_units(step, {unit: span.count(unit) for unit in units})
    if keys["first_token_seconds"] or keys["first_token_ms"]:
        yield _read_first_token


def request_fillers(shape: Shape) -> Iterator[Filler]:
    """For what only a model call's request and response tell."""
    keys, template = shape.keys, shape.template
    may_be_whole = not keys["response"].startswith("gen_ai")  # as the provider sent it
    if keys["response"] and (may_be_whole or not template.finish):
        yield partial(_read_response, may_be_whole and not (keys["cached_input_tokens"] or keys["usage"]))
    if (template.max_tokens or keys["request"]) and not template.running_sum:
        yield check_limit if template.max_tokens else _read_limit
    if keys["prompt"] or FIRST_PROMPT_PART in shape.plan.present:
        yield _read_prompt_size if keys["prompt"] else _read_size_of_parts


def read_cost(step: Step, span: Span) -> None:
    stated = parse(span.fact("cost_usd"))
    if isinstance(stated, dict):
        stated = stated.get("total") or sum(number(part) or 0 for part in stated.values())
    step.cost_usd = number(stated)


def _read_tokens(step: Step, span: Span) -> None:
    """As `span.count`, without its calls: nearly every model span comes here."""
    keys, counts, attributes = span.shape.keys, span.source.counts, span.attributes
    if key := keys["input_tokens"]:
        step.input_tokens = counts[attributes[key]]
    if key := keys["output_tokens"]:
        step.output_tokens = counts[attributes[key]]


def _read_cache(beside: bool, step: Step, span: Span) -> None:
    read, written = span.count("cached_input_tokens") or 0, span.count("cache_write_tokens") or 0
    if read or written:
        _add_cache(step, read, written, span.count("total_tokens"), beside)


def _read_hour_cache(step: Step, span: Span) -> None:
    if span.shape.keys["cache_write_1h_tokens"]:
        step.cache_write_1h_tokens = min(span.count("cache_write_1h_tokens") or 0, step.cache_write_tokens)
    elif span.fact("cache_ttl") == "1h":
        step.cache_write_1h_tokens = step.cache_write_tokens


def _read_first_token(step: Step, span: Span) -> None:
    seconds, ms = number(span.fact("first_token_seconds")), number(span.fact("first_token_ms"))
    step.first_token_seconds = ms / 1000 if seconds is None and ms is not None else seconds


def _read_response(wants_cache: bool, step: Step, span: Span) -> None:
    text = str(span.fact("response"))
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


def _read_limit(step: Step, span: Span) -> None:
    if found := _LIMIT_IN_TEXT(str(span.fact("request"))):
        step.max_tokens = int(found[1]) or None
        check_limit(step)


def _read_prompt_size(step: Step, span: Span) -> None:
    if step.input_tokens and isinstance(prompt := span.fact("prompt"), str):
        most = len(prompt) if prompt.isascii() else _WIDE_WEIGHT * len(prompt)
        step.prompt_size = len(prompt) if most <= _USUAL_CHARACTERS * step.input_tokens else _text_size(prompt)


def _read_size_of_parts(step: Step, span: Span) -> None:
    keys = [key for key in span.attributes if key.startswith("gen_ai.prompt.") and key.endswith(".content")]
    step.prompt_size = sum(_text_size(str(span.value(key))) for key in keys)


def _hides_thinking(step: Step) -> bool:
    return "gemini" in (step.model or step.name).lower() and step.kind != "embedding"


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


def _add_reasoning(step: Step, reasoning: int | None, total: int | None) -> None:
    """Reasoning is billed as output, but some providers count it apart, and Gemini may show it only in the total."""
    output, hides_thinking = step.output_tokens or 0, _hides_thinking(step)
    unexplained = 0 if total is None or step.input_tokens is None else total - step.input_tokens - output
    if reasoning and (reasoning > output or reasoning == unexplained or (hides_thinking and reasoning < unexplained)):
        step.output_tokens = output + reasoning
    elif hides_thinking and not reasoning and unexplained > 0:
        step.output_tokens = output + unexplained


def _read_usage_object(step: Step, span: Span) -> None:
    """Flat details stand beside the input and the output (Langfuse, Anthropic), and nested ones inside (OpenAI)."""
    usage = parse(span.fact("usage"))
    if not isinstance(usage, dict):
        return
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
    _add_reasoning(step, None, total)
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
