"""What runs teach each other."""

import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

import pytest

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.records import FindingRecord
from spanwatch.testing import Simulation, Trace
from tests.detectors.loop.making import MOVE, PAGE, SEARCH, UUIDS, Turn, run
from tests.support.server import SPANWATCH

KILLED = {"spanwatch.killed": True}


def taught(repeats: Iterable[int], turn: Turn = MOVE) -> Simulation:
    simulation = Simulation(Loop, live=True)
    simulation.play(*(run(*[turn] * (1 + number)).end() for number in repeats))
    simulation.wait(10)
    return simulation


def attempt(simulation: Simulation, turns: Sequence[Turn], agent: str = "test-agent") -> list[FindingRecord]:
    """A run that stops when it is killed."""
    trace, findings = Trace(agent), []
    for turn in turns:
        findings += simulation.play(run(turn, trace=trace))
        if findings and findings[-1].action == "kill":
            break
    simulation.play(trace.end(attributes=KILLED if findings and findings[-1].action == "kill" else None))
    simulation.wait(10)
    return findings


def strongest(findings: list[FindingRecord]) -> str:
    return findings[-1].action if findings else ""


def test_a_repeat_far_beyond_the_habit_is_killed() -> None:
    kill = attempt(taught([0] * 50), [MOVE] * 40)[-1]
    assert (kill.action, kill.evidence["ground"], kill.evidence["repeats"]) == ("kill", "habit", 8)
    assert kill.summary.endswith("This agent's finished runs never repeat it.")


def test_it_takes_fifty_runs_of_the_same_agent_and_tool() -> None:
    assert strongest(attempt(taught([0] * 49), [MOVE] * 40)) == "steer"
    assert strongest(attempt(taught([0] * 50), [MOVE] * 40, agent="another")) == "steer"
    assert strongest(attempt(taught([0] * 50), [("turn", {}, "ok")] * 40)) == "steer"


def test_a_repeat_within_the_habit_alerts_no_one() -> None:
    simulation = taught([30, *[2] * 49])
    assert attempt(simulation, [MOVE] * 31) == []
    assert attempt(simulation, [MOVE] * 100)[-1].evidence["repeats"] == 68


def test_a_long_habit_lengthens_patience_too() -> None:
    assert strongest(attempt(taught([140]), [MOVE] * 250)) == "steer"


def test_a_habit_does_not_excuse_proof() -> None:
    assert strongest(attempt(taught([30] * 50), [("move", {}, PAGE)] * 5)) == "kill"


@pytest.mark.parametrize("status", ["running", "处理中", 1, "shipped"])
def test_a_habit_never_shortens_a_wait(status: object) -> None:
    simulation = taught([0] * 50, ("job", {}, {"status": "done"}))
    assert strongest(attempt(simulation, [("job", {}, {"status": status})] * 200)) == "steer"


def test_nor_does_the_habit_of_a_tool_that_is_used_while_waiting() -> None:
    simulation = taught([0] * 50)
    assert strongest(attempt(simulation, [("job", {}, {"status": 1}), *[MOVE] * 4] * 20)) != "kill"


def test_calls_with_new_arguments_get_twice_the_room() -> None:
    misses: list[Turn] = [("get", {"id": id}, "Error: not found") for id in UUIDS]
    assert attempt(taught([0] * 50, misses[0]), misses)[-1].evidence["repeats"] == 16


def test_killed_and_failed_runs_teach_nothing() -> None:
    simulation = taught([0] * 50)
    simulation.play(run(*[MOVE] * 60).end(), run(*[MOVE] * 7).end(failed=True))
    simulation.wait(10)
    assert attempt(simulation, [MOVE] * 40)[-1].evidence["repeats"] == 8


def test_a_habit_heals_when_the_world_changes() -> None:
    simulation = taught([0] * 50)
    assert [strongest(attempt(simulation, [MOVE] * 40)) for _ in range(6)] == ["kill"] * 3 + ["steer", "", ""]


def test_a_trial_that_never_ends_leaves_the_habit_as_it_was() -> None:
    simulation = taught([0] * 50)
    kills = [attempt(simulation, [MOVE] * 300)[-1] for _ in range(5)]
    assert [kill.evidence["ground"] for kill in kills] == ["habit"] * 3 + ["patience", "habit"]


@pytest.mark.parametrize(
    ("turns", "history"),
    [
        ([MOVE] * 100, 50),
        ([MOVE] * 300, 0),
        ([("move", {}, PAGE)] * 100, 0),
        ([("move", {}, "No such road.", True)] * 100, 50),
        ([SEARCH, ("lookup", {}, ["a"])] * 50, 0),
        ([("read", "a", PAGE), ("list", {}, PAGE), ("look", {}, PAGE)] * 30, 0),
        ([("send", {}, "No target.", True), ("post", {}, "No target.", True)] * 50, 0),
        ([("edit", n, "ok") if n % 2 else ("test", {}, "3 failed", True) for n in range(100)], 0),
    ],
    ids=["habit", "patience", "result", "failure", "two tools", "three tools", "two failures", "red tests"],
)
def test_a_kill_that_is_marked_wrong_is_not_repeated(turns: list[Turn], history: int) -> None:
    simulation = taught([0] * history)
    kill = attempt(simulation, turns)[-1]
    assert kill.action == "kill"
    simulation.review(kill, right=False)
    simulation.restart()
    assert strongest(attempt(simulation, turns)) != "kill"


@pytest.mark.parametrize("later", [True, None])
def test_a_verdict_can_be_taken_back_and_excuses_nothing_else(later: bool | None) -> None:
    simulation = taught([])
    kill = attempt(simulation, [SEARCH] * 20)[-1]
    simulation.review(kill, right=False)
    assert strongest(attempt(simulation, [("search", {}, "No index.", True)] * 20)) == "kill"
    assert strongest(attempt(simulation, [SEARCH] * 20, agent="another")) == "kill"
    assert attempt(simulation, [SEARCH] * 300)[-1].evidence["ground"] == "patience"
    simulation.review(kill, right=later)
    assert attempt(simulation, [SEARCH] * 20)[-1].evidence["ground"] == "proof"


def test_doctor_shows_what_has_been_learned(tmp_path: Path) -> None:
    runs = [run(*[MOVE] * (1 + number % 4), *[SEARCH] * (number < 25)).end() for number in range(60)]
    (tmp_path / "runs.jsonl").write_bytes(b"\n".join(trace.json() for trace in runs))
    shown = subprocess.check_output([*SPANWATCH, "doctor", tmp_path / "runs.jsonl"], text=True)
    assert "loop: Finished runs repeat move at most 3 times. A run is killed at 14 repeats." in shown
    assert "loop: The habit for search needs up to 30 more runs." in shown


def jobs(turns: Sequence[Turn], session: str = "job-7") -> list[Trace]:
    return [
        run(turn, trace=Trace(dimensions={"session": session or str(n)})).end().wait(90) for n, turn in enumerate(turns)
    ]


def test_one_failing_job_queued_again_and_again_notifies_once() -> None:
    corrupt: Turn = ("fetch_report", {"id": 7}, "Error: report 7 is corrupt")
    simulation = Simulation(Loop)
    simulation.play(*jobs([corrupt] * 12), *jobs([corrupt] * 12, session=""), *jobs([SEARCH] * 12, session="chat"))
    simulation.play(*jobs([("fetch_report", {"id": n}, "Error: corrupt") for n in range(12)], session="many"))
    simulation.finish()
    (finding,) = simulation.findings
    assert (finding.detector, finding.action, finding.tool) == ("loop", "notify", "fetch_report")
    assert finding.summary.startswith("5 runs of one session")
