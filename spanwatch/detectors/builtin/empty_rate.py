"""A tool that has started to return nothing."""

from spanwatch.detectors.builtin.trends.change import Change
from spanwatch.detectors.builtin.trends.detector import Details, ToolTrend
from spanwatch.detectors.builtin.trends.sign import Sign
from spanwatch.detectors.finding import Finding
from spanwatch.detectors.run import VERSIONS, Fleet

EMPTY = Sign(
    name="empty_results",
    subject="",
    label="Empty results of {subject}",
    title="{subject} is coming back empty in {agent}",
    advice="Check its index or data source, its permissions, and whether its arguments have changed.",
    least=0.2,
    suspects=VERSIONS,
)


class EmptyRate(ToolTrend):
    """One instance for each agent and tool. A sample is a run, and says whether the tool gave it nothing at all."""

    version = 2
    signs = {EMPTY.name: EMPTY}

    def on_report(self, fleet: Fleet, value: bool) -> list[Finding] | None:
        return self.watch(fleet, [(EMPTY, value, value)], fleet.versions)

    def details(self, fleet: Fleet, change: Change) -> Details:
        before, after = change.before[EMPTY.name], change.after[EMPTY.name]
        return "", "", {"empty": round(after.amount), "runs": after.samples, "usual_rate": round(before.average, 4)}
