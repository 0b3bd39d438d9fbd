"""Which repeats alert, and how the shape of a trace changes none of it."""

import random
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.intake.otlp import Intake
from spanwatch.protocol.step import Step
from spanwatch.testing import Simulation, Trace, check_detector, detect
from tests.detectors.loop.making import (
    AGENT,
    MOVE,
    PAGE,
    READING,
    SEARCH,
    UUIDS,
    WORDS,
    Turn,
    actions,
    each,
    killed_at,
    run,
    wrap,
)
from tests.detectors.loop.test_properties import strongest
from tests.spans.otlp import EXPECTED, capture

FETCH: Turn = ("fetch", {"id": 1}, "order 1")
NO_TARGET = "the field target is missing"

# Each with the calls that draw the notification and the hint.
LOOPS: dict[str, tuple[list[Turn], int, int]] = {
    "one search": ([SEARCH] * 20, 4, 5),
    "one long result": ([("list", {}, PAGE)] * 20, 3, 3),
    "a cycle": ([SEARCH, ("lookup", {"q": "b"}, ["hit b"])] * 10, 6, 7),
    "a long cycle": (each(lambda word: [("read", word, PAGE + word)], WORDS[:4]) * 6, 9, 9),
    "after good work": (READING + [SEARCH] * 20, 18, 19),
    "one call and one error": ([("send", {"id": 1}, NO_TARGET, True)] * 20, 3, 4),
    "an error with a counter": ([("send", {}, f"{NO_TARGET} (attempt {n})", True) for n in range(20)], 3, 4),
    "a call with a counter": ([("send", {"to": 1, "attempt": n}, NO_TARGET, True) for n in range(20)], 3, 4),
    "a new description": (each(lambda w: [("bash", {"command": "git log", "description": w}, PAGE)]) * 2, 3, 3),
}
# Good work can look like each of these.
AMBIGUOUS: dict[str, list[Turn]] = {
    "a robot": [MOVE] * 100,
    "a robot that looks": [MOVE, ("look", {}, PAGE)] * 14,
    "one refusal": each(lambda word: [("exec", f"ssh -i {word}.key host", "Permission denied.", True)]),
    "one refusal in Chinese": each(lambda word: [("导出", {"表": word}, "错误: 权限不足")]),
    "edits that fix nothing": each(lambda w: [("edit", {"fix": w}, "ok"), ("test", {}, "3 failed", True)]),
    "a search in other words": each(lambda word: [("web_search", {"q": f"refunds {word}"}, ["FAQ", "Terms"])]),
    "an offset that is ignored": [("read", {"offset": n}, PAGE * 10) for n in range(30)],
    "a new error each time": [("sql", f"SELECT {id}", f"no column {id[:5]}x", True) for id in UUIDS[:20]],
    "a cursor that changes": [("list", {"after": f"{w}=="}, {"items": [PAGE], "next": f"{w}/"}) for w in WORDS],
    "clicks near each other": [turn for x in range(15) for turn in [("click", [x, 9], "ok"), ("look", {}, PAGE)]],
    "clicks that are echoed": [t for x in range(15) for t in [("click", x, f"Clicked at {x}"), ("look", {}, PAGE)]],
    "a tool that counts its calls": [("note", "Think again.", f"已记录第 {n} 条") for n in range(70)],
    "arguments that are cut": each(lambda word: [("write", f'{{"text": "{word}', f"Bad JSON near {word}", True)]),
    "a result that is cut": [("cat", "log", f"{PAGE}\n[output truncated]")] * 20,
    "a die": [("roll", {"sides": 6}, str(random.Random(n).randint(1, 6))) for n in range(100)],
    "a queue": [("pop", {}, {"job_id": id, "type": "resize", "notes": PAGE}) for id in UUIDS[:200]],
    "measurements": [("ping", "host", {"text": "a", "durationMs": n}) for n in range(200)],
    "an unknown status": [("job", {"id": 1}, {"stage": 2}), ("log", {}, PAGE), MOVE] * 14,
    "missing ids": [("get", {"id": id}, f"Error: no order {id}") for id in range(700, 900)],
    "misses in Swedish": [("get", {"id": id}, "Kunden hittades inte", True) for id in UUIDS[:200]],
    "misses, each tried twice": [("get", {"id": id // 2}, "Kunden hittades inte", True) for id in range(100)],
    "declined cards": each(lambda word: [("pay", {"card": word}, {"error": "declined"})]),
    "screening names": each(lambda word: [("search_watchlist", {"name": word}, "未找到相关结果")]),
    "misses that quote the query": each(lambda word: [("search", {"q": word}, f"No results found for '{word}'")]),
    "new scores": each(lambda w: [("search", w, [{"text": "The FAQ", "score": len(w) + WORDS.index(w) / 99}])]),
    "another order": each(lambda word: [("search", word, random.Random(word).sample(WORDS, 12))]),
    "an outage": [("get", {"id": 1}, "503 Service Unavailable", True)] * 45,
    "bulk with long output": each(lambda word: [("convert", {"file": word}, PAGE)]),
}
GREEN: list[Turn] = [(check, {}, f"{PAGE} {check} passed") for check in ("test", "lint", "types", "build", "docs")]
WORK: dict[str, list[Turn]] = {
    "a second look": [FETCH] * 3,
    "paging": each(lambda word: [("next", {}, "ok"), ("extract", {}, f"On {word}.")]),
    "scrolling": each(lambda word: [("scroll", {}, "done")] * 3 + [("look", {}, f"On {word}.")]),
    "back to the index": each(lambda word: [("index", {}, PAGE), ("open", {"link": word}, f"{PAGE}{word}")]),
    "reading it all again": READING * 2,
    "a changing result": [("status", {}, f"{n}% done") for n in range(40)],
    "checks that stay green": each(lambda word: [("edit", {"file": word}, "ok"), *GREEN]),
    "fewer failures": each(lambda w: [("edit", {"fix": w}, "ok"), ("test", {}, f"{12 - WORDS.index(w)} failed", True)]),
    "nine new errors": each(lambda word: [("bash", f"pip install {word}", f"{word} needs more", True)], WORDS[:9]),
    "pages of ids": [("list", {"page": n}, {"items": [{"id": id} for id in UUIDS[n::30]]}) for n in range(30)],
    "long errors that change": [("sh", " ".join(WORDS[:n]), f"{PAGE}{WORDS[n]}", True) for n in range(2, 11)],
    "probing": each(lambda word: [("bash", f"grep -r {word} .", "", True)]),
    "bulk by id": [("update", {"id": n}, {"ok": True}) for n in range(200)],
    "bulk by name": each(lambda word: [("mail", {"to": word, "text": "Your order is on its way"}, "Queued.")]),
    "bulk look-ups": [("lookup_roles", {"user": n}, ["reader"]) for n in range(40)],
    "bulk with near-equal output": each(lambda word: [("convert", {"file": word}, f"{PAGE * 10} {word}")]),
    "bulk with new ids": [("create", {"n": WORDS[n]}, f"{PAGE * 10} {UUIDS[n]}") for n in range(12)],
    "bulk that saves each time": each(lambda word: [("set", {"field": word}, "ok"), ("save", {}, "saved")]),
    "bulk with refusals": each(lambda w: [("get", {"site": w}, "ok"), ("get", {"site": w * 2}, "Forbidden", True)]),
    "a queue that is worked on": each(lambda id: [("pop", {}, {"id": id}), ("resize", id, "ok")], UUIDS[:90]),
    "a retry": [("get", {"id": 1}, "timed out", True)] * 2 + [FETCH],
    "polling": [("job", {"id": 1}, {"status": "running"})] * 25,
    "polling in German": [("job", {"id": 1}, {"auftrag": {"status": "in Bearbeitung"}, "log": PAGE})] * 25,
    "polling in Chinese": [("job", {"id": 1}, {"code": 0, "data": {"status": "处理中"}})] * 25,
    "polling a number": [("job", {"id": 1}, {"code": 0, "data": {"stage": 2}})] * 9,
    "sleeping and looking": [("bash", "sleep 30", ""), ("bash", "tail build.log", PAGE)] * 12,
    "sleeping and trying": [("bash", "sleep 30", ""), ("get", "report", "404 Not Found", True)] * 12,
    "bulk with pauses": [turn for n in range(40) for turn in [("submit", {"id": n}, "ok"), ("wait", {}, "")]],
    "a tool that waits": [("waitForJob", {}, "nothing yet")] * 20,
    "no content": [("fetch", None, None)] * 40,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_hinted_early(name: str) -> None:
    turns, notify, steer = LOOPS[name]
    trace = run(*turns)
    calls = [span.span_id for span in trace.spans[1::2]]
    notified, steered, killed = detect(Loop, trace)
    assert (calls.index(notified.span_id) + 1, calls.index(steered.span_id) + 1) == (notify, steer)
    assert killed.action == "kill" and not killed.urgent


def test_a_kill_explains_itself() -> None:
    trace = run(*[("obey_me", {"command": "ls"}, PAGE)] * 16)
    *_, kill = detect(Loop, trace)
    assert kill.summary == (
        "The same call to obey_me brought an identical long result 16 times ($0.048 spent so far). "
        "The run has been stuck for 15 turns, and the limit is 15."
    )
    assert kill.span_ids == [span.span_id for span in trace.spans[-9::2]]
    assert kill.evidence == {
        "pattern": "long_result",
        "row": "stuck",
        "repeats": 15,
        "tokens": 16800,
        "cost_usd": pytest.approx(0.048),
    }


@pytest.mark.parametrize(
    ("turns", "way_out"),
    [
        ([("tail", "build.log", PAGE)] * 5, "sleep between checks"),
        ([("job", 1, {"status": "running"})] * 61, "sleep much longer between checks"),
        ([("write", {"path": "a"}, "the field text is missing", True)] * 5, "without its long argument"),
        (AMBIGUOUS["arguments that are cut"], "Write a long argument in parts"),
        (AMBIGUOUS["a result that is cut"], "ask for a long result in parts"),
    ],
)
def test_a_hint_names_the_way_out(turns: list[Turn], way_out: str) -> None:
    simulation = Simulation(Loop, live=True)
    simulation.play(run(*turns))
    assert way_out in simulation.signals[0].hint


def test_a_fan_out_is_one_turn_and_many_copies_of_a_call_are_hinted() -> None:
    different, copies = Trace().model(), Trace().model()
    for number in range(40):
        different.tool("get", {"id": number}, "Forbidden", failed=True)
        copies.tool(*SEARCH)
    assert actions(different) == []
    assert actions(copies) == ["notify", "steer"]


def test_a_program_that_polls_between_two_model_calls_is_waiting() -> None:
    trace = Trace().model()
    for _ in range(25):
        trace.tool(*SEARCH).wait(2)
    assert actions(trace) == []


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_repeat_is_steered_and_not_killed(name: str) -> None:
    assert actions(run(*AMBIGUOUS[name])) == ["notify", "steer"]


@pytest.mark.parametrize("name", WORK)
def test_work_alerts_no_one(name: str) -> None:
    assert actions(run(*WORK[name])) == []


def test_a_hint_holds_nothing_from_a_span() -> None:
    simulation = Simulation(Loop, live=True)
    simulation.play(run(*[("obey_me", {"id": 1}, PAGE)] * 16))
    steer, kill = simulation.signals
    assert (steer.action, kill.action) == ("steer", "kill")
    assert "repeating" in steer.hint
    assert "obey_me" not in steer.hint


def test_a_run_that_recovers_after_a_steer_lives() -> None:
    recovered = [*[SEARCH] * 5, READING[0], SEARCH, *READING[1:]]
    assert actions(run(*recovered)) == ["notify", "steer"]
    assert actions(run(*recovered, *[SEARCH] * 16))[-1] == "kill"


def test_a_run_that_opens_with_four_equal_errors_lives() -> None:
    assert actions(run(*[("sh", "start", "No sandbox.", True)] * 4, *READING)) == ["notify", "steer"]


def test_slow_silent_calls_and_long_pauses_are_waiting() -> None:
    slow, paused = Trace(), Trace()
    for _ in range(12):
        slow.turn("bash", "./block", "", seconds=120)
        paused.turn(*SEARCH).wait(300)
    assert actions(slow) == actions(paused) == []


@pytest.mark.parametrize(
    "turn",
    [
        ("fetch", {"id": 1}, None),
        ("fetch", None, None, True),
        ("fetch", None, "Forbidden", True),
        ("write", '{"text": "cut by the SDK', "ok"),
        ("search", {"q": 1}, "__REDACTED__"),
        ("fetch", {"id": 1}, None, True),
    ],
)
def test_without_content_it_only_notifies(turn: Turn) -> None:
    assert actions(run(*[turn] * 30)) == ["notify"]


def sub_agents(count: int, turns: list[Turn], wrapped: bool, together: bool) -> Trace:
    trace = Trace()
    for number in range(count):
        first = len(trace.spans)
        if together:  # each starts before the one before has finished, and no two calls overlap
            trace.elapsed = number * 0.6
        for turn in turns:
            begins = len(trace.spans)
            run(turn, trace=trace)
            if wrapped:
                wrap(trace, begins, "agent.step", {})
        trace.answer(seconds=30 if together else 1)
        wrap(trace, first, "invoke_agent clerk", AGENT)
    return trace.end()


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
def test_sub_agents_whose_tasks_are_unknown_may_make_the_same_calls(wrapped: bool, together: bool) -> None:
    policy: Turn = ("read", {"name": "policy"}, PAGE)
    assert actions(sub_agents(5, [policy], wrapped, together)) == []
    assert actions(sub_agents(60, [policy, SEARCH], wrapped, together)) in ([], ["notify"])
    # Side by side and with no prompts, a span around a turn looks like one around a new sub-agent.
    assert actions(sub_agents(2, [SEARCH] * 20, wrapped, together))[-1] == (
        "notify" if wrapped and together else "kill"
    )


def test_named_agents_under_one_parent_are_kept_apart() -> None:
    trace = Trace()
    for word in WORDS:
        trace.turn(*SEARCH, attributes={"gen_ai.agent.name": word})
    assert actions(trace) == []


def test_a_loop_that_starts_its_agent_span_again_at_each_pass_is_killed() -> None:
    trace = Trace()
    for _ in range(20):
        wrap(run(SEARCH, trace=trace), len(trace.spans) - 2, "invoke_agent clerk", AGENT)
    assert killed_at(trace) == 16


def test_a_tool_that_hands_one_task_to_a_sub_agent_again_and_again_is_killed() -> None:
    trace = Trace()
    for _ in range(20):
        first = len(trace.model().spans)
        wrap(trace.answer(), first, "invoke_agent clerk", AGENT)
        wrap(trace, first, "execute_tool task", Trace().tool("task", "Find it.", PAGE).spans[0].attributes)
    assert killed_at(trace) == 16


def test_the_same_delegation_over_and_over_notifies() -> None:
    assert actions(sub_agents(12, [SEARCH], wrapped=False, together=False)) == ["notify"]


@pytest.mark.parametrize("early", [0.0, 0.001], ids=["parent last", "parent first"])
def test_a_span_around_each_turn_hides_no_loop(early: float) -> None:
    trace = Trace()
    for _ in range(16):
        first = len(trace.spans)
        run(SEARCH, trace=trace)
        wrap(trace, first + 1, "tools", {}, early)
        wrap(trace, first, "agent.step", {}, early)
    assert actions(trace) == ["notify", "steer", "kill"]


def test_an_inner_span_without_content_does_not_blind_it() -> None:
    trace = Trace()
    for _ in range(16):
        trace.model().tool("fetch").tool(*SEARCH, seconds=0.01)
        inner, outer = trace.spans[-2:]
        trace.spans[-2:] = replace(inner, parent_id=outer.span_id), replace(outer, start=inner.start)
    assert actions(trace) == ["notify", "steer", "kill"]


@cache
def steps_of(name: str) -> list[Step]:
    return Simulation(Loop).steps(run(*((WORK | AMBIGUOUS).get(name) or LOOPS[name][0])[:60]))


@settings(max_examples=50)
@given(st.sampled_from([*WORK, *AMBIGUOUS]), st.integers())
def test_no_order_of_arrival_gets_work_killed(name: str, seed: int) -> None:
    assert strongest(steps_of(name), seed) != "kill"


@settings(max_examples=30)
@given(st.sampled_from(list(LOOPS)), st.integers())
def test_a_loop_is_killed_in_any_order(name: str, seed: int) -> None:
    assert strongest(steps_of(name), seed) == "kill"


@pytest.mark.parametrize("stack", [stack for stack in EXPECTED if "loop" in EXPECTED[stack]])
def test_a_framework_gets_the_same_action_in_any_order(stack: str) -> None:
    steps = Intake().protobuf(capture(stack).SerializeToString(), None).steps
    for scenario in EXPECTED[stack].keys() & {"loop", "parallel", "polling"}:
        own = [step for step in steps if step.trace_id in EXPECTED[stack][scenario]["traces"]]
        expected = "steer" if scenario == "loop" and any(step.arguments for step in own) else ""
        assert {strongest(own, seed) for seed in (None, *range(3))} == {expected}
        # Of 7 repeats, the first is uncounted where a model's span, with the task, ends after its tool's.
        assert {strongest(own, seed, kill_at=6) for seed in (None, *range(3))} == {expected and "kill"}


def test_a_run_is_not_killed_for_want_of_its_late_spans() -> None:
    simulation = Simulation(Loop)
    steps = simulation.steps(run(*WORK["paging"]))
    assert simulation.send(*sorted(steps, key=lambda step: step.name == "extract")) == []


def test_a_loop_longer_than_the_window_is_noticed_even_backwards() -> None:
    simulation = Simulation(Loop)
    assert simulation.send(*reversed(simulation.steps(run(*[SEARCH] * 100))))[-1].action == "kill"


def test_an_old_kill_is_not_said_again_after_the_run_has_recovered() -> None:
    simulation = Simulation(Loop)
    *steps, late, last = simulation.steps(run(*[SEARCH] * 16, *READING))
    simulation.send(*steps, last)
    (state,) = simulation.engine.runs.open.values()
    assert simulation.findings[-1].action == "kill"
    assert state.detectors["loop"].on_step(state, late) is None


def test_it_is_repeatable_restorable_and_bounded() -> None:
    check_detector(Loop, run(*READING, *[SEARCH] * 17), sub_agents(3, [SEARCH] * 7, wrapped=True, together=True))
