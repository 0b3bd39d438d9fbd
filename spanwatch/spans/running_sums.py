"""Finds each call's own tokens, where every model span of a tool loop states the sum of the loop so far.

A call's share is what its sum adds to the one before it. If that span has not come, the share covers both calls, so
the total is right in any order of arrival.
"""

from msgspec import Struct

from spanwatch.protocol.step import Step

Tokens = tuple[int, int]  # input and output

_SLACK = 0.002  # a call may seem to start this long before the previous one has ended
_SIDE_BY_SIDE = 32  # loops under one parent
_LINKS_FOR_A_DOUBT = 3  # a lost span also leaves a doubt, so a long loop outweighs one


class RunningSum(Struct, array_like=True, frozen=True, order=True, gc=False):
    end: float
    span_id: str
    start: float
    input_tokens: int
    output_tokens: int
    goes_on: bool  # the model asked for tools

    @classmethod
    def of(cls, step: Step) -> "RunningSum":
        tokens = step.input_tokens or 0, step.output_tokens or 0
        return cls(step.end, step.span_id, step.start, *tokens, step.finish == "tool_calls")

    def may_follow(self, other: "RunningSum") -> bool:
        least_output = other.output_tokens + self.goes_on  # only a last answer can be empty
        grown = self.input_tokens >= other.input_tokens and self.output_tokens >= least_output
        return grown and other.end <= self.start + _SLACK


def shares(siblings: list[RunningSum], complete: bool) -> dict[str, Tokens]:
    """Each span's own tokens, for sorted spans that have one parent.

    A loop that the application runs by hand states each call by itself. Only `complete` spans can show that.
    """
    previous, unfinished = _link(siblings)
    if complete and not _look_like_sums(siblings, previous, unfinished):
        previous = {}
    own = {}
    for span in siblings:
        own[span.span_id] = span.input_tokens, span.output_tokens
        if before := previous.get(span.span_id):
            own[span.span_id] = span.input_tokens - before.input_tokens, span.output_tokens - before.output_tokens
    return own


def _link(siblings: list[RunningSum]) -> tuple[dict[str, RunningSum], list[RunningSum]]:
    """The span that each one follows, and the last span of each loop that has not ended. Loops may run side by side."""
    previous: dict[str, RunningSum] = {}
    unfinished: list[RunningSum] = []
    for span in siblings:
        if candidates := [last for last in unfinished[-_SIDE_BY_SIDE:] if span.may_follow(last)]:
            previous[span.span_id] = before = max(candidates, key=lambda last: last.input_tokens)
            unfinished.remove(before)
        if span.goes_on:
            unfinished.append(span)
    return previous, unfinished


def _look_like_sums(siblings: list[RunningSum], previous: dict[str, RunningSum], unfinished: list[RunningSum]) -> bool:
    """Sums never fall. And a loop's second prompt holds its first, so its second sum is at least twice its first."""
    falls = sum(last is not siblings[-1] for last in unfinished)
    seconds = (
        (span, first) for span in siblings if (first := previous.get(span.span_id)) and first.span_id not in previous
    )
    too_small = sum(second.input_tokens < 2 * first.input_tokens for second, first in seconds)
    return _LINKS_FOR_A_DOUBT * (falls + too_small) <= len(previous)
