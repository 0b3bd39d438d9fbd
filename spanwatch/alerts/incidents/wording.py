"""Puts an incident into words."""

from collections.abc import Iterator
from datetime import UTC, datetime
from urllib.parse import quote

from spanwatch.alerts.incidents.incident import Group, Thread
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

    def message(self, group: Group, destination: str, event: Event, now: float) -> Message:
        thread = group.threads[destination]
        found, state = thread.latest, thread.state(group.fuse)
        was = thread.told.severity if thread.told else thread.severity
        return Message(
            id="msg_" + digest(group.id, destination, thread.sequence),
            incident_id=group.id,
            event=event,
            status="resolved" if event == "resolved" else "firing",
            title=_title(group, thread, event),
            summary=found.summary or group.detector,
            notes=list(_notes(group, thread, event, now)),
            advice=found.advice,
            agent=group.agent,
            detector=group.detector,
            subject=group.subject,
            scope=found.scope,
            severity=thread.severity,
            previous_severity=was if was != thread.severity else None,
            action=thread.action,
            count=thread.count,
            outcomes=dict(thread.outcomes),
            fuse=state.fuse,
            trace_ids=thread.trace_ids,
            evidence=found.evidence,
            dimensions=found.dimensions,
            cost_usd=None if thread.cost_usd is None else max(round(thread.cost_usd, 6), 0.0),
            tokens=thread.tokens,
            links=self._links(found, None if event == "test" else group.id),
            opened_at=_moment(group.opened),
            timestamp=_moment(now),
        )

    def backlog(self, groups: list[Group], destination: str, now: float) -> Message:
        """One message in place of many that would all be old news."""
        groups = sorted(groups, key=lambda group: -group.threads[destination].count)
        threads = [group.threads[destination] for group in groups]
        opened = min(group.opened for group in groups)
        lines = [
            f"{_title(group, thread, 'opened')}: {clip(thread.latest.summary, 120)}"
            for group, thread in zip(groups[:_DIGEST_LINES], threads, strict=False)
        ]
        if len(groups) > _DIGEST_LINES:
            lines.append(f"And {len(groups) - _DIGEST_LINES:,} more.")
        key = digest(destination, [(group.id, group.threads[destination].sequence) for group in groups])
        return Message(
            id=f"msg_{key}",
            incident_id=key,
            event="backlog",
            status="firing",
            title=f"{len(groups):,} incidents found in a backlog",
            summary=f"spanwatch was up to {duration(now - opened)} behind. These happened in that time.",
            notes=lines,
            advice="Review them in the console. Any that happens again gets its own alert.",
            agent="",
            detector="backlog",
            scope="fleet",
            severity="warning",
            action="notify",
            count=sum(thread.count for thread in threads),
            trace_ids=[trace_id for thread in threads[:5] for trace_id in thread.trace_ids[:1]],
            links={"console": f"{self.console_url}/incidents"} if self.console_url else {},
            opened_at=_moment(opened),
            timestamp=_moment(now),
        )

    def _links(self, found: FindingRecord, incident_id: str | None) -> dict[str, str]:
        links = {}
        trace_id = quote(found.trace_id or "", safe="")
        if self.console_url and incident_id is None:
            links["console"] = self.console_url + "/"
        elif self.console_url:
            links["incident"] = f"{self.console_url}/incidents/{incident_id}"
            if trace_id:
                run = f"?run={quote(found.run_id, safe='')}" if found.run_id else ""
                links["run"] = f"{self.console_url}/runs/{trace_id}{run}"
        if self.trace_url and trace_id:
            span_id = quote(found.span_id or "", safe="")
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


def _fuse_news(group: Group, thread: Thread) -> Fuse:
    """That kills are withheld is said in every message; that they have resumed, once."""
    fuse = thread.state(group.fuse).fuse
    return "" if fuse == "resumed" and thread.told and thread.told.fuse == fuse else fuse


def _title(group: Group, thread: Thread, event: Event) -> str:
    title = group.detector + (f" in {clip(group.agent, 60)}" if group.agent else "")
    if group.subject:
        title += f" ({clip(group.subject, 40)})"
    if event == "resolved":
        return f"Resolved: {title}"
    parts = [_runs(thread.count)] if thread.latest.scope == "run" and thread.count > 1 else []
    if fuse := _fuse_news(group, thread):
        parts.append("the fuse is withholding kills" if fuse == "withholding" else "kills have resumed")
    else:
        outcome = next(outcome for outcome in _OUTCOMES if outcome in thread.outcomes)
        if ending := _OUTCOMES[outcome][0]:
            some = thread.outcomes[outcome]
            parts.append(ending if some == thread.count else f"{ending}: {some:,}")
    return {"updated": "Update: ", "test": "Test: "}.get(event, "") + ", ".join([title, *parts])


def _notes(group: Group, thread: Thread, event: Event, now: float) -> Iterator[str]:
    found, state, resolved = thread.latest, thread.state(group.fuse), event == "resolved"
    present = [(thread.outcomes[outcome], words) for outcome, words in _OUTCOMES.items() if outcome in thread.outcomes]
    if event == "test":
        yield "This is a test from `spanwatch alerts test`. Nothing is wrong."
    if resolved and found.scope == "run":
        yield f"It has not happened again for {duration(now - group.active)}."
    elif resolved:
        yield f"{group.all_clear} It lasted {duration(group.active - group.opened)}.".lstrip()
    if found.scope == "fleet":
        if thread.count > 1 and not group.merged:
            yield f"It has happened {thread.count:,} times in this incident."
    elif thread.count == 1:
        yield present[0][1][1]
    else:
        yield f"{_runs(thread.count)}: " + "; ".join(f"{count:,} {words[2]}" for count, words in present) + "."
    if group.held_back:
        yield f"Alerts about {_runs(group.held_back)} that this affected were held back."
    if resolved:
        return
    if fuse := _fuse_news(group, thread):
        yield _FUSE[fuse]
    if state.trouble:
        yield _NOT_LISTENING
    if group.merged:
        latest = ", ".join(filter(None, (found.agent, found.subject)))
        yield f"These came too fast or too many for an incident each, so they share this one. Shown here: {latest}."
    if thread.late:
        yield f"This is from a backlog: it happened {duration(now - found.time)} ago."
    if group.flaps and event == "opened":
        yield "It is back soon after it was resolved, so this time it stays open until it has been quiet for longer."
