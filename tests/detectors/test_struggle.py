from collections.abc import Sequence

from spanwatch.detectors.builtin.struggle import Struggle
from spanwatch.testing import Simulation, Trace, check_detector
from tests.detectors.loop.making import PAGE, READING, Turn, run

MAY_KILL = '[[policy]]\ndetector = "struggle"\nraise_to = "kill"'


def failing(turns: int) -> list[Turn]:
    """Each failure is another, so this is no loop."""
    return [("bash", f"try {number}", f"Error: problem {number * 7 + 100}") for number in range(turns)]


def ended(turns: Sequence[Turn], outcome: str | None = "success") -> Trace:
    return run(*turns).end(attributes={"task.outcome": outcome})


def after(*past: Trace, config: str = "", loop: bool = False) -> Simulation:
    simulation = Simulation(None if loop else Struggle, config, live=True)
    simulation.play(*past)
    simulation.wait(10)
    return simulation


def successes(count: int = 5) -> list[Trace]:
    return [ended([*READING[:3], *failing(number % 5)]) for number in range(count)]


def test_it_notifies_past_the_record_of_the_successes() -> None:
    assert after(*successes()).play(run(*failing(8), *READING)) == []
    (finding,) = after(*successes()).play(run(*failing(5), *READING, *READING[:4]))
    assert (finding.action, finding.evidence) == ("notify", {"fruitless_turns": 9, "most_in_a_success": 4})


def test_it_needs_five_runs_that_say_that_they_succeeded() -> None:
    others = [ended([], outcome) for outcome in (None, "failure", "失败") for _ in range(5)]
    assert after(*successes(4), *others).play(run(*failing(30))) == []


def test_it_learns_online() -> None:
    simulation = after(*successes(), ended(failing(20)))
    assert simulation.play(run(*failing(30))) == []


def test_a_policy_may_let_it_kill_and_such_a_run_teaches_nothing() -> None:
    simulation = after(*successes(), ended(failing(20)), config=MAY_KILL)
    assert [finding.action for finding in simulation.play(run(*failing(9)))] == ["kill"]


def test_nor_does_a_run_that_another_detector_killed() -> None:
    simulation = after(ended([("read", {}, PAGE)] * 30), *successes(), loop=True)
    assert "struggle" in [finding.detector for finding in simulation.play(run(*failing(9)))]


def test_a_finding_that_is_marked_wrong_raises_the_record() -> None:
    simulation = after(*successes(), config=MAY_KILL)
    (kill,) = simulation.play(run(*failing(12)))
    simulation.review(kill, right=False)
    assert simulation.play(run(*failing(12))) == []


def test_a_verdict_that_is_taken_back_or_changed_teaches_nothing() -> None:
    for right in (None, True):
        simulation = after(*successes(), config=MAY_KILL)
        (kill,) = simulation.play(run(*failing(12)))
        simulation.review(kill, right=False)
        simulation.review(kill, right=False)
        simulation.review(kill, right=right)
        (again,) = simulation.play(run(*failing(12)))
        assert again.evidence == kill.evidence


def test_waiting_is_not_fruitless_and_a_fan_out_is_one_turn() -> None:
    trace = run(*[("job", {}, {"status": "running"})] * 40).model()
    for name, arguments, result in failing(20):
        trace.tool(name, arguments, result)
    assert after(*successes()).play(trace) == []


def test_it_is_repeatable_restorable_and_bounded() -> None:
    check_detector(Struggle, *successes(), run(*failing(12)))
