"""What a dialect says about a tool call in a way that no table of names can express."""

import re

from spanwatch.content.results.own_phrases import Phrases
from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.content.values import Attributes, Decode, is_placeholder, label
from spanwatch.protocol.step import Step
from spanwatch.spans.usage import Filler

_DENIAL = "Permission denied: the call was rejected."

_INTERPRETER = "python_interpreter"  # as smolagents' own messages name it
_LOGS, _LAST_VALUE = "Execution logs:\n", "Last output from code snippet:\n"
_CODE_FAILED = re.compile(r"Code execution (failed|exceeded)|Error in code parsing").match


class Oddities:
    def __init__(self, decode: Decode, phrases: Phrases) -> None:
        self._decode, self._phrases = decode, phrases

    def fillers(self, template: Step) -> list[Filler]:
        if template.dialect == "claude_code" and template.kind == "approval":
            return [self._claude_denial]
        if template.dialect == "claude_code" and template.name == "Read":
            return [self._claude_read]
        if template.source.endswith("smolagents") and template.kind == "step":
            return [self._smolagents_code]
        return []

    def _text(self, attributes: Attributes, key: str) -> str:
        value = self._decode(attributes[key]) if key in attributes else None
        return value if isinstance(value, str) else ""

    def _claude_denial(self, step: Step, attributes: Attributes) -> None:
        """Only this child of a tool's span knows of the denial, so it becomes another account of that call."""
        if self._text(attributes, "decision") == "reject":
            step.kind, step.name = "tool", label(self._text(attributes, "tool_name")) or "tool"
            step.call_id = label(self._text(attributes, "tool_use_id"))
            step.failed, step.error_type = True, "refused"
            step.result = reduce_result(_DENIAL, True, None, self._phrases)

    def _claude_read(self, step: Step, attributes: Attributes) -> None:
        """Edit and Write have a path too, but there it is the least of the arguments."""
        if step.arguments is None and (path := self._text(attributes, "file_path")):
            step.arguments = reduce_arguments({"file_path": path})

    def _smolagents_code(self, step: Step, attributes: Attributes) -> None:
        """A code agent's interpreter has no span. What it printed or raised is on the span of the whole step."""
        output, error = self._text(attributes, "output.value"), self._text(attributes, "exception/exception.message")
        # Where content is hidden, only the failures would show, and the interpreter would seem always to fail.
        if step.failed and _CODE_FAILED(error) and not is_placeholder(self._text(attributes, "input.value")):
            shown = error
        elif not step.failed and output.startswith(_LOGS):
            printed, _, last_value = output.removeprefix(_LOGS).partition(_LAST_VALUE)
            shown = (printed + ("" if last_value == "None" else last_value)).strip()
        else:
            return
        step.kind, step.name, step.whole_turn = "tool", _INTERPRETER, True
        if shown:  # code that prints nothing has not come back empty
            step.result = result = reduce_result(shown, step.failed, None, self._phrases)
            step.failed = step.failed or result.failed
            step.empty = result.empty and not step.failed
