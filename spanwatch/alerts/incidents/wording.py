"""Puts an incident into words."""

from collections.abc import Iterator
from datetime import UTC, datetime
from urllib.parse import quote

from spanwatch.alerts.incidents.incident import Briefing, IncidentState
from spanwatch.alerts.message import Event, Fuse, Message, Outcome
from spanwatch.alerts.store import digest
from spanwatch.alerts.text import clip
from spanwatch.records import FindingRecord

# For each outcome, the most pressing first: a title's ending, a sentence for one run, and words for a count of many.
_OUTCOMES: dict[Outcome, tuple[str, str, str]] = {
    "ignored": ("kill ignored", "The kill was ignored: the run is still sending spans.", "ignored the kill"),
    "unheard": ("kill unheard", "The kill went unheard: the run may still be going.", "left the kill unheard"),
    "fuse": ("kill withheld", "The run was not stopped: the fuse withheld its kill.", "held by the fuse, not stopped"),
    "paused": ("kills paused", "The run was not stopped: kills are paused.", "not stopped as kills are paused"),
    "stale": ("not stopped", "The run was not stopped: its spans came too late.", "seen too late to stop"),
    "shadow": (
        "would be killed",
        "Shadow mode: this run would have been stopped.",
        "would have been stopped (shadow mode)",
    ),
    "signalled": ("killed", "The run was killed; its agent has yet to confirm.", "killed and yet to confirm"),
    "stopped": ("stopped", "The run was killed, and its agent confirmed that it stopped.", "killed and stopped"),
    "finished": ("finished", "The run had ended by itself before its kill could stop it.", "ended before the kill"),
    "withdrawn": ("kill withdrawn", "An operator spared the run after its kill was sent.", "spared after the kill"),
    "spared": ("spared", "The run was not stopped: an operator spared it.", "spared by an operator"),
    "steered": ("steered", "The run was not stopped for this; its agent was offered a hint.", "offered a hint"),
    "reported": ("", "The run was not stopped for this.", "not stopped for this"),
}
_FUSE = {
    "withholding": "The fuse is withholding kills: so many of this agent's runs drew one that the cause is likely a "
    "deployment, an outage or a wrong threshold. Its runs are NOT being stopped until that share falls. "
    "Budgets still hold.",
    "resumed": "Kills have resumed: the fuse no longer withholds them.",
}
_NOT_LISTENING = (
    "Kills only stop agents that use spanwatch.agent.connect() and watch.run(), or that listen for signals."
)
_DIGEST_LINES = 10


class Wording:
    def __init__(self, console_url: str, trace_url: str | None) -> None:
        self.console_url = console_url.rstrip("/")
        self.trace_url = trace_url

    def message(self, incident: IncidentState, destination: str, event: Event, now: float) -> Message:
        briefing = incident.briefings[destination]
        finding, state = briefing.latest, briefing.state(incident.fuse)
        was = briefing.told.severity if briefing.told else briefing.severity
        return Message(
            id="msg_" + digest(incident.id, destination, briefing.sequence),
            incident_id=incident.id,
            event=event,
            status="resolved" if event == "resolved" else "firing",
            title=_title(incident, briefing, event),
            summary=finding.summary or incident.detector,
            notes=list(_notes(incident, briefing, event, now)),
            advice=finding.advice,
            agent=incident.agent,
            detector=incident.detector,
            subject=incident.subject,
            scope=finding.scope,
            severity=briefing.severity,
            previous_severity=was if was != briefing.severity else None,
            action=briefing.action,
            count=briefing.count,
            outcomes=dict(briefing.outcomes),
            fuse=state.fuse,
            trace_ids=briefing.trace_ids,
            evidence=finding.evidence,
            dimensions=finding.dimensions,
            cost_usd=None if briefing.cost_usd is None else max(round(briefing.cost_usd, 6), 0.0),
            tokens=briefing.tokens,
            links=self._links(finding, None if event == "test" else incident.id),
            opened_at=_moment(incident.opened),
            timestamp=_moment(now),
        )

    def backlog(self, incidents: list[IncidentState], destination: str, now: float) -> Message:
        """One message in place of many that would all be old news."""
        incidents = sorted(incidents, key=lambda incident: -incident.briefings[destination].count)
        briefings = [incident.briefings[destination] for incident in incidents]
        opened = min(incident.opened for incident in incidents)
        lines = [
            f"{_title(incident, briefing, 'opened')}: {clip(briefing.latest.summary, 120)}"
            for incident, briefing in zip(incidents[:_DIGEST_LINES], briefings, strict=False)
        ]
        if len(incidents) > _DIGEST_LINES:
            lines.append(f"And {len(incidents) - _DIGEST_LINES:,} more.")
        key = digest(destination, [(incident.id, incident.briefings[destination].sequence) for incident in incidents])
        return Message(
            id=f"msg_{key}",
            incident_id=key,
            event="backlog",
            status="firing",
            title=f"{len(incidents):,} incidents found in a backlog",
            summary=f"spanwatch was up to {duration(now - opened)} behind. These happened in that time.",
            notes=lines,
            advice="Review them in the console. Any that happens again gets its own alert.",
            agent="",
            detector="backlog",
            scope="fleet",
            severity="warning",
            action="notify",
            count=sum(briefing.count for briefing in briefings),
            trace_ids=[trace_id for briefing in briefings[:5] for trace_id in briefing.trace_ids[:1]],
            links={"console": f"{self.console_url}/incidents"} if self.console_url else {},
            opened_at=_moment(opened),
            timestamp=_moment(now),
        )

    def _links(self, finding: FindingRecord, incident_id: str | None) -> dict[str, str]:
        links = {}
        trace_id = quote(finding.trace_id or "", safe="")
        if self.console_url and incident_id is None:
            links["console"] = self.console_url + "/"
        elif self.console_url:
            links["incident"] = f"{self.console_url}/incidents/{incident_id}"
            if trace_id:
                run = f"?run={quote(finding.run_id, safe='')}" if finding.run_id else ""
                links["run"] = f"{self.console_url}/runs/{trace_id}{run}"
        if self.trace_url and trace_id:
            span_id = quote(finding.span_id or "", safe="")
            links["trace"] = self.trace_url.replace("{trace_id}", trace_id).replace("{span_id}", span_id)
        return links


def duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(max(seconds, 0), 3), UTC)


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count:,} runs"


def _fuse_news(incident: IncidentState, briefing: Briefing) -> Fuse:
    """That kills are withheld is said in every message; that they have resumed, once."""
    fuse = briefing.state(incident.fuse).fuse
    return "" if fuse == "resumed" and briefing.told and briefing.told.fuse == fuse else fuse


def name_of(incident: IncidentState) -> str:
    name = incident.detector + (f" in {clip(incident.agent, 60)}" if incident.agent else "")
    return f"{name} ({clip(incident.subject, 40)})" if incident.subject else name


def _title(incident: IncidentState, briefing: Briefing, event: Event) -> str:
    title = name_of(incident)
    if event == "resolved":
        return f"Resolved: {title}"
    parts = [_runs(briefing.count)] if briefing.latest.scope == "run" and briefing.count > 1 else []
    if fuse := _fuse_news(incident, briefing):
        parts.append("the fuse is withholding kills" if fuse == "withholding" else "kills have resumed")
    else:
        outcome = next(outcome for outcome in _OUTCOMES if outcome in briefing.outcomes)
        if ending := _OUTCOMES[outcome][0]:
            some = briefing.outcomes[outcome]
            parts.append(ending if some == briefing.count else f"{ending}: {some:,}")
    return {"updated": "Update: ", "test": "Test: "}.get(event, "") + ", ".join([title, *parts])


def _notes(incident: IncidentState, briefing: Briefing, event: Event, now: float) -> Iterator[str]:
    finding, state, resolved = briefing.latest, briefing.state(incident.fuse), event == "resolved"
    present = [
        (briefing.outcomes[outcome], words) for outcome, words in _OUTCOMES.items() if outcome in briefing.outcomes
    ]
    if event == "test":
        yield "This is a test from `spanwatch alerts test`. Nothing is wrong."
    if resolved and finding.scope == "run":
        yield f"It has not happened again for {duration(now - incident.active)}."
    elif resolved:
        yield f"{incident.all_clear} It lasted {duration(incident.active - incident.opened)}.".lstrip()
    if finding.scope == "fleet":
        if briefing.count > 1 and not incident.merged:
            yield f"It has happened {briefing.count:,} times in this incident."
    elif briefing.count == 1:
        yield present[0][1][1]
    else:
        yield f"{_runs(briefing.count)}: " + "; ".join(f"{count:,} {words[2]}" for count, words in present) + "."
    if incident.held_back:
        yield f"Alerts about {_runs(incident.held_back)} that this affected were held back."
    if resolved:
        return
    if fuse := _fuse_news(incident, briefing):
        yield _FUSE[fuse]
    if state.trouble:
        yield _NOT_LISTENING
    if incident.merged:
        latest = ", ".join(filter(None, (finding.agent, finding.subject)))
        yield f"These came too fast or too many for an incident each, so they share this one. Shown here: {latest}."
    if briefing.late:
        yield f"This is from a backlog: it happened {duration(now - finding.time)} ago."
    if incident.flaps and event == "opened":
        yield "It is back soon after it was resolved, so this time it stays open until it has been quiet for longer."
