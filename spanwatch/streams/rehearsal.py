"""What a Slack channel would have received during a replay: the real alerts stage, on the spans' own clock."""

from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from spanwatch.alerts.destinations.slack import Slack
from spanwatch.alerts.stage import Alerts
from spanwatch.control.records import AnyRecord, FindingRecord, Receipt, Recurrence
from spanwatch.protocol.step import Step
from spanwatch.settings import Settings

TICK_SECONDS = 10.0
LULL_SHARE = 0.05  # of a pause between spans, by which the clock jumps, so that a pause of years is soon over
_NOWHERE = "http://slack.invalid/"


class Post(Struct, tag="message"):
    time: float
    status: str
    incident: str
    agent: str | None
    detector: str
    text: str


class Heard(Struct, gc=False):
    time: float
    agent: str


class Rehearsal:
    """Files come in any order, so it keeps what alerts must know, and plays that in order of time at the end."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._findings: list[FindingRecord | Recurrence] = []
        self._heard: dict[tuple[str, float], float] = {}  # for each agent and tick, its latest span's arrival

    def hear(self, steps: Sequence[Step], records: Iterable[AnyRecord]) -> None:
        for step in steps:
            tick = step.agent, step.arrival // TICK_SECONDS
            self._heard[tick] = max(step.arrival, self._heard.get(tick, 0.0))
        for record in records:
            if isinstance(record, Recurrence) or (isinstance(record, FindingRecord) and _is_news(record)):
                self._findings.append(record)

    def posts(self) -> Iterator[Post]:
        """Those of the first Slack destination in the settings, or else of one that no route names."""
        heard = [Heard(time, agent) for (agent, _), time in self._heard.items()]
        events = sorted([*heard, *self._findings], key=attrgetter("time"))
        if not events:
            return
        channel, end = _Channel(self._settings, events[0].time), max(event.time for event in heard)
        for event in events:
            yield from channel.wait_until(min(event.time, end))
            if isinstance(event, Heard):
                channel.alerts.heard([event.agent], channel.now)
            else:
                yield from channel.tell(event)


def _is_news(finding: FindingRecord) -> bool:
    return finding.resolved or finding.action != "record"


class _Channel:
    def __init__(self, settings: Settings, now: float) -> None:
        destinations = settings.alerts.destinations
        self._name = next((name for name, each in destinations.items() if isinstance(each, Slack)), _NOWHERE)
        only = {self._name: destinations.get(self._name) or Slack.model_validate({"url": _NOWHERE})}
        changes = {"destinations": only, "finding_spans": None}
        console_url = settings.server.public_url or f"http://{settings.server.http}"
        self.alerts = Alerts(settings.alerts.model_copy(update=changes), console_url)
        self.now = self._ticked = now
        self._shadow = settings.shadow
        self._stopped: set[tuple[str | None, str]] = set()

    def wait_until(self, time: float) -> Iterator[Post]:
        while (tick := self._ticked + max(TICK_SECONDS, LULL_SHARE * (self._ticked - self.now))) <= time:
            self._ticked = tick
            self.alerts.advance(tick)
            yield from self._take(tick)
        self.now = time

    def tell(self, record: FindingRecord | Recurrence) -> Iterator[Post]:
        """Each kill is taken as confirmed at once, so what its run went on to do would not have happened."""
        finding = record.finding if isinstance(record, Recurrence) else record
        run = finding.trace_id, finding.run_id
        if finding.scope == "run" and run in self._stopped:
            return
        records: list[AnyRecord] = [record]
        if record is finding and finding.action in ("steer", "kill") and self._shadow:
            records = [replace(finding, withheld="shadow")]
        elif record is finding and finding.action == "kill":
            self._stopped.add(run)
            records.append(Receipt(signal_id=finding.id, trace_id=finding.trace_id or "", status="stopped"))
        self.alerts.apply(records, self.now)
        yield from self._take(self.now)

    def _take(self, now: float) -> Iterator[Post]:
        outbox = self.alerts.outbox
        for item in list(outbox.waiting[self._name].values()):
            outbox.done(item)
            sent = item.message
            yield Post(now, sent.status, sent.incident_id, sent.agent or None, sent.detector, sent.whole())
        if self.alerts.drain():  # nobody saves its state, and the changes would pile up
            self.alerts.changes()
            self.alerts.saved()
