"""What `empty_result` and `truncation` keep of a run's answer."""

from msgspec import Struct

from spanwatch.spans.step import Step


class CheckedAnswer(Struct, array_like=True, frozen=True, gc=False):
    end: float
    span_id: str
    admits: bool
    unsupported: int | None


def later_answer(known: CheckedAnswer | None, step: Step) -> CheckedAnswer | None:
    """The run's last answer so far, given one more model call."""
    check = step.dialogue.answer if step.dialogue else None
    if check is None or step.failed:
        return known
    new = CheckedAnswer(step.end, step.span_id, check.admits, check.unsupported)
    return max(known or new, new, key=lambda one: (one.end, one.unsupported is not None))


def unsupported_claim(count: int) -> str:
    if count == 1:
        return "a figure, id or address that is in neither its prompt nor any result"
    return f"{count} figures, ids or addresses that are in neither its prompt nor any result"
