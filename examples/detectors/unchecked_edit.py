"""A coding agent that changes files and then ends without a passing test run.

spanwatch serve --detector unchecked_edit:UncheckedEdit
"""

from spanwatch.detectors import Detector, Finding, Run, Step, state


class UncheckedEdit(Detector):
    kinds = {"tool"}

    edits: set[str] = {"edit_file", "write_file"}
    checks: set[str] = {"run_tests"}

    # Steps can arrive in any order, so keep their times and judge at the end.
    edited_at: float = state(0.0)
    checked_at: float = state(0.0)

    def on_step(self, run: Run, step: Step) -> Finding | None:
        if step.name in self.edits and not step.failed:
            self.edited_at = max(self.edited_at, step.start)
        elif step.name in self.checks and not step.failed:
            self.checked_at = max(self.checked_at, step.start)
        return None

    def on_close(self, run: Run) -> Finding | None:
        if self.edited_at <= self.checked_at or run.status != "finished" or run.failed or run.killed:
            return None
        return Finding("The run ended with no passing tests after its last edit.", advice="Test it before you merge.")
