"""Keeps a run's running sums, and says how each new one changes the calls' own tokens."""

from bisect import insort

from msgspec import Struct

from spanwatch.protocol.step import Step
from spanwatch.spans.running_sums import RunningSum, Tokens, shares

SIBLINGS = 128  # the latest of one parent
PARENTS = 1024


class RunningSums(Struct, array_like=True, gc=False):
    by_parent: dict[str, list[RunningSum]] = {}
    complete: bool = False  # the run is closed

    def add(self, step: Step) -> dict[str, Tokens]:
        """By how much each span's share has changed. The step's own had been nothing."""
        siblings = self.by_parent[step.parent_id] = self.by_parent.pop(step.parent_id, [])
        before = shares(siblings, self.complete)
        insort(siblings, RunningSum.of(step))
        after = shares(siblings, self.complete)
        del siblings[:-SIBLINGS]
        if len(self.by_parent) > PARENTS:
            del self.by_parent[next(iter(self.by_parent))]
        return {
            span_id: _minus(share, before.get(span_id, (0, 0)))
            for span_id, share in after.items()
            if share != before.get(span_id)
        }

    def set_complete(self, complete: bool) -> dict[str, Tokens]:
        """By how much each span's share changes as the run closes or opens again."""
        changes: dict[str, Tokens] = {}
        for siblings in self.by_parent.values() if complete != self.complete else ():
            before = shares(siblings, self.complete)
            changes |= {key: _minus(share, before[key]) for key, share in shares(siblings, complete).items()}
        self.complete = complete
        return changes


def _minus(one: Tokens, other: Tokens) -> Tokens:
    return one[0] - other[0], one[1] - other[1]
