"""Puts an incident into words."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, NamedTuple
from urllib.parse import quote

from spanwatch.alerts.incidents.incident import Briefing, IncidentState, Tally
from spanwatch.alerts.incidents.quiet import DigestLine
from spanwatch.alerts.message import Event, Fuse, Message, Outcome
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import digest
from spanwatch.alerts.text import clip
from spanwatch.common.figures import money
from spanwatch.control.records import FindingRecord
from spanwatch.detectors.wording import count


class OutcomeWords(NamedTuple):
    title: str  # its ending
    one: str  # a sentence for one run
    many: str  # after a count


# The most pressing first.
_OUTCOMES: dict[Outcome, OutcomeWords] = {
    "ignored": OutcomeWords("kill ignored", "The kill was ignored: the run went on making calls.", "ignored the kill"),
    "unheard": OutcomeWords(
        "kill unheard", "The kill went unheard: the run may still be going.", "left the kill unheard"
    ),
    "fuse": OutcomeWords(
        "kill withheld", "The run was not stopped: the fuse withheld its kill.", "held by the fuse, not stopped"
    ),
    "paused": OutcomeWords(
        "kills paused", "The run was not stopped: kills are paused.", "not stopped as kills are paused"
    ),
    "stale": OutcomeWords("not stopped", "The run was not stopped: its spans came too late.", "seen too late to stop"),
    "shadow": OutcomeWords(
        "would be killed",
        "Shadow mode: this run would have been stopped.",
        "would have been stopped (shadow mode)",
    ),
    "signalled": OutcomeWords(
        "kill sent", "A kill was sent; the agent has yet to confirm it.", "sent a kill, yet to confirm"
    ),
    "stopped": OutcomeWords(
        "stopped", "The run was killed, and its agent confirmed that it stopped.", "killed and stopped"
    ),
    "finished": OutcomeWords(
        "finished", "The run had ended by itself before its kill could stop it.", "ended before the kill"
    ),
    "withdrawn": OutcomeWords(
        "kill withdrawn", "An operator spared the run after its kill was sent.", "spared after the kill"
    ),
    "spared": OutcomeWords("spared", "The run was not stopped: an operator spared it.", "spared by an operator"),
    "steered": OutcomeWords("steered", "The run was not stopped for this; its agent took a hint.", "steered by a hint"),
    "reported": OutcomeWords("", "The run was not stopped for this.", "not stopped for this"),
}
_STEERED_SO_FAR = _OUTCOMES["steered"]._replace(
    one="Not stopped yet: its agent took a hint, and a kill may follow if this goes on."
)
_NOT_YET = OutcomeWords("not stopped yet", "Not stopped yet: a kill may follow if this goes on.", "not stopped yet")
_AFTER_A_PAUSE = OutcomeWords(
    "not stopped during a pause", "The run was not stopped during a pause of kills.", "not stopped during a pause"
)
_RESUMED = "Kills have resumed: the pause is over."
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
    def __init__(self, console_url: str) -> None:
        self.console_url = console_url.rstrip("/")

    def message(
        self, incident: IncidentState, destination: str, event: Event, now: float, settings: AlertSettings
    ) -> Message:
        briefing = incident.briefings[destination]
        finding, state = briefing.latest, briefing.state(incident)
        was = briefing.told.severity if briefing.told else briefing.severity
        return Message(
            id="msg_" + digest(incident.id, destination, briefing.sequence),
            incident_id=incident.id,
            event=event,
            status="resolved" if event == "resolved" else "firing",
            title=_title(incident, briefing, event),
            summary=_summary(incident, finding, event),
            notes=list(_notes(incident, briefing, event, now, settings.destinations[destination].quiet)),
            details=[] if event == "resolved" else list(_details(briefing)),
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
            cost_usd=briefing.spent,
            tokens=briefing.tokens,
            links=self._links(finding, None if event == "test" else incident.id, settings.trace_url),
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
        return self._roundup(
            key,
            opened,
            now,
            event="backlog",
            status="firing",
            title=f"{len(incidents):,} incidents found in a backlog",
            summary=f"spanwatch was up to {duration(now - opened)} behind. These happened in that time.",
            notes=lines,
            advice="Review them in the console. Any that happens again gets its own alert.",
            severity="warning",
            count=sum(briefing.count for briefing in briefings),
            trace_ids=[trace_id for briefing in briefings[:5] for trace_id in briefing.trace_ids[:1]],
        )

    def digest(self, lines: list[DigestLine], destination: str, now: float) -> Message:
        lines = sorted(lines, key=lambda line: -line.count)
        since, total = min(line.since for line in lines), sum(line.count for line in lines)
        notes = [
            f"{line.latest.detector} in {clip(line.agent, 60)}, {count(line.count, 'time')}. "
            f"The latest: {clip(line.latest.summary, 160)}"
            for line in lines[:_DIGEST_LINES]
        ]
        if rest := sum(line.count for line in lines[_DIGEST_LINES:]):
            notes.append(f"And {rest:,} more.")
        return self._roundup(
            digest(destination, "digest", since),
            since,
            now,
            event="digest",
            status="digest",
            title=f"Daily digest: {count(total, 'finding')} that could wait",
            summary=f"Each is about a single run, since {_moment(since):%d %b %H:%M} UTC.",
            notes=notes,
            severity="info",
            count=total,
        )

    def _roundup(self, key: str, opened: float, now: float, event: Event, **fields: Any) -> Message:
        """A message about several incidents."""
        return Message(
            id=f"msg_{key}",
            incident_id=key,
            event=event,
            agent="",
            detector=event,
            scope="fleet",
            action="notify",
            links={"console": f"{self.console_url}/incidents"} if self.console_url else {},
            opened_at=_moment(opened),
            timestamp=_moment(now),
            **fields,
        )

    def _links(self, finding: FindingRecord, incident_id: str | None, trace_url: str | None) -> dict[str, str]:
        links = {}
        trace_id = quote(finding.trace_id or "", safe="")
        if self.console_url and incident_id is None:
            links["console"] = self.console_url + "/"
        elif self.console_url:
            links["incident"] = f"{self.console_url}/incidents/{incident_id}"
            if trace_id:
                run = f"?run={quote(finding.run_id, safe='')}" if finding.run_id else ""
                links["run"] = f"{self.console_url}/runs/{trace_id}{run}"
        if trace_url and trace_id:
            span_id = quote(finding.span_id or "", safe="")
            links["trace"] = trace_url.replace("{trace_id}", trace_id).replace("{span_id}", span_id)
        return links


def duration(seconds: float) -> str:
    for size, unit in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(max(seconds, 0), 3), UTC)


def _fuse_news(incident: IncidentState, briefing: Briefing) -> Fuse:
    """That kills are withheld is said in every message; that they have resumed, once."""
    fuse = briefing.state(incident).fuse
    return "" if fuse == "resumed" and briefing.told and briefing.told.fuse == fuse else fuse


def name_of(incident: IncidentState) -> str:
    name = incident.detector + (f" in {clip(incident.agent, 60)}" if incident.agent else "")
    return f"{name} ({clip(incident.subject, 40)})" if incident.subject else name


def _outcomes(incident: IncidentState, tally: Tally, over: bool) -> list[tuple[int, OutcomeWords]]:
    """How many runs came to each end, in the words that are true now, the most pressing first."""
    if tally.latest.scope == "fleet":
        return []
    ends = {words: tally.outcomes.get(outcome, 0) for outcome, words in _OUTCOMES.items()}
    if not (over or tally.latest.capped):  # a kill may follow, for the runs that have not ended
        if tally.count == tally.going("steered") == 1:
            return [(tally.count, _STEERED_SO_FAR)]
        ends[_NOT_YET] = tally.going("reported")
        ends[_OUTCOMES["reported"]] -= ends[_NOT_YET]
    if over or incident.resumed:
        ends[_AFTER_A_PAUSE] = ends.pop(_OUTCOMES["paused"])
    return [(runs, words) for words, runs in ends.items() if runs]


def headline(incident: IncidentState, tally: Tally) -> str:
    for runs, words in _outcomes(incident, tally, bool(incident.resolved)):
        if words.title:
            return words.title if runs == tally.count else f"{words.title}: {runs:,}"
    return ""


def account(incident: IncidentState, tally: Tally, over: bool) -> str:
    """What became of the runs."""
    if not (outcomes := _outcomes(incident, tally, over)):
        return ""
    if tally.count == 1:
        return outcomes[0][1].one
    return f"{count(tally.count, 'run')}: " + "; ".join(f"{runs:,} {words.many}" for runs, words in outcomes) + "."


def _pause_has_ended(incident: IncidentState, briefing: Briefing) -> bool:
    """It is said once, to those who were told of the pause."""
    return bool(briefing.told and briefing.told.paused and incident.resumed)


def _title(incident: IncidentState, briefing: Briefing, event: Event) -> str:
    title = briefing.latest.title or name_of(incident)
    if event == "resolved":
        return incident.closing_title or f"Resolved: {title}"
    if briefing.latest.title:
        return title
    parts = [count(briefing.count, "run")] if briefing.latest.scope == "run" and briefing.count > 1 else []
    if fuse := _fuse_news(incident, briefing):
        parts.append("the fuse is withholding kills" if fuse == "withholding" else "kills have resumed")
    elif _pause_has_ended(incident, briefing) and briefing.outcomes.keys() == {"paused"}:
        parts.append("kills have resumed")
    elif ending := headline(incident, briefing):
        parts.append(ending)
    return {"updated": "Update: ", "test": "Test: "}.get(event, "") + ", ".join([title, *parts])


def closing(incident: IncidentState) -> str:
    """How an incident with a title of its own has ended, in its detector's words."""
    if not (incident.resolved and incident.total.latest.title):
        return ""
    return ". ".join(filter(None, (incident.closing_title.rstrip("."), incident.all_clear)))


