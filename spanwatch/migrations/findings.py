"""Findings and incidents of 0.1.0, which said only in their words whose they were."""

import re

from spanwatch.protocol.refusals import BUDGET

_ACCOUNT_WARNING = re.compile(r"The (\S+) (.+) has used .+ for the (?:day|month)\.", re.DOTALL)
_WARM_UP = "warm-up "  # and then the task type that a baseline was for


def dimensions_in_words(detector: str, subject: str, summary: str) -> dict[str, str]:
    if detector == BUDGET and (warning := _ACCOUNT_WARNING.fullmatch(summary)):
        return {warning[1]: warning[2]}
    if detector == "cost_spike" and subject.startswith(_WARM_UP):
        return {"task_type": subject.removeprefix(_WARM_UP)}
    return {}
