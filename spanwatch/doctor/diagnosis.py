"""Joins an agent's problems to its detectors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

from msgspec import Struct

from spanwatch.detectors.plugin import Plugin
from spanwatch.doctor import cures
from spanwatch.doctor.checks import CHECKS, Problem
from spanwatch.doctor.survey import Survey, survey
from spanwatch.prices import Prices
from spanwatch.protocol.step import Step

Published = Mapping[tuple[str, str, str], Any]  # by fleet detector, agent and subject

# Built-in detectors that hear more kinds than they can do without.
_NEEDS = {"loop": ("tool",), "empty_result": ("tool", "retrieval"), "truncation": ("model",), "cost_spike": ("model",)}


class Sight(Struct):
    """How well one detector sees one agent."""

    detector: str
    state: Literal["works", "limited", "blind"]
    reason: str = ""


class Lesson(Struct):
    """Something that a detector has learned of one agent."""

    detector: str
    text: str


class Diagnosis(Struct):
    agent: str
    dialects: list[str]  # the most used first
    spans: dict[str, int]  # by kind
    detectors: list[Sight]
    problems: list[Problem]
    learned: list[Lesson] = []


def diagnose(steps: Iterable[Step], detectors: list[Plugin], prices: Prices, published: Published) -> list[Diagnosis]:
    """One diagnosis an agent. Services that only lie on an agent's path are left out."""
    plugins = [plugin for plugin in detectors if plugin.key == plugin.name]  # companions go with their owners
    surveys = survey(steps, prices)
    agents = {name: one for name, one in surveys.items() if one.dialects} or surveys
    diagnoses = {name: _diagnosis(name, agents[name], plugins) for name in sorted(agents)}
    # One mapping for all agents, since a settings file can have only one.
    mapping = cures.mapping({pair for agent in agents.values() for pair in agent.unread})
    for problem in (problem for diagnosis in diagnoses.values() for problem in diagnosis.problems):
        problem.settings = mapping if problem.code == "unread_content" else ""
    for agent, lesson in _lessons(detectors, published):
        if agent in diagnoses:
            diagnoses[agent].learned.append(lesson)
    return list(diagnoses.values())


def _lessons(detectors: list[Plugin], published: Published) -> Iterator[tuple[str, Lesson]]:
    plugins = {plugin.key: plugin for plugin in detectors}
    for (key, agent, subject), value in sorted(published.items()):
        if plugin := plugins.get(key):
            try:
                if text := plugin.cls.explain(subject, value):
                    yield agent, Lesson(plugin.name, str(text))
            except Exception as error:
                plugin.raised(error)


def _diagnosis(name: str, agent: Survey, plugins: list[Plugin]) -> Diagnosis:
    problems = list(_problems(name, agent, plugins))
    return Diagnosis(
        name,
        [dialect for dialect, _ in agent.dialects.most_common()],
        dict(agent.kinds.most_common()),
        [_sight(plugin, agent, problems) for plugin in plugins],
        problems,
    )


def _problems(name: str, agent: Survey, plugins: list[Plugin]) -> Iterator[Problem]:
    if not any(agent.kinds[kind] for kind in ("model", "tool", "agent")):
        yield Problem(
            "no_agent_spans",
            "No span is a model call, a tool call or an agent, so these traces make no runs.",
            "Instrument the framework (docs/guides/connect/frameworks.md), or give your spans' kinds under [mapping].",
            blinds=tuple(plugin.name for plugin in plugins),
        )
        return
    if name.startswith("unknown_service"):
        yield Problem(
            "unnamed", "The agent has no name, so it shares baselines with all such agents.", "Set OTEL_SERVICE_NAME."
        )
    yield from filter(None, (check(agent) for check in CHECKS))
    if not agent.with_features and (needy := tuple(plugin.name for plugin in plugins if plugin.cls.extractors)):
        yield Problem(
            "no_features",
            f"No span has a feature from the extractors of {', '.join(needy)}.",
            "If the agent uses spanwatch.agent, pass the same extractors to connect(extractors=...): content does"
            " not reach the server. Otherwise check that content is on, and see spanwatch_extractor_errors_total.",
            blinds=needy,
        )


def _sight(plugin: Plugin, agent: Survey, problems: list[Problem]) -> Sight:
    name = plugin.name
    if reasons := [problem.summary for problem in problems if name in problem.blinds]:
        return Sight(name, "blind", reasons[0])
    kinds = _NEEDS.get(name) or plugin.cls.kinds
    in_messages = (agent.told_tools and "tool" in (kinds or ())) or (agent.with_reply and name == "loop")
    if kinds and not in_messages and not any(agent.kinds[kind] for kind in kinds):
        return Sight(name, "blind", f"There are no spans of its kinds ({', '.join(sorted(kinds))}).")
    if name == "quality" and not agent.scored:
        return Sight(name, "blind", "No span has an evaluation score, such as spanwatch.score.NAME.")
    reasons = [problem.summary for problem in problems if _limits(problem, plugin)]
    return Sight(name, "limited", reasons[0]) if reasons else Sight(name, "works")


def _limits(problem: Problem, plugin: Plugin) -> bool:
    # Extractors read content, so a detector that has them misses the runs that lack it.
    return plugin.name in problem.limits or (problem.code == "content_in_part" and bool(plugin.cls.extractors))
