"""Looks for content under attribute names that no table has, so that `doctor` can offer a mapping."""

import re
from collections.abc import Container
from contextlib import suppress

from spanwatch.content.messages.formats import read_request, read_response
from spanwatch.content.values import MAX_LABEL, Attributes, Decode, is_placeholder, number, parse
from spanwatch.protocol.step import Kind
from spanwatch.spans.messages.dialogue import UNREADABLE
from spanwatch.spans.vocabulary import NUMBERED_OUTPUTS, NUMBERED_PROMPTS, OWN_RESULTS, Plan

FACTS = ("prompt", "response", "arguments", "result")
_FORMS = 64  # sets of attribute names that are looked at, for one kind of span
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])").findall
_FILLERS = {"json", "text", "value", "body", "raw", "data", "content", "payload", "str"}
_GIVEN = {"in", "input", "inputs", "args", "arguments", "params", "parameters", "request", "req", "query", "command"}
_RETURNED = {"out", "output", "outputs", "result", "results", "response", "resp", "reply", "return", "returned"}
_RETURNED |= {"observation", "stdout", "answer", "completion"}
_ABOUT = {"description", "schema", "definition", "definitions", "metadata", "tags", "config", "headers", "stacktrace"}
_HAS_ROLE = re.compile(r'"(?:role": ?"|type": ?"(?=human"|ai"))(\w+)"').findall


class Unread:
    """For spans of one shape. Only the first with each set of names is looked at, so the others cost a look-up."""

    def __init__(self, decode: Decode, known: Container[str], lacking: list[str]) -> None:
        self._decode, self._known, self._lacking = decode, known, lacking
        self._found: dict[str, dict[str, str] | None] = {}

    def among(self, names: str, attributes: Attributes) -> dict[str, str] | None:
        """The attribute that seems to hold each fact."""
        if names not in self._found and len(self._found) < _FORMS:
            self._found[names] = self._search(attributes) or None
        return self._found.get(names)

    def _search(self, attributes: Attributes) -> dict[str, str]:
        found: dict[str, str] = {}
        nameless = []
        for key in sorted(attributes):
            text = self._decode(attributes[key]) if key not in self._known else None
            if _is_content(text) and len(key) <= MAX_LABEL and key.isprintable():
                words = [word.lower() for word in _WORDS(key)]
                last = next((word for word in reversed(words) if word not in _FILLERS), "")
                is_model = self._lacking[0] in ("prompt", "response")
                fact = _of_model(last, str(text)) if is_model else _of_tool(last)
                if fact in self._lacking:
                    found.setdefault(fact, key)
                elif not (fact or is_model or _ABOUT.intersection(words)):
                    is_body = type(parse(text)) in (dict, list) or not _FILLERS.isdisjoint(words[-1:])
                    nameless += [key] if is_body else []
        if len(nameless) == 1 and [fact for fact in self._lacking if fact not in found] == ["result"]:
            found["result"] = nameless[0]
        return found


def lacking(kind: Kind, name: str, plan: Plan) -> list[str]:
    """Those of FACTS that such a span could have, and for which it has no known attribute."""
    if kind == "tool":
        has = {
            "arguments": plan.first("arguments"),
            "result": plan.first("result") or plan.named_for(name, OWN_RESULTS),
        }
    elif kind == "model" and not any(key.startswith("gen_ai.") and "/" in key for key in plan.present):  # in events
        outputs = map(plan.first, ("response", "response_text", "response_calls"))
        has = {
            "prompt": plan.first("prompt") or "".join(plan.present.intersection(NUMBERED_PROMPTS)),
            "response": "".join([*outputs, *plan.present.intersection(NUMBERED_OUTPUTS)]),
        }
    else:
        return []
    return [fact for fact, key in has.items() if not key]


def _is_content(text: object) -> bool:
    return type(text) is str and text not in ("", "true", "false") and not is_placeholder(text) and number(text) is None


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
