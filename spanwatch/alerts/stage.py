"""The alerts stage: records in, notifications out. Its host saves its state and hands it the time."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from spanwatch.alerts import erasure, metrics
from spanwatch.alerts.delivery.courier import Courier
from spanwatch.alerts.delivery.finding_spans import FindingExporter
from spanwatch.alerts.delivery.heartbeat import beat
from spanwatch.alerts.delivery.outbox import Outbox, Setback
from spanwatch.alerts.delivery.transport import Produce, connect
from spanwatch.alerts.destinations.base import Transport
from spanwatch.alerts.incidents.dispatch import Dispatch
from spanwatch.alerts.incidents.expected import ExpectedAgents
from spanwatch.alerts.incidents.incident import TROUBLE, IncidentState
from spanwatch.alerts.incidents.incidents import Incidents
from spanwatch.alerts.incidents.tidy import tidy
from spanwatch.alerts.kills import KillWatch, KillWatches
from spanwatch.alerts.matching import LABELS, Match
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.store import Store
from spanwatch.control.erasures import Erasures, whose_finding
from spanwatch.control.orders import Orders
from spanwatch.control.records import (
    AnyRecord,
    Erasure,
    FindingRecord,
    Incident,
    Receipt,
    Recurrence,
    Resend,
    Signal,
    Silence,
)

_REVIEW_SECONDS = 0.5
_STALLED_SECONDS = 30  # without a call of advance(), the heartbeat stops
_STUCK_SECONDS = 600  # and so it does when a notification has waited this long

Job = Callable[[Transport], Coroutine[Any, Any, None]]


class Alerts:
    def __init__(
        self,
        settings: AlertSettings,
        console_url: str,
        produce: Produce | None = None,
        erasures: Erasures | None = None,
        orders: Orders | None = None,
    ) -> None:
        """`erasures` are those that its host knows of, and may be added to. `orders` tell when a pause ends."""
        self._erasures = Erasures() if erasures is None else erasures
        self._orders = orders
        self._produce = produce
        self._store = Store()
        self.outbox = Outbox(self._store)
        self._incidents = Incidents(self._store, settings)
        self.silences, self.clean = self._incidents.silences, self._incidents.clean
        self._dispatch = Dispatch(self._incidents, self.outbox, console_url)
        self._kills = KillWatches(self._store)
        self._expected = ExpectedAgents(self._store)
        self._exporter = FindingExporter()
        self._couriers: dict[str, Courier] = {}
        self._configured = asyncio.Event()
        self._receipts: list[Receipt] = []
        self._started = False
        self._reviewed = 0.0
        self._alive = time.monotonic()
        self._stuck = False
        self.configure(settings)

    def configure(self, settings: AlertSettings) -> None:
        self.settings = self._incidents.settings = settings
        before, self._couriers = self._couriers, {}
        for name, destination in settings.destinations.items():
            courier = before.get(name)
            if courier is None or courier.destination != destination:
                courier = Courier(name, destination, self.outbox, settings.retry_seconds)
                if name in before:  # new settings may be the cure, so do not sit out a back-off
                    for item in self.outbox.waiting[name].values():
                        item.next_try = 0.0
            courier.retry_seconds, courier.gone, courier.refusing = settings.retry_seconds, "", False
            self._couriers[name] = courier
        self._configured.set()

    def apply(self, records: Iterable[AnyRecord], now: float) -> None:
        self._start(now)
        erasing = False
        for record in sorted(records, key=_can_wait):
            erasing = erasing or self._calls_for_erasing(record)
            match record:
                case FindingRecord():
                    self._found(record, now)
                case Recurrence(ended=True):
                    self._incidents.end_run(record.finding)
                case Recurrence():
                    self._incidents.recur(record.finding, now)
                case Signal(action="kill"):
                    self._settle(self._kills.signal(record, now), now)
                case Receipt():
                    self._settle(self._kills.receipt(record, now), now)
                case Silence():
                    self.silences.apply(record, now)
                case Resend(dismiss=True):
                    self.outbox.dismiss(record.notification_id)
                case Resend():
                    self._resend(record, now)
                case Erasure():
                    self._erasures.add(record)
        if erasing:
            self._erase(now)
        # Only now, so that a first message knows all that came with its finding.
        self._dispatch.review_changed(now)

    def _calls_for_erasing(self, record: AnyRecord) -> bool:
        """An order does, and so does a record that comes after the order that covers it."""
        if not self._erasures:
            return isinstance(record, Erasure)
        if isinstance(finding := getattr(record, "finding", record), FindingRecord):
            return self._erasures.cover_any(whose_finding(finding))
        if isinstance(record, Silence):
            return self._erasures.silence(record) != record
        return isinstance(record, Erasure)

    def _erase(self, now: float) -> None:
        erasure.erase(self._store, self._erasures)
        self.silences.advance(now)

    def matched_by(self, match: Match) -> list[IncidentState]:
        """The firing incidents that a silence would mute."""
        firing = (incident for incident in self._incidents.by_key.values() if not incident.resolved)
        return [each for each in firing if any(self.silences.matches(match, labels) for labels in each.labels())]

    def silences_over(self, shown: Incident) -> list[Silence]:
        """Those in force that mute an incident, or would if it came back. Any thread may ask."""
        for incident in list(self._incidents.by_key.values()):
            if incident.id == shown.id:
                return self.silences.over_incident(incident)
        labels = {label: getattr(shown, label) for label in LABELS if hasattr(shown, label)}
        return [silence for silence in self.silences.active if self.silences.matches(silence.match, labels)]

    def finding_of(self, shown: Incident) -> FindingRecord | None:
        """The one that stands for an incident, clipped and masked. Any thread may ask."""
        return next((each.total.latest for each in list(self._incidents.by_key.values()) if each.id == shown.id), None)

    def setbacks(self) -> list[Setback]:
        """The destinations that alerts are not reaching. Any thread may ask."""
        return [setback for setback in self.outbox.setbacks() if setback.destination in self._couriers]

    def heard(self, agents: Iterable[str], now: float) -> None:
        names = set(agents)
        self._incidents.admission.heard(names, now)
        self._expected.heard(names, self.settings.expected_agents, now)

    def excuse(self, now: float) -> None:
        """The host could not hear until now, so agents get the same time to answer as after a start."""
        self._kills.listening_since = self._expected.listening_since = now

    def advance(self, now: float) -> None:
        self._start(now)
        self._alive = time.monotonic()
        if 0 <= now - self._reviewed < _REVIEW_SECONDS:
            return
        self._reviewed = now
        self.silences.advance(now)
        if self._orders:
            pauses = (order for order in self._orders.holds.values() if order.verb == "pause" and order.until > now)
            self._dispatch.paused = {self.clean(pause.agent) for pause in pauses}
        unheard = list(self._kills.overdue(self.settings.unheard_seconds, now))
        self._receipts += unheard
        self.apply([*unheard, *self._expected.review(self.settings.expected_agents, now)], now)
        self._dispatch.review_all(now)
        self._review_outbox(now)
        metrics.SILENCES.set(len(self.silences.active))

    def drain(self) -> list[AnyRecord]:
        records: list[AnyRecord] = [*self._dispatch.snapshots.values(), *self._receipts]
        self._dispatch.snapshots, self._receipts = {}, []
        return records

    def restore(self, key: str, value: bytes) -> None:
        self._store.restore(key, value)

    def changes(self) -> dict[str, bytes | None]:
        self.outbox.saving()
        return self._store.changes()

    def saved(self) -> None:
        self.outbox.saved()
        self._wake()

    @property
    def urgent(self) -> bool:
        """A notification waits for a save, or has just gone out and would go again after a crash."""
        return bool(self.outbox.unsaved) or self.outbox.delivered

    async def deliver(self) -> None:
        """Run a task for each destination, the heartbeat and the export of findings, as the settings change."""
        running: dict[object, asyncio.Task[None]] = {}
        async with connect(self._produce) as transport, asyncio.TaskGroup() as tasks:
            while True:
                self._configured.clear()
                jobs = self._jobs()
                for key in running.keys() - jobs:
                    running.pop(key).cancel()
                for key in jobs.keys() - running:
                    running[key] = tasks.create_task(jobs[key](transport))
                await self._configured.wait()

    def _jobs(self) -> dict[object, Job]:
        jobs: dict[object, Job] = {courier: courier.run for courier in self._couriers.values()}
        if heartbeat := self.settings.heartbeat:
            jobs[heartbeat] = partial(beat, heartbeat, self._healthy)
        if spans := self.settings.finding_spans:
            jobs[spans.url, *spans.headers.items()] = partial(self._exporter.run, spans)
        return jobs

    def _healthy(self) -> bool:
        refusing = any(courier.refusing for courier in self._couriers.values())
        return not (self._stuck or refusing) and time.monotonic() - self._alive < _STALLED_SECONDS

    def _start(self, now: float) -> None:
        if self._started:
            return
        self._started = True
        self.outbox.start()
        self._erase(now)  # the state may be older than an order
        self._incidents.start()
        self._kills.start(now)
        self.excuse(now)
        self._dispatch.start(now)
        self._wake()

    def _wake(self) -> None:
        for name, courier in self._couriers.items():
            if self.outbox.waiting[name]:
                courier.wake.set()

    def _found(self, found: FindingRecord, now: float) -> None:
        if found.resolved:
            self._incidents.clear(found, now)
            return
        if self.settings.finding_spans and found.trace_id:
            self._exporter.add(tidy(found, self.settings))
        if found.action == "record":
            return
        if found.action == "kill" and found.scope == "run" and found.trace_id and not found.withheld:
            self._found_kill(found, found.trace_id, now)
        elif found.action == "steer" and found.trace_id and not found.withheld:
            hint = self._kills.get(found.trace_id, found.id, now)
            hint.case = self._incidents.add(found, now)
            self._settle([hint], now)
        else:
            self._incidents.add(found, now)

    def _found_kill(self, found: FindingRecord, trace_id: str, now: float) -> None:
        kill = self._kills.get(trace_id, found.id, now)
        if kill.run_id is None:
            kill.run_id = found.run_id
        if kill.case:  # a repeat, which must not overrule a later kill of the run
            return
        if found.detector != "operator":
            kill.case = self._incidents.add(found, now, new_kill=kill.signalled)
        else:
            kill.found = tidy(found, self.settings)
        self._settle([kill, *self._kills.spread(trace_id)], now)

    def _settle(self, kills: list[KillWatch], now: float) -> None:
        for kill in kills:
            if kill.found and kill.status in TROUBLE:
                kill.case, kill.found = self._incidents.add(kill.found, now, new_kill=True), None
            if kill.case and kill.status:
                self._incidents.settle(kill.case, kill.status)
            elif kill.case and kill.steered:
                self._incidents.settle(kill.case, "steered")

    def _resend(self, request: Resend, now: float) -> None:
        if (item := self.outbox.failed.get(request.notification_id)) and item.destination in self._couriers:
            self._couriers[item.destination].gone = ""
        self.outbox.resend(request.notification_id, request.time, now)

    def _review_outbox(self, now: float) -> None:
        self._stuck = False
        for name, queue in list(self.outbox.waiting.items()):
            if name not in self._couriers:
                for item in list(queue.values()):
                    self.outbox.fail(item, "its destination is no longer in the settings", now)
                del self.outbox.waiting[name]
            age = now - min((item.created for item in queue.values()), default=now)
            self._stuck |= age > _STUCK_SECONDS
            metrics.WAITING.labels(name).set(len(queue))
            metrics.OLDEST.labels(name).set(age)
        metrics.FAILED.set(len(self.outbox.failed))


def _can_wait(record: AnyRecord) -> bool:
    """An outage holds back the run findings that come with it, and a finding must know whether it has a signal."""
    return not (isinstance(record, Signal) or (isinstance(record, FindingRecord) and record.scope == "fleet"))
