"""Decides how far a finding may go."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import model_validator

from spanwatch.common.section import Section
from spanwatch.control.erasures import is_stand_in, may_fit
from spanwatch.detectors.finding import STRENGTH, Action, Finding, Severity
from spanwatch.detectors.plugin import Plugin
from spanwatch.spans.patterns import fits, has_wildcard

SEVERITY: dict[Action, Severity] = {"record": "info", "notify": "warning", "steer": "warning", "kill": "critical"}
WASTEFUL = ("loop", "cost_spike")  # while their findings hold, what the run spends is harm


class Rule(Section):
    """One `[[policy]]` table. Its conditions are patterns, and the first rule that matches decides."""

    agent: str = "*"  # a pattern for the agent's name
    detector: str = "*"  # a pattern for the detector's name
    tool: str = "*"  # a pattern for the tool or model at fault
    dimensions: dict[str, str] = {}  # those that the run must have, each with a pattern for its value
    max_action: Action | None = None  # the strongest action that is allowed
    raise_to: Action | None = None  # for findings that would at least notify

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if (self.max_action is None) == (self.raise_to is None):
            raise ValueError("set either max_action or raise_to")
        if self.raise_to and self.detector == "*":
            raise ValueError("raise_to needs a detector")
        return self

    def matches(self, agent: str, detector: str, tool: str, dimensions: Mapping[str, str]) -> bool:
        return (
            fits(agent, self.agent)
            and fits(detector, self.detector)
            and fits(tool, self.tool)
            and all(key in dimensions and may_fit(key, dimensions[key], want) for key, want in self.dimensions.items())
        )

    def apply(self, plugin: Plugin, action: Action) -> Action:
        if self.raise_to:
            return action if action == "record" else max(action, self.raise_to, key=STRENGTH.__getitem__)
        ceiling = self.max_action or plugin.max_action
        # Only a rule that names a detector can lift its ceiling: a broad one must not arm custom detectors.
        return _weakest(action, ceiling if self.detector == plugin.name else _weakest(ceiling, plugin.max_action))


def decide(
    rules: Sequence[Rule], plugin: Plugin, finding: Finding, agent: str, dimensions: Mapping[str, str]
) -> Action:
    for number, rule in enumerate(rules, 1):
        if rule.matches(agent, plugin.name, finding.tool, dimensions):
            action = rule.apply(plugin, finding.action)
            # Whether an erased value fits a wildcard cannot be told, so its run gets the benefit of the doubt.
            if any(is_stand_in(dimensions[key]) and has_wildcard(want) for key, want in rule.dimensions.items()):
                return _weakest(action, decide(rules[number:], plugin, finding, agent, dimensions))
            return action
    return _weakest(finding.action, plugin.max_action)


def is_raised(rules: Sequence[Rule], detector: str, tool: str, agent: str, dimensions: Mapping[str, str]) -> bool:
    """Whether the rule that decides is one that asks for more."""
    return next((bool(rule.raise_to) for rule in rules if rule.matches(agent, detector, tool, dimensions)), False)


def _weakest(one: Action, other: Action) -> Action:
    return one if STRENGTH[one] <= STRENGTH[other] else other
