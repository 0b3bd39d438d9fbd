"""The fleet stage: one detector instance for each agent and subject, fed by the runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from spanwatch.common.maps import BoundedMap
from spanwatch.control.erasures import is_stand_in, whose
from spanwatch.control.policy import decide
from spanwatch.control.records import AnyRecord, Erasure, FindingRecord, Recurrence
from spanwatch.detectors.finding import STRENGTH, Action, Finding
from spanwatch.detectors.plugin import Plugin, SavedState
from spanwatch.detectors.run import VERSIONS, only
from spanwatch.engine.context import Context, FleetKey
from spanwatch.engine.observation import Observation, Origin
from spanwatch.engine.outages import Outages
from spanwatch.engine.reports import SUBJECTS_A_RUN, finding_id, record_of
from spanwatch.engine.stage import Output, Stage, State
from spanwatch.engine.timers import SLOTS_A_SECOND, Timers

Publish = Callable[[FleetKey, Any], None]

ESTABLISHED = 20  # observations, after which a flood of new names cannot push an instance out
PUBLISHED_BYTES = 64 * 1024
AGENTS_A_FINDING = 100


class Episode(Struct, array_like=True, gc=False):
    began: str  # tells this episode's ids from those of the last
    action: Action
    last_seen: float
    tool: str
    agent: str = ""  # the only one affected, where the detector spans agents


class SavedInstance(Struct, array_like=True, gc=False):
    state: SavedState
    heard: int
    last_heard: float
    episodes: dict[str, Episode]
    value: Any
    since: float = 0.0


class Instance(Struct, eq=False):
    """What detectors know as `Fleet`."""

    key: FleetKey
    agent: str
    subject: str
    stage: "Fleets"
    plugin: Plugin
    detector: Any
    owner: dict[str, str]  # the dimension and value that it is about, if any
    now: float
    last_heard: float
    since: float  # with an owner, when the earliest of its runs began
    heard: int = 0
    episodes: dict[str, Episode] = {}
    value: Any = None
    slot: int = 0  # in the timer wheel
    trace_id: str = ""  # these two are of the run at hand
    dimensions: dict[str, str] = {}

    @property
    def detectors(self) -> tuple[str, ...]:
        return self.stage.context.run_detectors

    @property
    def versions(self) -> dict[str, str]:
        return only(self.dimensions, VERSIONS)

    def publish(self, value: object) -> None:
        # Through the codec, so that runs see on every host what they would see across Kafka.
        data = _encode(value)
        if len(data) > PUBLISHED_BYTES:
            raise ValueError(f"a published value may take {PUBLISHED_BYTES // 1024} KiB at most")
        self.value = msgspec.msgpack.decode(data)
        self.stage.publish(self.key, self.value)


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(SavedInstance).decode


class Fleets(Stage[Observation]):
    def __init__(
        self, context: Context, share: float = 1.0, *, output: Output | None = None, publish: Publish | None = None
    ) -> None:
        """`publish` joins it to a run stage in the same process. Without it, published values are output."""
        self.context = context
        self.instances: dict[FleetKey, Instance] = {}
        self._touched: set[FleetKey] = set()  # since the last checkpoint
        self._output = output or Output()
        self.publish = publish or self._send_published
        self._share = share
        self._timers: Timers[FleetKey] = Timers()
        self.outages = Outages()
        # For each detector, its new instances and its established ones, the oldest first.
        self._queues: defaultdict[tuple[str, bool], BoundedMap[FleetKey, Instance]] = defaultdict(
            lambda: BoundedMap(on_drop=lambda _, instance: self._drop(instance))
        )

    @property
    def due(self) -> float:
        """Until then `advance` has nothing to do."""
        return max(self._timers.due, self.outages.over)

    def take(self, batch: Iterable[Observation]) -> None:
        for each in batch:
            self.observe(each.detector, each.agent, each.subject, each.hook, each.argument(), each)
            self.outages.note(each.now)

    def hear(self, record: AnyRecord) -> None:
        """Only an erasure is for every fleet stage. A verdict comes to its own, as an observation."""
        if isinstance(record, Erasure):
            cover = self.context.erasures.cover
            for instance in [it for it in self.instances.values() if cover(it.owner, it.since)]:
                self._drop(instance)
            digests = [record.digest, *record.linked]
            self._touched.update(key for key, it in self.instances.items() if it.detector._erase(digests))

    def drain(self) -> Output:
        return self._output.drain()

    def _send_published(self, key: FleetKey, value: Any) -> None:
        self._output.published[key] = value

    def observe(self, name: str, agent: str, subject: str, hook: str, value: Any, origin: Origin) -> None:
        key = name, agent, subject
        instance = self.instances.get(key) or self._create(key, origin)
        if instance is None:
            return
        if instance.owner:
            if self._is_erased(instance, origin):
                return
            instance.since = min(instance.since, origin.since)
        self._touched.add(key)
        instance.now = instance.last_heard = origin.now
        instance.trace_id, instance.dimensions = origin.trace_id, origin.dimensions
        instance.heard += 1
        if instance.heard % ESTABLISHED == 0:
            self._dequeue(instance)
            self._enqueue(instance)
            if self._next_look(instance) * SLOTS_A_SECOND < instance.slot - 1:
                self._schedule(instance)  # it has become busier, and wants its timer sooner
        if function := self.context.fleet_hooks[hook].get(name):
            try:
                finding = function(instance.detector, instance, value)
            except BaseException as error:
                instance.plugin.raised(error)
                return
            if finding is not None:
                self._report(instance, finding, origin.span_id)

    def _create(self, key: FleetKey, origin: Origin) -> Instance | None:
        plugin = self.context.fleet_plugins.get(key[0])
        if plugin is None:
            return None
        if not isinstance(key[2], str) or len(key[2]) > 1000:
            plugin.fault("error", "a subject must be text of at most 1,000 characters")
            return None
        instance = self._new(key, plugin, plugin.new(), origin.now)
        return None if instance.owner and self._is_erased(instance, origin) else self._admit(instance)

    def _new(self, key: FleetKey, plugin: Plugin, detector: Any, now: float) -> Instance:
        return Instance(key, key[1], key[2], self, plugin, detector, plugin.cls._owner(key[2]), now, now, now)

    def _is_erased(self, instance: Instance, origin: Origin) -> bool:
        """An erased run adds nothing to what is kept under one of its values."""
        hidden = any(map(is_stand_in, instance.owner.values()))
        return hidden or self.context.erasures.cover(instance.owner, origin.since)

    def _admit(self, instance: Instance) -> Instance:
        self.instances[instance.key] = instance
        self._enqueue(instance)
        self._schedule(instance)
        return instance

    def _enqueue(self, instance: Instance) -> None:
        queue = self._queues[instance.key[0], instance.heard >= ESTABLISHED]
        queue.limit = self.context.settings.limits.names * instance.plugin.cls._room * self._share + 1
        if dropped := queue.put(instance.key, instance):
            self.context.limits_hit["names"] += dropped

    def _dequeue(self, instance: Instance) -> None:
        for established in (False, True):
            if instance.key in (queue := self._queues[instance.key[0], established]):
                queue.take(instance.key)

    def _drop(self, instance: Instance) -> None:
        for subject in list(instance.episodes):
            self._resolve(instance, subject, Finding("No longer watched."))
        instance.detector._dropped(instance)
        key = instance.key
        del self.instances[key]
        self._dequeue(instance)
        self._timers.cancel(key, instance.slot)
        self._touched.add(key)
        if instance.value is not None:
            self.publish(key, None)

    def _schedule(self, instance: Instance) -> None:
        self._timers.cancel(instance.key, instance.slot)
        instance.slot = self._timers.set(instance.key, self._next_look(instance))

    def _next_look(self, instance: Instance) -> float:
        cls, deadline = instance.plugin.cls, self.outages.deadline
        when = deadline(instance.last_heard, cls._forget_after(instance.subject))
        if instance.key[0] in self.context.fleet_hooks["on_timer"]:
            when = min(when, instance.now + max(instance.detector._timer_seconds(instance.now), 1.0))
        for episode in instance.episodes.values():
            when = min(when, deadline(episode.last_seen, cls.resolve_after))
        return float(min(when, instance.now + 86400))

    def advance(self, now: float) -> None:
        if now < self.due:
            return
        self.outages.note(now)
        # All that is due comes out first, so that a long gap fires each timer once.
        for key, _ in list(self._timers.fire(now)):
            instance = self.instances.get(key)
            if instance is None:
                continue
            instance.now, instance.trace_id, instance.dimensions = now, "", {}
            cls = instance.plugin.cls
            if function := self.context.fleet_hooks["on_timer"].get(key[0]):
                self._touched.add(key)
                try:
                    self._report(instance, function(instance.detector, instance), None)
                except BaseException as error:
                    instance.plugin.raised(error)
            for subject, episode in list(instance.episodes.items()):
                if self.outages.deadline(episode.last_seen, cls.resolve_after) <= now:
                    self._resolve(instance, subject, Finding("It has not been seen again."))
            if self.outages.deadline(instance.last_heard, cls._forget_after(instance.subject)) <= now:
                self._drop(instance)
            else:
                self._schedule(instance)

    def excuse(self, since: float, until: float) -> None:
        if self.outages.add(since, until):  # the clock has been set back
            for instance in self.instances.values():
                instance.now, instance.last_heard = until, min(instance.last_heard, until)
                for episode in instance.episodes.values():
                    episode.last_seen = min(episode.last_seen, until)
                self._touched.add(instance.key)
                self._schedule(instance)

    def _report(self, instance: Instance, returned: object, span_id: str | None) -> None:
        for each in returned if isinstance(returned, list) else [returned]:
            if each is not None and (finding := instance.plugin.checked(each)):
                self._report_one(instance, finding, span_id)

    def _report_one(self, instance: Instance, finding: Finding, span_id: str | None) -> None:
        subject = finding.subject = finding.subject or instance.subject
        episode = instance.episodes.get(subject)
        if finding.resolved:
            if episode:
                self._resolve(instance, subject, finding)
            return
        # It is about many runs, so there is none to steer or kill.
        only_agent = finding.agents[0] if len(finding.agents) == 1 else ""
        agent = instance.agent or (episode.agent if episode else only_agent)
        decided = decide(self.context.settings.policy, instance.plugin, finding, agent, {})
        action: Action = "record" if decided == "record" else "notify"
        is_repeat = episode is not None and STRENGTH[action] <= STRENGTH[episode.action]
        if episode:
            episode.last_seen = instance.now
            if not is_repeat:
                episode.action = action
            elif not (finding.chart and action == "notify"):  # a chart is kept up to date
                return
        elif len(instance.episodes) >= SUBJECTS_A_RUN:
            self.context.limits_hit["subjects_per_run"] += 1
            return
        else:
            began = f"{instance.heard}/{instance.trace_id}/{span_id}/{instance.now if not instance.trace_id else ''}"
            episode = instance.episodes[subject] = Episode(began, action, instance.now, finding.tool, agent)
            self._schedule(instance)
        identity = finding_id(*instance.key, subject, episode.began, action)
        record = _record(identity, instance, finding, action, agent)
        record.trace_id, record.span_id = instance.trace_id or None, span_id
        self._output.records.append(Recurrence(id=identity, finding=record, time=record.time) if is_repeat else record)

    def _resolve(self, instance: Instance, subject: str, finding: Finding) -> None:
        episode = instance.episodes.pop(subject)
        self._touched.add(instance.key)
        finding.subject, finding.resolved, finding.tool = subject, True, episode.tool
        identity = finding_id(*instance.key, subject, episode.began, "resolved")
        self._output.records.append(_record(identity, instance, finding, "record", instance.agent or episode.agent))

    def adopt_settings(self) -> None:
        for key, instance in list(self.instances.items()):
            if plugin := self.context.fleet_plugins.get(key[0]):
                instance.plugin, instance.detector = plugin, plugin.adopt(instance.detector)
                self._schedule(instance)
            else:
                self._drop(instance)

    def state(self) -> Mapping[str, State]:
        return {"fleets": self, "fleet outages": self.outages}

    def needs_saving(self) -> bool:
        return False

    def changed(self) -> list[FleetKey]:
        keys = list(self._touched)
        self._touched.clear()
        return keys

    def keys(self) -> list[FleetKey]:
        return list(self.instances)

    def dump(self, key: FleetKey) -> bytes | None:
        if (it := self.instances.get(key)) is None:
            return None
        state = it.plugin.dump(it.detector)
        return _encode(SavedInstance(state, it.heard, it.last_heard, it.episodes, it.value, it.since))

    def restore(self, key: FleetKey, value: bytes) -> None:
        if plugin := self.context.fleet_plugins.get(key[0]):
            saved = _decode(value)
            instance = self._new(key, plugin, plugin.restore(saved.state), saved.last_heard)
            instance.heard, instance.episodes, instance.since = saved.heard, saved.episodes, saved.since
            instance.value = saved.value if saved.state[0] == plugin.cls.version else None
            known = instance.value in (None, self.context.published.get(key))  # on Kafka most are
            if not (known or self.context.erasures.cover(instance.owner, instance.since)):
                self.publish(key, instance.value)
            self.outages.note(instance.last_heard)
            self._admit(instance)


def _record(identity: str, instance: Instance, finding: Finding, action: Action, agent: str) -> FindingRecord:
    record = record_of(identity, instance.plugin, finding, action, agent, instance.now, None)
    record.dimensions = finding.dimensions | instance.owner
    record.whose = whose(finding.dimensions, finding.since) | whose(instance.owner, instance.since)
    record.chart, record.agents = finding.chart, finding.agents[:AGENTS_A_FINDING]
    if finding.subject != instance.subject:
        record.fleet = finding_id(*instance.key)
    return record
