"""Reads a span's tokens, cost and other figures of a model call."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from spanwatch.spans import stamps
from spanwatch.spans.step import Step
from spanwatch.spans.values import Attributes, Decode, Memo, count, finish, number, parse
from spanwatch.spans.vocabulary import FIRST_PROMPT_PART, Plan

# Adds some of a span's attributes to its Step.
Filler = Callable[[Step, Attributes], None]

# A limit this low asks for one word or label, and reaching it is the plan.
_MIN_LIMIT = 17
# Text has about four characters a token. A longer prompt is measured exactly, in case the server cut it.
_USUAL_CHARACTERS = 5
_STRING = r'"(?:[^"\\]++|\\.)*+"'
# Servers drop earlier reasoning on purpose, so it is passed over.
_TEXTS = re.compile(rf'"(?:(?:reasoning|thinking)", ?"content": ?{_STRING}|(?:content|text)": ?({_STRING}))').findall

# Quotes inside a model's own words are escaped, so these match only the response's structure.
_FINISH_IN_TEXT = re.compile(r'"(?:finish_reason|stop_reason|finishReason)": ?"(\w+)"').search
_FINISH_IN_REPR = re.compile(r"Choices?\(finish_reason='(\w+)'").search
_CACHED_IN_TEXT = re.compile(r'cached_tokens(?:": ?|=)(\d{1,9})').search
_LIMIT_IN_TEXT = re.compile(r'"max_?(?:completion_|output_|Output|new_)?[tT]okens": ?"?(\d{1,9})').search


def check_limit(step: Step, _: Attributes = None) -> None:
    """Output that fills the limit was cut, whatever the finish reason says."""
    if step.max_tokens and step.output_tokens and step.output_tokens >= step.max_tokens >= _MIN_LIMIT:
        step.truncated = True


class Usage:
    """Makes the fillers that a plan needs, and no others, so that a lean span costs little."""

    def __init__(self, decode: Decode) -> None:
        self._decode = decode
        self._counts: Memo[Any, int | None] = Memo(lambda raw: count(decode(raw)))

    def fillers(self, plan: Plan, template: Step, cache_beside_input: bool) -> Iterator[Filler]:
        first = plan.first
        if first("input_tokens") or first("output_tokens"):
            yield self._tokens(first("input_tokens"), first("output_tokens"))
        elif first("usage"):
            yield self._usage_object(first("usage"))
        elif first("total_tokens") and template.kind == "embedding":
            yield self._tokens(first("total_tokens"), "")
        if first("cached_input_tokens") or first("cache_write_tokens"):
            yield self._cache(plan, cache_beside_input)
        if stamps.VERSION in plan.present:
            if stamps.PROMPT_SIZE in plan.present:
                yield self._stated_prompt_size
        elif template.kind == "model":
            yield from self._model_fillers(plan, template)
        if first("first_token_seconds") or first("first_token_ms"):
            yield self._first_token(first("first_token_seconds"), first("first_token_ms"))

    def _model_fillers(self, plan: Plan, template: Step) -> Iterator[Filler]:
        first = plan.first
        if first("reasoning_tokens") and first("total_tokens"):
            yield self._reasoning(first("reasoning_tokens"), first("total_tokens"))
        wants_cache = not (first("cached_input_tokens") or first("usage") or first("response").startswith("gen_ai"))
        if first("response") and (wants_cache or not template.finish):
            yield self._response(first("response"), wants_cache)
        if template.max_tokens:
            yield check_limit
        elif first("request"):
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

    def _reasoning(self, reasoning_key: str, total_key: str) -> Filler:
        counts = self._counts

        def fill(step: Step, attributes: Attributes) -> None:
            reasoning = counts[attributes[reasoning_key]]
            if reasoning and step.output_tokens is not None:
                billed = step.output_tokens + reasoning
                if counts[attributes[total_key]] == (step.input_tokens or 0) + billed:
                    step.output_tokens = billed

        return fill

    def _usage_object(self, key: str) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            usage = parse(self._decode(attributes[key]))
            if isinstance(usage, dict):
                _read_usage_object(step, usage)

        return fill

    def _response(self, key: str, wants_cache: bool) -> Filler:
        def fill(step: Step, attributes: Attributes) -> None:
            text = str(self._decode(attributes[key]))
            if not text.startswith(("{", "[")):
                return
            if not step.finish and (found := _FINISH_IN_TEXT(text) or _FINISH_IN_REPR(text)):
                step.finish = finish(found[1])
                step.truncated = step.finish == "length"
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
                usual = len(prompt) <= _USUAL_CHARACTERS * step.input_tokens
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


def _read_usage_object(step: Step, usage: dict[str, Any]) -> None:
    def first(*names: str) -> int | None:
        return next((found for name in names if (found := count(usage.get(name))) is not None), None)

    step.input_tokens = first("input", "input_tokens", "prompt_tokens", "inputTokens", "promptTokens")
    step.output_tokens = first("output", "output_tokens", "completion_tokens", "outputTokens", "completionTokens")
    if reasoning := first("output_reasoning", "output_reasoning_tokens"):
        step.output_tokens = (step.output_tokens or 0) + reasoning
    # Flat cache counts stand beside the input (Langfuse, Anthropic), and nested ones inside it (OpenAI).
    read = first("input_cache_read", "input_cached_tokens", "cache_read_input_tokens") or 0
    written = first("input_cache_creation", "cache_creation_input_tokens") or 0
    match usage:
        case {"prompt_tokens_details": {"cached_tokens": inside}} | {"input_tokens_details": {"cached_tokens": inside}}:
            _add_cache(step, count(inside) or 0, 0, None, beside=False)
        case _ if read or written:
            included = first("total", "total_tokens") == (step.input_tokens or 0) + (step.output_tokens or 0)
            _add_cache(step, read, written, None, beside=not included)


def _text_size(prompt: str) -> int:
    """Characters of the messages' own text, without their structure, pictures or files."""
    texts = parse(f"[{','.join(filter(None, _TEXTS(prompt)))}]") if prompt.startswith(("[", "{")) else [prompt]
    if not isinstance(texts, list):
        return 0
    return sum(len(text) for text in texts if " " in text[:500] or not text.isascii())
