"""Holds the judge's scores to the floors and ceilings of `quality`.

They do not go to the run as a step: that would open it again, and show it to detectors and policies that can kill.
"""

from collections.abc import Iterator

from spanwatch.control.policy import decide
from spanwatch.control.records import FindingRecord, Judgement
from spanwatch.detectors.builtin.quality import Quality
from spanwatch.detectors.finding import Action
from spanwatch.engine.context import Context
from spanwatch.engine.reports import finding_id, record_of


def breaches(context: Context, judgement: Judgement, dimensions: dict[str, str]) -> Iterator[FindingRecord]:
    for plugin in context.run_plugins:
        if issubclass(plugin.cls, Quality) and (finding := plugin.new().check_bounds(judgement.scores, [])):
            finding.advice = "Read the conversation and the judge's reason on the run's page. The judge may be wrong."
            decided = decide(context.settings.policy, plugin, finding, judgement.agent, dimensions)
            action: Action = "record" if decided == "record" else "notify"
            identity = finding_id(judgement.trace_id, judgement.run_id, plugin.name, finding.subject)
            record = record_of(identity, plugin, finding, action, judgement.agent, judgement.time, None)
            record.scope, record.dimensions = "run", dimensions
            record.trace_id, record.run_id = judgement.trace_id, judgement.run_id
            yield record
