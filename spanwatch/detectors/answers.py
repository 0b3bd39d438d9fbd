"""What `empty_result` and `truncation` keep of a run's answer."""

from msgspec import Struct

from spanwatch.detectors.run import Call, Run
from spanwatch.protocol.step import Step
from spanwatch.spans.messages.answer import RECENT_TURNS


class CheckedAnswer(Struct, array_like=True, frozen=True, gc=False):
    end: float
    span_id: str
    admits: bool
    unsupported: int | None
    quotes: bool = False


def later_answer(known: CheckedAnswer | None, step: Step) -> CheckedAnswer | None:
    """The run's last answer so far, given one more model call."""
    check = step.dialogue.answer if step.dialogue else None
    if check is None or step.failed:
        return known
    if known and (known.end, known.unsupported is not None) >= (step.end, check.unsupported is not None):
        return known
    return CheckedAnswer(step.end, step.span_id, check.admits, check.unsupported, check.quotes)


def recent_turns(run: Run, answer: CheckedAnswer) -> list[list[Call]]:
    """The tool calls just before the answer, grouped by the reply that asked for them. The latest turn is first."""
    turns: list[list[Call]] = [[]]
    for call in reversed(run.calls()):
        if call.kind == "model" and turns[-1]:
            turns.append([])
        elif call.kind in ("tool", "retrieval") and call.end <= answer.end:
            turns[-1].append(call)
    return turns[:RECENT_TURNS]


def unsupported_claim(count: int) -> str:
    if count == 1:
        return "a figure, date, id or address that has no source"
    return f"{count} figures, dates, ids or addresses that have no source"
