"""What Slack is told when one cause moves several signs."""

from msgspec import Struct

from spanwatch.settings import Settings
from spanwatch.streams.rehearsal import Rehearsal
from tests.detectors.vitals.fleet import Fleet

AGENTS = tuple("abcdef")


class Last(Struct):
    agent: str
    arrival: float


def slack(fleet):
    """The first line of each message about a fleet, and its agent."""
    rehearsal = Rehearsal(Settings())
    records = [each for each in fleet.simulation.records if getattr(each, "finding", each).scope == "fleet"]
    rehearsal.hear([Last("shop", fleet.simulation.now)], records)
    return [(post.text.partition("\n")[0], post.agent) for post in rehearsal.posts()]


def test_an_outage_that_also_fails_outcomes_is_one_incident():
    fleet = Fleet()
    for chance in (0.01, 1, 0.01):
        fleet.runs(100, tool_fails=chance)
    assert {finding.detector for finding in fleet.findings} == {"tool_failure_rate", "vitals"}
    assert slack(fleet) == [
        ("get_order is failing in shop", "shop"),
        ("Back to normal: Failures of get_order in shop", "shop"),
    ]


def test_what_outlasts_the_outage_is_told_after_all():
    fleet = Fleet()
    for facts in ({"tool_fails": 0.01}, {"tool_fails": 1}, {"tool_fails": 0, "fails": 1}):
        fleet.runs(100, **facts)
    assert slack(fleet)[2:] == [("More runs end in failure in shop", "shop")]


def test_a_failing_model_that_crashes_six_agents_is_one_incident():
    fleet = Fleet()
    fleet.runs(300, agent=fleet.any_of(*AGENTS))
    fleet.runs(100, agent=fleet.any_of(*AGENTS), model_fails=1)
    assert len(fleet.findings) > 2 * len(AGENTS)
    assert slack(fleet) == [("Calls of gpt-4o are failing", None)]


def test_a_release_that_moves_several_signs_is_one_incident():
    fleet = Fleet()
    fleet.runs(100, tool_fails=0, agent_version="1")
    fleet.runs(100, every=300, tokens=12_000, cut=0.3, tool_fails=0.5, agent_version="2")
    assert len(fleet.findings) >= 3
    assert len(slack(fleet)) == 1


def test_other_causes_and_other_agents_are_incidents_of_their_own():
    fleet = Fleet()
    for agent in ("shop", "help"):
        fleet.runs(100, agent=agent, tool_fails=0, agent_version="1")
    for agent in ("shop", "help"):
        fleet.runs(300, agent=agent, tool_fails=0, tokens=9000, agent_version="2")
    fleet.runs(20, tool_fails=1, tokens=9000, agent_version="2")
    assert [agent for _, agent in slack(fleet)] == ["shop", "help", "shop"]
