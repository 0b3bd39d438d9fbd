"""Which runs succeeded: by their `outcome` dimension, and by people's marks on findings."""

import json
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from spanwatch.common.errors import UserError
from spanwatch.detectors.outcome import failed
from spanwatch.detectors.run import Summary
from spanwatch.history.views.kills import VerdictLine, Verdicts


class Outcomes:
    """`successes` are the values of `outcome` that mean success. By default all do that name no failure."""

    def __init__(self, successes: Collection[str] = (), verdicts: Iterable[VerdictLine] = ()) -> None:
        self._successes = {value.strip().lower() for value in successes}
        self._marks: dict[str, bool] = {}
        self.marked: set[str] = set()  # the traces whose marks were used
        for verdict in verdicts:
            if verdict.detector == "loop" and not verdict.right:
                self._marks[verdict.trace_id] = True
            elif verdict.detector == "loop" and verdict.action == "kill":  # a right alert is no reason to kill
                self._marks.setdefault(verdict.trace_id, False)

    def __call__(self, run: Summary) -> bool | None:
        if run.trace_id in self._marks:
            self.marked.add(run.trace_id)
            return self._marks[run.trace_id]
        outcome = run.dimensions.get("outcome", "").strip().lower()
        if not outcome:
            return False if run.failed else None
        return outcome in self._successes if self._successes else not failed(run)


def read_verdicts(path: Path) -> list[VerdictLine]:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), Verdicts).verdicts
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except msgspec.ValidationError as error:
        raise UserError(f"{path} does not hold what GET /api/verdicts gives: {error}") from None
    except (ValueError, RecursionError):
        raise UserError(f"{path} is not JSON") from None
