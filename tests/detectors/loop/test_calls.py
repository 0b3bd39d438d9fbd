import doctest
import random
import tomllib
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cache, partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.detectors.builtin.loop import invocation, rules
from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.detectors.builtin.loop.invocation import Invocation
from spanwatch.detectors.builtin.loop.memory import Memory
from spanwatch.detectors.builtin.loop.settings import LoopSettings
from spanwatch.detectors.finding import STRENGTH
from spanwatch.engine.engine import by_end
from spanwatch.errors import UserError
from spanwatch.intake.otlp import Intake
from spanwatch.spans.content import reduce_arguments, reduce_result
from spanwatch.spans.step import Step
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
from tests.docs import blocks
from tests.spans.otlp import EXPECTED, capture

FETCH: Turn = ("fetch", {"id": 1}, "order 1")
NO_TARGET = "the field target is missing"

# Each with the call that draws the kill.
LOOPS: dict[str, tuple[list[Turn], int]] = {
    "one search": ([SEARCH] * 12, 6),
    "one long result": ([("list", {}, PAGE)] * 12, 4),
    "a cycle": ([SEARCH, ("lookup", {"q": "b"}, ["hit b"])] * 8, 8),
    "a long cycle": (each(lambda word: [("read", word, PAGE + word)], WORDS[:4]) * 4, 10),
    "after good work": (READING + [SEARCH] * 20, 20),
    "one refusal": (each(lambda word: [("exec", f"ssh -i {word}.key host", "Permission denied.", True)]), 5),
    "one refusal in Chinese": (each(lambda word: [("导出", {"表": word}, "错误: 权限不足")]), 5),
    "one refusal for any id": ([("get", {"id": n}, "Forbidden", True) for n in range(12)], 5),
    "one call and one error": ([("send", {"id": 1}, NO_TARGET, True)] * 12, 5),
    "an error with a counter": ([("send", {}, f"{NO_TARGET} (attempt {n})", True) for n in range(12)], 5),
    "a call with a counter": ([("send", {"to": 1, "attempt": n}, NO_TARGET, True) for n in range(12)], 5),
    "a new description": (each(lambda w: [("bash", {"command": "git log", "description": w}, PAGE)]), 4),
    "scrolling past the end": ([("scroll", {}, PAGE)] * 12, 4),
    "edits that fix nothing": (each(lambda w: [("edit", {"fix": w}, "ok"), ("test", {}, "3 failed", True)]), 14),
    "a search in other words": (each(lambda word: [("web_search", {"q": f"refunds {word}"}, ["FAQ", "Terms"])]), 6),
    "an offset that is ignored": ([("read", {"offset": n}, PAGE * 10) for n in range(12)], 6),
}
# Good work can look like each of these.
AMBIGUOUS: dict[str, list[Turn]] = {
    "a robot": [MOVE] * 100,
    "a robot that looks": [MOVE, ("look", {}, PAGE)] * 50,
    "a die": [("roll", {"sides": 6}, str(random.Random(n).randint(1, 6))) for n in range(100)],
    "a queue": [("pop", {}, {"job_id": id, "type": "resize", "notes": PAGE}) for id in UUIDS[:200]],
    "measurements": [("ping", "host", {"text": "a", "durationMs": n}) for n in range(200)],
    "a status that says success": [("search", "kettle", {"status": "success", "results": [PAGE]})] * 100,
    "an unknown status": [("job", {"id": 1}, {"stage": 2}), ("log", {}, PAGE), MOVE] * 70,
    "missing ids": [("get", {"id": id}, f"Error: no order {id}") for id in range(700, 900)],
    "misses in Swedish": [("get", {"id": id}, "Kunden hittades inte", True) for id in UUIDS[:200]],
    "misses, each tried twice": [("get", {"id": id // 2}, "Kunden hittades inte", True) for id in range(100)],
    "declined cards": each(lambda word: [("pay", {"card": word}, {"error": "declined"})]),
    "screening names": each(lambda word: [("search_watchlist", {"name": word}, "未找到相关结果")]),
    "misses that quote the query": each(lambda word: [("search", {"q": word}, f"No results found for '{word}'")]),
    "new scores": each(lambda w: [("search", w, [{"text": "The FAQ", "score": len(w) + WORDS.index(w) / 99}])]),
    "another order": each(lambda word: [("search", word, random.Random(word).sample(WORDS, 12))]),
    "an outage": [("get", {"id": 1}, "503 Service Unavailable", True)] * 100,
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
    "a new error each time": each(lambda word: [("bash", f"pip install {word}", f"{word} needs more", True)]),
    "long errors that change": [("sh", " ".join(WORDS[:n]), f"{PAGE}{WORDS[n]}", True) for n in range(2, 12)],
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
def test_proof_is_steered_and_then_killed(name: str) -> None:
    turns, call = LOOPS[name]
    assert actions(run(*turns)) == ["notify", "steer", "kill"]
    assert killed_at(run(*turns)) == call


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_an_ambiguous_repeat_is_steered_and_not_killed(name: str) -> None:
    assert actions(run(*AMBIGUOUS[name])) == ["notify", "steer"]


@pytest.mark.parametrize("name", WORK)
def test_work_alerts_no_one(name: str) -> None:
    assert actions(run(*WORK[name])) == []


@pytest.mark.parametrize("name", ["a robot", "a robot that looks", "a status that says success", "an outage"])
def test_patience_ends_when_nothing_at_all_is_new(name: str) -> None:
    assert killed_at(run(*AMBIGUOUS[name] * 2)) in (151, 152)


def test_each_rule_does_what_its_example_says() -> None:
    def call(tool: str, arguments: object, result: object, failed: bool = False) -> Invocation:
        given = None if arguments is None else reduce_arguments(arguments)
        return Invocation(tool, given, None if result is None else reduce_result(result, failed, arguments), failed)

    def signs(*calls: Invocation, times: int = 1) -> None:
        memory = Memory()
        print(*(rules.judge(one, memory)[0].name for one in calls * times))

    names = {"call": call, "failure": partial(call, failed=True), "signs": signs}
    for module in (rules, invocation):
        result = doctest.testmod(module, extraglobs=names)
        assert result.attempted and not result.failed


def test_a_kill_explains_itself() -> None:
    trace = run(*each(lambda word: [("obey_me", {"command": "ls", "description": word}, PAGE)], WORDS[:4]))
    *_, kill = detect(Loop, trace)
    assert kill.summary == (
        "The same call to obey_me brought an identical result of 419 bytes 4 times ($0.012 spent so far). "
        "The arguments differed in a description or an attempt counter, which was ignored. "
        "That is proof of a loop: nothing changed between the calls, and the result holds no status to wait on."
    )
    assert kill.span_ids == [span.span_id for span in trace.spans[3::2]]
    assert kill.evidence == {
        "pattern": "long_result",
        "repeats": 3,
        "ground": "proof",
        "tokens": 4200,
        "cost_usd": pytest.approx(0.012),
    }


@pytest.mark.parametrize("name", ["a queue", "measurements", "new scores", "misses that quote the query"])
def test_results_that_differ_are_never_called_the_same(name: str) -> None:
    for finding in detect(Loop, run(*AMBIGUOUS[name])):
        assert "The results differed in" in finding.summary
        assert "identical" not in finding.summary
        assert "same result" not in finding.summary


@pytest.mark.parametrize("tool", ["read", 'say "hi"', "查询[订单]", "a.b"])
def test_the_setting_that_a_finding_names_exempts_its_tool(tool: str) -> None:
    looping = partial(run, *[(tool, {}, PAGE)] * 200)
    line = detect(Loop, looping())[-1].advice.partition(" set ")[2].partition(" under ")[0]
    assert actions(looping(), config=f"[detectors.loop.tools]\n{line}") == []


def test_a_hint_holds_nothing_from_a_span() -> None:
    simulation = Simulation(Loop, live=True)
    simulation.play(run(*[("obey_me", {"id": 1}, PAGE)] * 8))
    steer, kill = simulation.signals
    assert (steer.action, kill.action) == ("steer", "kill")
    assert "repeating" in steer.hint
    assert "obey_me" not in steer.hint


def test_a_setting_makes_any_repeat_of_a_tool_proof() -> None:
    payments = each(lambda word: [("pay_out", {"to": "a", "sum": 5}, f"Receipt {word}"), ("read", word, word)])
    assert actions(run(*payments)) == []
    assert killed_at(run(*payments), tools={"pay_*": "proof"}) == 7
    assert actions(run(*payments[:3]), tools={"pay_*": "proof"}) == ["notify"]
    assert actions(run(*each(lambda word: [("pay_out", {"to": word}, "ok")])), tools={"pay_*": "proof"}) == []


def test_a_run_that_recovers_after_a_steer_lives() -> None:
    recovered = [*[SEARCH] * 5, READING[0], SEARCH, *READING[1:]]
    assert actions(run(*recovered)) == ["notify", "steer"]
    assert actions(run(*recovered, *[SEARCH] * 9))[-1] == "kill"


def test_a_run_that_opens_with_four_equal_errors_lives() -> None:
    assert actions(run(*[("sh", "start", "No sandbox.", True)] * 4, *READING)) == ["notify", "steer"]


def test_one_fresh_call_saves_a_turn() -> None:
    trace = Trace()
    for name, arguments, result, *_ in READING:
        trace.turn("list", {}, PAGE).tool(name, arguments, result)
    assert actions(trace) == []


def test_a_fan_out_is_one_turn() -> None:
    trace = Trace()
    for turn in range(5):
        trace.model()
        for word in WORDS:
            trace.tool("get", {"name": word}, "Forbidden", failed=True)
        assert ("kill" in actions(trace)) == (turn == 4)


def test_a_user_who_asks_again_is_no_proof() -> None:
    trace = Trace()
    for _ in range(12):
        trace.turn("line", {"id": 1}, PAGE).answer().wait(8)
    assert "kill" not in actions(trace)


def test_tools_with_no_model_spans() -> None:
    trace = Trace()
    for _ in range(6):
        trace.tool(*SEARCH)
    assert killed_at(trace) == 6


def test_patience_with_polling_ends() -> None:
    def polling(seconds: float) -> Trace:
        trace = Trace()
        for _ in range(125):
            trace.turn("job", {"id": 1}, {"status": "running"}).wait(seconds)
        return trace

    assert actions(polling(1)) == ["notify", "steer"]
    assert killed_at(polling(20)) == 121
    assert actions(polling(20), polls=200) == []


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
    assert actions(run(*[turn] * 200)) == ["notify"]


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
def test_each_sub_agent_is_judged_by_itself(wrapped: bool, together: bool) -> None:
    policy: Turn = ("read", {"name": "policy"}, PAGE)
    assert actions(sub_agents(5, [policy], wrapped, together)) == []
    assert actions(sub_agents(20, [policy, SEARCH], wrapped, together)) in ([], ["notify"])
    assert "kill" in actions(sub_agents(2, [SEARCH] * 12, wrapped, together))


def test_named_agents_under_one_parent_are_kept_apart() -> None:
    trace = Trace()
    for word in WORDS:
        trace.turn(*SEARCH, attributes={"gen_ai.agent.name": word})
    assert actions(trace) == []


def test_the_same_delegation_over_and_over_notifies() -> None:
    assert actions(sub_agents(12, [SEARCH], wrapped=False, together=False)) == ["notify"]


@pytest.mark.parametrize("early", [0.0, 0.001], ids=["parent last", "parent first"])
def test_a_span_around_each_turn_hides_no_loop(early: float) -> None:
    trace = Trace()
    for _ in range(6):
        first = len(trace.spans)
        run(SEARCH, trace=trace)
        wrap(trace, first + 1, "tools", {}, early)
        wrap(trace, first, "agent.step", {}, early)
    assert actions(trace) == ["notify", "steer", "kill"]


def test_calls_whose_parents_never_come_only_notify() -> None:
    trace = run(*[SEARCH] * 60)
    trace.spans[:] = [replace(span, parent_id=f"{n + 1:016x}") for n, span in enumerate(trace.spans)]
    assert actions(trace) == ["notify"]


def test_an_inner_span_without_content_does_not_blind_it() -> None:
    trace = Trace()
    for _ in range(6):
        trace.model().tool("fetch").tool(*SEARCH, seconds=0.01)
        inner, outer = trace.spans[-2:]
        trace.spans[-2:] = replace(inner, parent_id=outer.span_id), replace(outer, start=inner.start)
    assert actions(trace) == ["notify", "steer", "kill"]


def strongest(steps: Sequence[Step], seed: int | None = None) -> str:
    """With a seed the steps come in one burst: shuffled, or partition by partition. The root never comes."""
    steps = [copy(step) for step in sorted(steps, key=by_end) if step.parent_id]
    rng = random.Random(seed)
    if seed is not None:
        steps.sort(key=lambda _: rng.randrange(3) if seed % 2 else rng.random())
    simulation = Simulation(Loop)
    simulation.now = max(step.end for step in steps)
    return max((found.action for found in simulation.send(*steps)), key=STRENGTH.get, default="")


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
        expected = "kill" if scenario == "loop" and any(step.arguments for step in own) else ""
        assert {strongest(own, seed) for seed in (None, *range(6))} == {expected}


def test_a_run_is_not_killed_for_want_of_its_late_spans() -> None:
    simulation = Simulation(Loop)
    steps = simulation.steps(run(*WORK["paging"]))
    assert simulation.send(*sorted(steps, key=lambda step: step.name == "extract")) == []


def test_a_loop_longer_than_the_window_is_noticed_even_backwards() -> None:
    simulation = Simulation(Loop)
    assert simulation.send(*reversed(simulation.steps(run(*[SEARCH] * 100))))[-1].action == "kill"


def test_an_old_kill_is_not_said_again_after_the_run_has_recovered() -> None:
    simulation = Simulation(Loop)
    *steps, late, last = simulation.steps(run(*[SEARCH] * 6, *READING))
    simulation.send(*steps, last)
    (state,) = simulation.engine.runs.open.values()
    assert simulation.findings[-1].action == "kill"
    assert state.detectors["loop"].on_step(state, late) is None


def test_it_is_repeatable_restorable_and_bounded() -> None:
    check_detector(Loop, run(*READING, *[SEARCH] * 9), sub_agents(3, [SEARCH] * 7, wrapped=True, together=True))


def test_settings() -> None:
    assert killed_at(run(*[SEARCH] * 20), kill_at=10) == 11
    with pytest.raises(UserError, match="in that order"):
        Simulation(Loop, kill_at=2)
    with pytest.raises(UserError, match=r"tools.*'proof' or 'never'"):
        Simulation(Loop, tools={"pay": "always"})


def test_the_page_gives_the_defaults() -> None:
    documented = tomllib.loads(blocks("loop.md", "toml")[-1])["detectors"]["loop"]
    assert documented == {name: getattr(Loop, name) for name in LoopSettings.__annotations__ if name != "tools"}
    for config in blocks("loop.md", "toml"):
        Simulation(None, config)