def _speaks_for_itself(incident: IncidentState, finding: FindingRecord, event: Event) -> bool:
    return finding.scope == "fleet" and bool(finding.title or (event == "resolved" and incident.closing_title))


def _summary(incident: IncidentState, finding: FindingRecord, event: Event) -> str:
    if event == "resolved" and _speaks_for_itself(incident, finding, event):
        return incident.all_clear or "It is over."
    return finding.summary or incident.detector


def _details(briefing: Briefing) -> Iterator[str]:
    """What the summary leaves out. Built-in detectors put their evidence into words themselves."""
    finding = briefing.latest
    if finding.title:
        return
    runs = f" ({count(briefing.count, 'run')})" if finding.scope == "run" and briefing.count > 1 else ""
    # One run's figure may have moved on since the summary gave it.
    if briefing.spent is not None and (runs or "$" not in finding.summary):
        yield f"Cost so far{runs}: {money(briefing.spent)}"
    if briefing.tokens and (runs or "tokens" not in finding.summary):
        yield f"Tokens{runs}: {briefing.tokens:,}"
    evidence = finding.evidence if finding.custom else {}
    for name, value in [*evidence.items(), *finding.dimensions.items()]:
        if value is not None:
            yield f"{name.replace('_', ' ')}: {_figure(value)}"


