"""Takes a run detector's finding through policy, drops repeats, and asks for its signal."""

from msgspec.structs import replace

from spanwatch.control.newcomers import is_newcomer
from spanwatch.control.policy import WASTEFUL, decide, is_raised
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.finding import STRENGTH, Action, Finding
from spanwatch.detectors.plugin import Plugin
from spanwatch.detectors.run import Totals
from spanwatch.engine import recurrences
from spanwatch.engine.context import Context
from spanwatch.engine.reports import SUBJECTS_A_RUN, TEXT, finding_id, record_of
from spanwatch.engine.run import RunState
from spanwatch.engine.signalling import Signalling
from spanwatch.engine.stage import Output
from spanwatch.settings import Settings


class RunFindings:
    def __init__(self, context: Context, output: Output, signalling: Signalling | None) -> None:
        self._context = context
        self._output = output
        self._signalling = signalling

    def report(self, run: RunState, plugin: Plugin, returned: object) -> None:
        finding = plugin.checked(returned)
        if finding is None:
            return
        action = decide(self._context.settings.policy, plugin, finding, run.agent, run.dimensions)
        if action != "record" and not finding.urgent and self._is_urgent(run, plugin, finding):
            finding = replace(finding, urgent=True)
        key = f"{plugin.name}/{finding.subject[:TEXT]}"
        reported = run.reported = run.reported or {}
        before = reported.get(key)
        if before is None and sum(known.startswith(f"{plugin.name}/") for known in reported) >= SUBJECTS_A_RUN:
            self._context.limits_hit["subjects_per_run"] += 1
        elif before is None or STRENGTH[action] > STRENGTH[before]:
            reported[key] = action
            if plugin.cls.escalates:
                skipped = list(STRENGTH)[STRENGTH[before or "record"] + 1 : STRENGTH[action]]
                self._output.records += [_record(run, key, plugin, finding, each) for each in skipped]
            self._report_new(run, key, plugin, finding, action)
        elif action != "record":
            if action == before and run.withheld and key in run.withheld:
                self._try_again(run, key, plugin, finding, action)
            # A timer or the run's close shows no new trouble.
            if (run.span_id and recurrences.is_due(run, key)) or recurrences.is_newly_urgent(run, key, finding):
                self._report_again(run, key, plugin, finding, action)

    def _is_urgent(self, run: RunState, plugin: Plugin, finding: Finding) -> bool:
        """The user has asked to hear of it, or the run is doing harm."""
        settings = self._context.settings
        if plugin.name in WASTEFUL and _is_harm(run.totals, settings) and _is_harm(run.firm_totals(), settings):
            return True
        asked = "action" in settings.detectors.get(plugin.name, ())
        return asked or is_raised(settings.policy, plugin.name, finding.tool, run.agent, run.dimensions)

    def _report_new(self, run: RunState, key: str, plugin: Plugin, finding: Finding, action: Action) -> None:
        signalling, record = self._signalling, _record(run, key, plugin, finding, action)
        self._output.records.append(record)
        if action == "record":
            return
        recurrences.note_said(run, key, finding.urgent)
        record.capped = not self._may_kill(run, plugin, finding)
        if signalling is None or action == "notify":
            return
        if not run.killed:
            record.withheld = signalling.safeguards.withheld(run, plugin, record.id)
            # The detector says it again if the run stays stuck, and by then the signal may be free to go.
            run.withheld = [other for other in run.withheld or () if other != key]
            if record.withheld:
                run.withheld.append(key)
            else:
                signalling.send(record, run, finding.hint[:TEXT])
        if action == "kill":
            signalling.drew_kill(run, plugin)

    def _report_again(self, run: RunState, key: str, plugin: Plugin, finding: Finding, action: Action) -> None:
        record = _record(run, key, plugin, finding, action)
        record.capped = not self._may_kill(run, plugin, finding)
        if self._signalling and key in (run.withheld or ()):
            record.withheld = self._signalling.safeguards.withheld(run, plugin, record.id)
        self._output.records.append(recurrences.recurrence(run, key, record))

    def closed(self, run: RunState) -> None:
        if self._signalling and run.reported:
            self._output.records += recurrences.of_closed_run(run)

    def _may_kill(self, run: RunState, plugin: Plugin, finding: Finding) -> bool:
        """Whether the run would be killed if what the finding says went on."""
        settings, worst = self._context.settings, replace(finding, action="kill")
        warns_first = plugin.cls._warns_of_kill(finding)
        allowed = decide(settings.policy, plugin, worst, run.agent, run.dimensions) == "kill"
        return warns_first and allowed and not settings.shadow

    def _try_again(self, run: RunState, key: str, plugin: Plugin, finding: Finding, action: Action) -> None:
        signalling = self._signalling
        if not (signalling and run.withheld) or run.killed:
            return
        record = _record(run, key, plugin, finding, action)
        if run.kills:  # what became of an earlier kill is filed under its id
            record.id = finding_id(record.id, str(len(run.kills)))
        if not signalling.safeguards.withheld(run, plugin, record.id):
            run.withheld.remove(key)
            self._output.records.append(record)
            signalling.send(record, run, finding.hint[:TEXT])


def _record(run: RunState, key: str, plugin: Plugin, finding: Finding, action: Action) -> FindingRecord:
    record = record_of(finding_id(run.key, key, action), plugin, finding, action, run.agent, run.now, run)
    record.newcomer = is_newcomer(run)
    return record


def _is_harm(totals: Totals, settings: Settings) -> bool:
    unpriced = totals.cost_usd is None or totals.unpriced_calls > 0
    alerts = settings.alerts
    return (totals.cost_usd or 0.0) > alerts.harm_usd or (unpriced and totals.tokens > alerts.harm_tokens)
