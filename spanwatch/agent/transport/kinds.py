"""Tells what an open span is. Many are given their attributes only after they start, or as they end."""

from opentelemetry.sdk.trace import ReadableSpan

from spanwatch.spans.privacy import Redactor

MOST_NAMES = 4096
LONGEST_NAME = 200
# Until a span of this instrumentor ends, it has only a class's or a tool's name.
_SILENT_SCOPE = "openinference.instrumentation.langchain"


class Kinds:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._learned: dict[tuple[str, str], str] = {}

    def learn(self, span: ReadableSpan, kind: str) -> None:
        """Remember what a span with this scope and name turned out to be."""
        if kind == "other":
            self._learned.pop(_key(span), None)
            return
        if len(self._learned) >= MOST_NAMES:
            self._learned.clear()
        self._learned[_key(span)] = kind

    def of(self, span: ReadableSpan) -> str:
        """Its kind so far, or "unknown" for what may be any part of an agent, a tool included."""
        scope, name = key = _key(span)
        kind: str = self._redactor.kind_at_start(span.name, dict(span.attributes or {}))
        if kind == "other":
            # The conventions name a span after its operation.
            kind = self._redactor.kind_at_start(name, {"gen_ai.operation.name": name})
        if kind == "other" or (scope == _SILENT_SCOPE and kind != "model"):
            return self._learned.get(key, "unknown" if scope == _SILENT_SCOPE else "other")
        return kind


def by_callback(span: ReadableSpan) -> bool:
    """Whether the thread that opened this span may be only a callback's, and not the one that does its work."""
    return scope_of(span) == _SILENT_SCOPE


def scope_of(span: ReadableSpan) -> str:
    return span.instrumentation_scope.name if span.instrumentation_scope else ""


def _key(span: ReadableSpan) -> tuple[str, str]:
    return scope_of(span), span.name[:LONGEST_NAME]
