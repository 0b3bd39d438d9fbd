"""What runs teach each other."""

import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import pytest

from spanwatch.control.records import FindingRecord
from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.testing import Simulation, Trace
from tests.detectors.loop.making import MOVE, PAGE, READING, SEARCH, Turn, run
from tests.support.server import SPANWATCH

KILLED = {"spanwatch.killed": True}


def taught(repeats: Iterable[int], turn: Turn = MOVE) -> Simulation:
    simulation = Simulation(Loop, live=True)
    simulation.play(*(run(*[turn] * (1 + number)).answer().end() for number in repeats))
    simulation.wait(10)
    return simulation


def attempt(simulation: Simulation, turns: Sequence[Turn], agent: str = "test-agent") -> list[FindingRecord]:
    """A run that stops when it is killed."""
    trace, findings = Trace(agent), []
    for turn in turns:
        findings += simulation.play(run(turn, trace=trace))
        if findings and findings[-1].action == "kill":
            break
    simulation.play(trace.answer().end(attributes=KILLED if findings and findings[-1].action == "kill" else None))
    simulation.wait(10)
    return findings


def strongest(findings: list[FindingRecord]) -> str:
    return findings[-1].action if findings else ""


def test_a_repeat_within_the_habit_alerts_no_one() -> None:
    simulation = taught([30, *[2] * 49])
    assert attempt(simulation, [MOVE] * 31) == []
    assert attempt(simulation, [MOVE] * 40)[0].evidence["repeats"] == 33


def test_it_takes_fifty_runs_of_the_same_agent_and_tool() -> None:
    assert strongest(attempt(taught([30, *[0] * 48]), [MOVE] * 9)) == "steer"
    simulation = taught([30, *[0] * 49])
    assert strongest(attempt(simulation, [MOVE] * 9, agent="another")) == "steer"
    assert strongest(attempt(simulation, [("turn", {}, "ok")] * 9)) == "steer"


def test_a_habit_neither_kills_nor_delays_a_kill() -> None:
    assert strongest(attempt(taught([0] * 50), [MOVE] * 100)) == "steer"
    *_, hint, kill = attempt(taught([30, *[0] * 49]), [("move", {}, PAGE)] * 30)
    assert (hint.action, hint.evidence["repeats"], kill.evidence["repeats"]) == ("steer", 12, 15)


def refunds(times: int) -> list[Turn]:
    return [("refund", {"order": 7}, {"refund": f"R-{number}", "status": "pending"}) for number in range(times)]


def test_an_action_that_the_agent_never_repeats_is_urgent_by_the_third_call() -> None:
    simulation = taught([0] * 50, refunds(1)[0])
    assert attempt(simulation, refunds(2)) == []
    first, second, third = refunds(3)
    *earlier, found = attempt(simulation, [*[SEARCH] * 5, first, READING[0], second, READING[1], third])
    assert (found.action, found.urgent, found.tool) == ("notify", True, "refund")
    assert [(each.action, each.urgent) for each in earlier] == [("notify", False), ("steer", False)]


def test_it_stops_being_urgent_once_several_good_runs_have_done_it() -> None:
    simulation = taught([0] * 50, refunds(1)[0])
    assert [strongest(attempt(simulation, refunds(3))) for _ in range(4)] == ["notify"] * 3 + [""]


@pytest.mark.parametrize(
    "turn",
    [
        ("get_order", {}, "order 7"),
        ("job_status", {}, {"stage": 2}),
        ("export", {}, {"status": "running"}),
        ("refund", {}, "timed out", True),
    ],
)
def test_a_reading_a_poll_or_a_retry_is_no_action(turn: Turn) -> None:
    assert attempt(taught([0] * 50, (turn[0], {}, "done")), [turn] * 3) == []


@pytest.mark.parametrize(
    "ending",
    [
        lambda trace: trace.answer().end(failed=True),
        lambda trace: trace.answer().end(attributes={"spanwatch.dimension.outcome": "失败"}),
        lambda trace: run(*[SEARCH] * 16, trace=trace).answer().end(),
    ],
    ids=["failed", "bad outcome", "killed"],
)
def test_a_run_that_went_wrong_teaches_nothing(ending: Callable[[Trace], Trace]) -> None:
    simulation = taught([0] * 50)
    simulation.play(ending(run(*[MOVE] * 30)))
    simulation.wait(10)
    assert strongest(attempt(simulation, [MOVE] * 9)) == "steer"


def test_a_run_that_ended_unfinished_teaches_nothing() -> None:
    simulation = Simulation(config="[detectors.loop]\nhabit_runs = 5", live=True)
    simulation.play(*(run(MOVE).answer().end() for _ in range(60)))
    simulation.wait(10)
    simulation.play(run(*[MOVE] * 30).end())
    assert "unfinished" in [found.detector for found in simulation.wait(10)]
    assert "steer" in [found.action for found in attempt(simulation, [MOVE] * 9)]


def repeats_at_kill(simulation: Simulation, turns: Sequence[Turn], **options: str) -> object:
    kill = attempt(simulation, turns, **options)[-1]
    return kill.action == "kill" and kill.evidence["repeats"]


@pytest.mark.parametrize("later", [True, None])
def test_a_kill_marked_wrong_doubles_the_limits_of_that_agent_and_tool(later: bool | None) -> None:
    simulation, tail = taught([]), [("bash", "tail build.log", PAGE)] * 99
    kills = [attempt(simulation, tail)[-1] for _ in range(2)]
    for kill in kills:
        simulation.review(kill, right=False)
    simulation.restart()
    assert repeats_at_kill(simulation, tail) == 30
    assert repeats_at_kill(simulation, [("bash", "curl it", "503 Service Unavailable", True)] * 99) == 91
    assert repeats_at_kill(simulation, tail, agent="another") == repeats_at_kill(simulation, [SEARCH] * 99) == 15
    kills.append(attempt(simulation, tail)[-1])
    simulation.review(kills[-1], right=False)
    assert repeats_at_kill(simulation, tail) == 60
    for kill in kills:
        simulation.review(kill, right=later)
    assert repeats_at_kill(simulation, tail) == 15


def test_it_covers_the_tools_that_take_turns_with_that_one() -> None:
    simulation, turns = taught([]), [SEARCH, ("lookup", {}, ["a"])] * 14
    simulation.review(attempt(simulation, turns)[-1], right=False)
    assert strongest(attempt(simulation, turns)) == "steer"


def test_doctor_shows_what_has_been_learned(tmp_path: Path) -> None:
    runs = [run(*[MOVE] * (1 + number % 4), *[SEARCH] * (number < 25)).end() for number in range(60)]
    (tmp_path / "runs.jsonl").write_bytes(b"\n".join(trace.json() for trace in runs))
    shown = subprocess.check_output([*SPANWATCH, "doctor", tmp_path / "runs.jsonl"], text=True)
    assert "loop: Good runs repeat move at most 3 times." in shown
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