def _figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return str(value)


def _notes(incident: IncidentState, briefing: Briefing, event: Event, now: float, quiet: bool) -> Iterator[str]:
    finding, state, resolved = briefing.latest, briefing.state(incident), event == "resolved"
    if event == "test":
        yield "This is a test from `spanwatch alerts test`. Nothing is wrong."
    if not _speaks_for_itself(incident, finding, event):
        yield from _counts(incident, briefing, resolved, now)
    if resolved:
        return
    if fuse := _fuse_news(incident, briefing):
        yield _FUSE[fuse]
    if _pause_has_ended(incident, briefing):
        yield _RESUMED
    if state.trouble:
        yield _NOT_LISTENING
    if incident.merged:
        latest = ", ".join(filter(None, (finding.agent, finding.subject)))
        yield f"These came too fast or too many for an incident each, so they share this one. Shown here: {latest}."
    if briefing.late:
        yield f"This is from a backlog: it happened {duration(now - finding.time)} ago."
    # A quiet destination may never have heard that it was resolved.
    if incident.flaps and event == "opened" and not (finding.title or quiet):
        yield "It is back soon after it was resolved, so this time it stays open until it has been quiet for longer."


def _counts(incident: IncidentState, briefing: Briefing, resolved: bool, now: float) -> Iterator[str]:
    scope = briefing.latest.scope
    if resolved and scope == "run":
        yield f"It has not happened again for {duration(now - (briefing.active or incident.active))}."
    elif resolved:
        yield f"{incident.all_clear} It lasted {duration(incident.active - incident.opened)}.".lstrip()
    if scope == "run":
        yield account(incident, briefing, resolved)
    elif briefing.count > 1 and not incident.merged:
        yield f"It has happened {briefing.count:,} times in this incident."
    if incident.held_back:
        yield f"Alerts about {count(incident.held_back, 'run')} that this affected were held back."
