"""What a dialect says about a tool call in a way that no table of names can express."""

import re

from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.content.values import is_placeholder, label
from spanwatch.protocol.step import Step
from spanwatch.spans.span import Filler, Span

_DENIAL = "Permission denied: the call was rejected."

_INTERPRETER = "python_interpreter"  # as smolagents' own messages name it
_LOGS, _LAST_VALUE = "Execution logs:\n", "Last output from code snippet:\n"
_CODE_FAILED = re.compile(r"Code execution (failed|exceeded)|Error in code parsing").match


def odd_fillers(template: Step) -> list[Filler]:
    if template.dialect == "claude_code" and template.kind == "approval":
        return [_claude_denial]
    if template.dialect == "claude_code" and template.name == "Read":
        return [_claude_read]
    return [_smolagents_code] if template.source.endswith("smolagents") and template.kind == "step" else []


def _claude_denial(step: Step, span: Span) -> None:
    """Only this child of a tool's span knows of the denial, so it becomes another account of that call."""
    if span.text("decision") == "reject":
        step.kind, step.name = "tool", label(span.text("tool_name")) or "tool"
        step.call_id = label(span.text("tool_use_id"))
        step.failed, step.error_type = True, "refused"
        step.result = reduce_result(_DENIAL, True, None, span.shape.exchanges.phrases)


def _claude_read(step: Step, span: Span) -> None:
    """Edit and Write have a path too, but there it is the least of the arguments."""
    if step.arguments is None and (path := span.text("file_path")):
        step.arguments = reduce_arguments({"file_path": path})


def _smolagents_code(step: Step, span: Span) -> None:
    """A code agent's interpreter has no span. What it printed or raised is on the span of the whole step."""
    output, error = span.text("output.value"), span.text("exception/exception.message")
    # Where content is hidden, only the failures would show, and the interpreter would seem always to fail.
    if step.failed and _CODE_FAILED(error) and not is_placeholder(span.text("input.value")):
        shown = error
    elif not step.failed and output.startswith(_LOGS):
        printed, _, last_value = output.removeprefix(_LOGS).partition(_LAST_VALUE)
        shown = (printed + ("" if last_value == "None" else last_value)).strip()
    else:
        return
    step.kind, step.name, step.whole_turn = "tool", _INTERPRETER, True
    if shown:  # code that prints nothing has not come back empty
        step.result = result = reduce_result(shown, step.failed, None, span.shape.exchanges.phrases)
        step.failed = step.failed or result.failed
        step.empty = result.empty and not step.failed
