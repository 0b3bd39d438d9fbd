"""Looks for content under attribute names that no table has, so that `doctor` can offer a mapping."""

import re
from collections.abc import Container
from contextlib import suppress

from spanwatch.content.messages.formats import read_request, read_response
from spanwatch.content.values import MAX_LABEL, is_placeholder, number, parse
from spanwatch.protocol.step import Step
from spanwatch.spans.kinds import words_of
from spanwatch.spans.messages.dialogue import UNREADABLE
from spanwatch.spans.span import Filler, Shape, Span

FACTS = ("prompt", "response", "arguments", "result")
_FORMS = 64  # sets of attribute names that are looked at, for one kind of span
_FILLERS = {"json", "text", "value", "body", "raw", "data", "content", "payload", "str"}
_GIVEN = {"in", "input", "inputs", "args", "arguments", "params", "parameters", "request", "req", "query", "command"}
_RETURNED = {"out", "output", "outputs", "result", "results", "response", "resp", "reply", "return", "returned"}
_RETURNED |= {"observation", "stdout", "answer", "completion"}
_ABOUT = {"description", "schema", "definition", "definitions", "metadata", "tags", "config", "headers", "stacktrace"}
_HAS_ROLE = re.compile(r'"(?:role": ?"|type": ?"(?=human"|ai"))(\w+)"').findall


def unread_fillers(shape: Shape, known: Container[str]) -> list[Filler]:
    """Only the first span with each set of names is searched, so the others cost a look-up."""
    plan, keys, kind = shape.plan, shape.keys, shape.template.kind
    has: dict[str, object] = {}
    if kind == "tool":
        has = {"arguments": keys["arguments"], "result": keys["result"]}
    elif kind == "model" and not any(key.startswith("gen_ai.") and "/" in key for key in plan.present):  # in events
        has = {"prompt": keys["prompt"] or plan.numbered_prompts, "response": plan.has_output}
    lacking = [fact for fact, attribute in has.items() if not attribute]
    searched: dict[str, dict[str, str] | None] = {}

    def fill(step: Step, span: Span) -> None:
        if span.names not in searched and len(searched) < _FORMS:
            searched[span.names] = _search(span, known, lacking) or None
        step.unread = searched.get(span.names)

    return [fill] if lacking else []


def _search(span: Span, known: Container[str], lacking: list[str]) -> dict[str, str]:
    """The attribute that seems to hold each fact."""
    found: dict[str, str] = {}
    nameless, is_model = [], span.shape.template.kind == "model"
    for key in sorted(span.attributes):
        text = span.text(key) if key not in known else ""
        if _is_content(text) and len(key) <= MAX_LABEL and key.isprintable():
            words = words_of(key)
            last = next((word for word in reversed(words) if word not in _FILLERS), "")
            fact = _of_model(last, text) if is_model else _of_tool(last)
            if fact in lacking:
                found.setdefault(fact, key)
            elif not (fact or is_model or _ABOUT.intersection(words)):
                is_body = type(parse(text)) in (dict, list) or not _FILLERS.isdisjoint(words[-1:])
                nameless += [key] if is_body else []
    if len(nameless) == 1 and [fact for fact in lacking if fact not in found] == ["result"]:
        found["result"] = nameless[0]
    return found


def _is_content(text: str) -> bool:
    return text not in ("", "true", "false") and not is_placeholder(text) and number(text) is None


def _of_tool(word: str) -> str:
    if word in _GIVEN:
        return "arguments"
    return "result" if word in _RETURNED else ""


def _of_model(word: str, text: str) -> str:
    """Messages count only if they can be read, since the mapping must work."""
    roles, parsed = set(_HAS_ROLE(text)), parse(text)
    if roles and parsed is text:
        return ""
    with suppress(*UNREADABLE):
        if roles - {"assistant", "model", "ai"}:
            return "prompt" if (prompt := read_request(parsed)) and prompt.message(-1) else ""
        if (roles or (word in _RETURNED and (" " in text or not text.isascii()))) and read_response(parsed):
            return "response"
    return ""
