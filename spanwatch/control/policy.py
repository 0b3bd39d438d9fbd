"""Decides how far a finding may go."""

from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import model_validator

from spanwatch.detectors.finding import STRENGTH, Action, Finding, Severity
from spanwatch.detectors.plugin import Plugin
from spanwatch.section import Section
from spanwatch.spans.patterns import fits

SEVERITY: dict[Action, Severity] = {"record": "info", "notify": "warning", "steer": "warning", "kill": "critical"}


class Rule(Section):
    """One `[[policy]]` table. Its conditions are patterns, and the first rule that matches decides."""

    agent: str = "*"
    detector: str = "*"
    tool: str = "*"
    dimensions: dict[str, str] = {}
    max_action: Action | None = None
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
            and all(key in dimensions and fits(dimensions[key], want) for key, want in self.dimensions.items())
        )


def decide(
    rules: Sequence[Rule], plugin: Plugin, finding: Finding, agent: str, dimensions: Mapping[str, str]
) -> Action:
    action, ceiling = finding.action, plugin.max_action
    for rule in rules:
        if rule.matches(agent, plugin.name, finding.tool, dimensions):
            if rule.raise_to:
                return action if action == "record" else max(action, rule.raise_to, key=STRENGTH.__getitem__)
            # Only a rule that names a detector can lift its ceiling: a broad one must not arm custom detectors.
            if rule.max_action and (rule.detector == plugin.name or STRENGTH[rule.max_action] < STRENGTH[ceiling]):
                ceiling = rule.max_action
            break
    return action if STRENGTH[action] <= STRENGTH[ceiling] else ceiling
