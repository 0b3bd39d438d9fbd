"""The way from a run detector's finding to its signal. `RunFindings.report` lists the steps."""

from msgspec.structs import replace

from spanwatch.control.newcomers import is_newcomer
from spanwatch.control.policy import WASTEFUL, decide, is_raised
from spanwatch.control.records import FindingRecord, Recurrence
from spanwatch.detectors.finding import STRENGTH, Action, Finding
from spanwatch.detectors.plugin import Plugin
from spanwatch.detectors.run import Totals
from spanwatch.engine.reports import SUBJECTS_A_RUN, TEXT, URGENT, finding_id, is_due, note_said, record_of
from spanwatch.engine.run import RunState
from spanwatch.engine.signalling import Signalling
from spanwatch.engine.stage import Output
from spanwatch.settings import Settings


class RunFindings:
    def __init__(self, output: Output, signalling: Signalling | None) -> None:
        self._output, self._signalling = output, signalling

    def report(self, run: RunState, plugin: Plugin, returned: object) -> None:
        # 1. It is checked, since a user's detector may return anything.
        if (finding := plugin.checked(returned)) is None:
            return
        # 2. Policy gives it its action, and says whether people hear of it at once.
        action = decide(run.context.settings.policy, plugin, finding, run.agent, run.dimensions)
        if action != "record" and not finding.urgent and _is_urgent(run, plugin, finding):
            finding = replace(finding, urgent=True)
        # 3. It is a repeat unless it is stronger than the last of its detector and subject.
        key = f"{plugin.name}/{finding.subject[:TEXT]}"
        reported = run.reported = run.reported or {}
        before = reported.get(key)
        if before and STRENGTH[action] <= STRENGTH[before]:
            if action != "record":
                self._repeat(run, key, plugin, finding, action)
            return
        if not before and sum(known.startswith(f"{plugin.name}/") for known in reported) >= SUBJECTS_A_RUN:
            run.context.limits_hit["subjects_per_run"] += 1
            return
        # 4. It is recorded, for alerts and history.
        reported[key] = action
        if plugin.cls.escalates:
            skipped = list(STRENGTH)[STRENGTH[before or "record"] + 1 : STRENGTH[action]]
            self._output.records += [_record(run, key, plugin, finding, each) for each in skipped]
        self._output.records.append(record := _record(run, key, plugin, finding, action))
        if action == "record":
            return
        note_said(run, key, finding.urgent)
        record.capped = not _may_kill(run, plugin, finding)
        if action == "notify" or not (signalling := self._signalling):
            return
        if not run.killed:
            # 5. A safeguard may withhold its signal. If the run stays stuck, a repeat of the finding tries again.
            record.withheld = signalling.safeguards.withheld(run, plugin, record.id)
            run.withheld = [other for other in run.withheld or () if other != key]
            if record.withheld:
                run.withheld.append(key)
            else:
                # 6. The signal goes out.
                signalling.send(record, run, finding.hint[:TEXT])
        # 7. The fuse counts the kill, whether or not it went out.
        if action == "kill":
            signalling.drew_kill(run, plugin)

    def _repeat(self, run: RunState, key: str, plugin: Plugin, finding: Finding, action: Action) -> None:
        """Try a withheld signal again, and now and then tell alerts that the finding still holds."""
        signalling, withheld = self._signalling, run.withheld or []
        if signalling and key in withheld and action == (run.reported or {})[key] and not run.killed:
            record = _record(run, key, plugin, finding, action)
            if run.kills:  # what became of an earlier kill is filed under its id
                record.id = finding_id(record.id, str(len(run.kills)))
            if not signalling.safeguards.withheld(run, plugin, record.id):
                withheld.remove(key)
                self._output.records.append(record)
                signalling.send(record, run, finding.hint[:TEXT])
        # A timer or the run's close shows no new trouble.
        if (run.span_id and is_due(run, key)) or (finding.urgent and URGENT + key not in (run.said_at or ())):
            record = _record(run, key, plugin, finding, action)
            record.capped = not _may_kill(run, plugin, finding)
            if signalling and key in withheld:
                record.withheld = signalling.safeguards.withheld(run, plugin, record.id)
            note_said(run, key, finding.urgent)
            self._output.records.append(Recurrence(id=record.id, finding=record, time=record.time))


def _is_urgent(run: RunState, plugin: Plugin, finding: Finding) -> bool:
    """The user has asked to hear of it, or the run is doing harm."""
    settings = run.context.settings
    if plugin.name in WASTEFUL and _is_harm(run.totals, settings) and _is_harm(run.firm_totals(), settings):
        return True
    asked = "action" in settings.detectors.get(plugin.name, ())
    return asked or is_raised(settings.policy, plugin.name, finding.tool, run.agent, run.dimensions)


def _may_kill(run: RunState, plugin: Plugin, finding: Finding) -> bool:
    """Whether the run would be killed if what the finding says went on."""
    settings, worst = run.context.settings, replace(finding, action="kill")
    allowed = decide(settings.policy, plugin, worst, run.agent, run.dimensions) == "kill"
    return plugin.cls._warns_of_kill(finding) and allowed and not settings.shadow


def _record(run: RunState, key: str, plugin: Plugin, finding: Finding, action: Action) -> FindingRecord:
    record = record_of(finding_id(run.key, key, action), plugin, finding, action, run.agent, run.now, run)
    record.newcomer = is_newcomer(run)
    return record


def _is_harm(totals: Totals, settings: Settings) -> bool:
    unpriced = totals.cost_usd is None or totals.unpriced_calls > 0
    alerts = settings.alerts
    return (totals.cost_usd or 0.0) > alerts.harm_usd or (unpriced and totals.tokens > alerts.harm_tokens)
