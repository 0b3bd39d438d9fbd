"""Reads what a tool or a retrieval was given and what came back, and tells empty, absent and redacted apart."""

from collections.abc import Callable, Sequence
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from spanwatch.content.results.own_phrases import Phrases
from spanwatch.content.results.reduction import is_valid, reduce_arguments, reduce_result
from spanwatch.content.values import Attributes, Decode, count, is_placeholder
from spanwatch.protocol import stamps
from spanwatch.protocol.step import Content, Step
from spanwatch.spans.usage import Filler
from spanwatch.spans.vocabulary import FIRST_DOCUMENT, OWN_ERRORS, OWN_RESULTS, Plan
from spanwatch.spans.wrappers import ToolCall, call_record, message_parts, under_name

_NO_ERROR = ("", "false", "none", "null", "{}", "[]")
_MAX_DIGEST = 2000
_decode_digest = msgspec.json.Decoder(Content).decode


class Calls:
    """Reads the tool calls of one plan."""

    def __init__(
        self, decode: Decode, plan: Plan, tool: str, unwrap: Sequence[Callable[[ToolCall], None]], phrases: Phrases
    ) -> None:
        self._decode, self._tool, self._unwrap, self._phrases = decode, tool, unwrap, phrases
        self._arguments, self._count = plan.first("arguments"), plan.first("result_count")
        # An exception event alone may have been handled.
        errors = [key for key in plan.keys["error_message"] if "/" not in key]
        self.error_key = errors[0] if errors else plan.named_for(tool, OWN_ERRORS)
        self._result = plan.first("result") or plan.named_for(tool, OWN_RESULTS)
        if self._arguments.endswith("input.messages") or self._result.endswith("output.messages"):
            self._unwrap = [message_parts, call_record, *unwrap]
        self._has_documents = FIRST_DOCUMENT in plan.present

    @property
    def has_content(self) -> bool:
        return bool(self._arguments or self._result or self._count or self.error_key or self._has_documents)

    def read(self, attributes: Attributes) -> ToolCall:
        decode = self._decode
        call = ToolCall(
            decode(attributes[self._arguments]) if self._arguments else None,
            decode(attributes[self._result]) if self._result else None,
        )
        for unwrap in self._unwrap:
            unwrap(call)
        under_name(self._tool, call)
        arguments, result = call.arguments, call.result
        if type(arguments) is str and is_placeholder(arguments):
            call.arguments, call.redacted = None, True
        if type(result) is str and is_placeholder(result):
            call.result, call.redacted = None, True
        return call

    def whole(self, attributes: Attributes) -> ToolCall:
        """As `read`, with a retrieval's documents for its result."""
        call = self.read(attributes)
        if call.result is None and self._has_documents:
            call.result = self._documents(attributes)
        return call

    def fill(self, step: Step, attributes: Attributes) -> None:
        call = self.read(attributes)
        step.redacted = call.redacted
        if call.arguments is not None:
            step.arguments = reduce_arguments(call.arguments)
        if call.paused or step.paused:
            step.paused, step.failed = True, False
            return
        failed, empty = step.failed or call.failed, False
        if call.result is None and self._has_documents:
            call.result = self._documents(attributes)
        if call.result is not None:
            step.result = result = reduce_result(call.result, failed, call.arguments, self._phrases)
            failed, empty = failed or result.failed, result.empty
            if self._has_documents and not (failed or result.listing):
                step.result = replace(result, listing=True)
        if self.error_key and str(self._decode(attributes[self.error_key]) or "").lower() not in _NO_ERROR:
            failed = True
        if self._count and count(self._decode(attributes[self._count])) == 0:
            empty = True
        step.failed = failed
        step.empty = empty and not failed and not self._has_documents

    def _documents(self, attributes: Attributes) -> list[object] | None:
        """The texts of a retrieval's documents, where each has attributes of its own. None if they are redacted."""
        keys = (FIRST_DOCUMENT.replace(".0.", f".{place}.") for place in range(len(attributes)))
        texts = [self._decode(attributes[key]) for key in takewhile(attributes.__contains__, keys)]
        return None if is_placeholder(str(texts[0])) else [{"document": text} for text in texts]


def digests(decode: Decode, plan: Plan) -> Filler:
    """Reads the fingerprints that stand in for content on a span that was reduced inside the agent."""
    has_arguments, has_result = stamps.ARGUMENTS in plan.present, stamps.RESULT in plan.present

    def content(raw: object) -> Content | None:
        text = decode(raw)
        try:
            found = _decode_digest(text) if isinstance(text, str) and len(text) < _MAX_DIGEST else None
        except (ValueError, RecursionError):
            return None
        return found if found and is_valid(found) else None

    def fill(step: Step, attributes: Attributes) -> None:
        if has_arguments:
            step.arguments = content(attributes[stamps.ARGUMENTS])
        if has_result:
            step.result = content(attributes[stamps.RESULT])

    return fill
