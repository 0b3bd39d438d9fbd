"""Takes erased values out of the run stage, and keeps them from coming back with a late or repeated span.

An erased run that may still be going is watched as before, with stand-ins for its values.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from spanwatch.engine.context import Context
from spanwatch.engine.kept import KeptRuns
from spanwatch.engine.run import RunState
from spanwatch.protocol.step import Step


class Erasing:
    def __init__(self, context: Context, kept: KeptRuns) -> None:
        self._context, self._erasures, self._kept = context, context.erasures, kept

    def review(self, runs: Iterable[RunState]) -> None:
        """Erase the traces of those that are covered."""
        for trace_id in dict.fromkeys(
            [run.trace_id for run in runs if self._erasures.cover(run.dimensions, run.since)]
        ):
            self._erase(trace_id)

    def screen(self, batch: Iterable[Step]) -> Iterator[Step]:
        """The stage must have taken each step before it asks for the next."""
        for step in batch:
            if step.dimensions and self._is_erased(step):
                self._erase(step.trace_id)
                self._context.erased_steps += 1
                yield replace(step, dimensions=self._erasures.hide(step.dimensions))
            else:
                yield step

    def _is_erased(self, step: Step) -> bool:
        if _mark(step.trace_id) in self._kept.gone:
            return True
        if not self._erasures.cover(step.dimensions, 0.0):  # nearly all: no order has ever named its values
            return False
        began = min([step.since, *(run.since for run in self._kept.of_trace(step.trace_id))])
        return self._erasures.cover(step.dimensions, began)

    def _erase(self, trace_id: str) -> None:
        self._kept.touched[_mark(trace_id)] = None
        self._kept.gone.put(_mark(trace_id), None)
        for run in self._kept.of_trace(trace_id):
            if run.status == "finished":
                self._kept.closed.drop(run.key)
            elif (hidden := self._erasures.hide(run.dimensions)) != run.dimensions:
                run.dimensions, run.name = hidden, ""
                self._kept.touched[run.key] = run


def _mark(trace_id: str) -> str:
    """It is kept among the keys of the runs that are gone, and is no run's key."""
    return f"erased {trace_id}"
