"""What the stages of one process share: the settings in force, the detectors, and what fleets have published."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, get_args
from zlib import crc32

from spanwatch.common.errors import UserError
from spanwatch.common.problems import suggestion
from spanwatch.control.erasures import Erasures
from spanwatch.control.newcomers import RecentRuns
from spanwatch.control.records import AnyRecord
from spanwatch.control.safeguards import Safeguards
from spanwatch.detectors.base import BaseDetector, Detector, FleetDetector
from spanwatch.detectors.loading import extractors_of, load_detectors
from spanwatch.detectors.plugin import Hook, Plugin
from spanwatch.detectors.states import DetectorStates
from spanwatch.intake.otlp import Intake
from spanwatch.prices import Prices
from spanwatch.protocol.step import Kind
from spanwatch.settings import Settings

FleetKey = tuple[str, str, str]  # detector, agent, subject
Hooks = list[tuple[Plugin, str, Hook]]

FLEET_HOOKS = "on_step", "on_close", "on_report", "on_verdict", "on_timer"


class Context:
    def __init__(
        self, settings: Settings, clock: Callable[[], float] | None = None, extra: Iterable[type[BaseDetector]] = ()
    ) -> None:
        """Without a clock nothing is live: there are findings, but no signals."""
        self.live = clock is not None
        self.safeguards = Safeguards(clock) if clock else None
        self.orders = self.safeguards.orders if self.safeguards else None
        self.erasures = self.orders.erasures if self.orders else Erasures()
        self.erased_steps = 0  # that came after their erasure
        self.published: dict[FleetKey, Any] = {}
        self.on_publish: Callable[[FleetKey], None] = lambda key: None
        self.limits_hit: Counter[str] = Counter()
        self.duplicates = 0
        self._extra = list(extra)
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Raises UserError, and changes nothing, if the settings do not fit the detectors."""
        plugins = load_detectors([*settings.load, *self._extra], settings.detectors)
        names = {plugin.name for plugin in plugins} | settings.detectors.keys()
        for number, rule in enumerate(settings.policy):
            if rule.detector not in names and not set("*?") & set(rule.detector):
                raise UserError(f"policy[{number}].detector: none has that name{suggestion(rule.detector, names)}")
        intake = Intake(settings.mapping, extractors_of(plugins), settings.phrases)
        prices = Prices(settings.prices)
        own = [Plugin(RecentRuns, RecentRuns.name, {}, "record", timed=False)]
        if self.safeguards:
            self.safeguards.configure(settings.shadow, settings.fuse.model_dump())
            own += self.safeguards.plugins
        self.settings, self.plugins, self.intake, self.prices = settings, plugins, intake, prices
        # Timers that were set under other settings than these must be set again.
        self.timing = crc32(repr((settings.load, settings.detectors, settings.runs)).encode())
        self.run_plugins = [plugin for plugin in plugins if issubclass(plugin.cls, Detector)]
        self.run_detectors = tuple(plugin.name for plugin in self.run_plugins)
        self.fleet_plugins = {plugin.key: plugin for plugin in plugins + own if issubclass(plugin.cls, FleetDetector)}
        self.detector_states = DetectorStates(self.run_plugins)
        self.on_step = _by_kind(_hooks(self.run_plugins, "on_step"))
        self.on_plain_step = _by_kind(_hooks([plugin for plugin in self.run_plugins if not plugin.dormant], "on_step"))
        self.on_update = _by_kind(_hooks(self.run_plugins, "on_update"))
        self.on_close = _hooks(sorted(self.run_plugins, key=lambda plugin: plugin.cls._closes_last), "on_close")
        self.on_timer = _hooks(self.run_plugins, "on_timer")
        self.timer = {key: plugin.method("timer") for plugin, key, _ in self.on_timer}
        fleets = self.fleet_plugins.values()
        self.fleet_hooks = {name: {p.key: hook for p in fleets if (hook := p.hook(name))} for name in FLEET_HOOKS}
        self.step_subjects = _by_kind([(p, p.key, p.method("step_subject")) for p in fleets if p.hook("on_step")])
        self.run_subjects = [(p, p.key, p.method("run_subject")) for p in fleets if p.hook("on_close")]

    def hear(self, record: AnyRecord) -> None:
        """Take in an order, ahead of the stages."""
        if self.orders:
            self.orders.hear(record)

    def publish(self, key: FleetKey, value: Any) -> None:
        if value is None:
            self.published.pop(key, None)
        else:
            self.published[key] = value
        self.on_publish(key)


def _hooks(plugins: list[Plugin], name: str) -> Hooks:
    return [(plugin, plugin.key, hook) for plugin in plugins if (hook := plugin.hook(name))]


def _by_kind(hooks: Hooks) -> dict[str, Hooks]:
    def wants(plugin: Plugin, kind: str) -> bool:
        return kind != "other" if plugin.cls.kinds is None else kind in plugin.cls.kinds

    return {kind: [hook for hook in hooks if wants(hook[0], kind)] for kind in get_args(Kind)}
