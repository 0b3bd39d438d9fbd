import random
import tomllib
import uuid
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.detectors.builtin.loop import Loop
from spanwatch.detectors.finding import STRENGTH
from spanwatch.engine.engine import by_end
from spanwatch.errors import UserError
from spanwatch.intake.otlp import Intake
from spanwatch.spans.step import Step
from spanwatch.testing import Simulation, Trace, check_detector, detect
from tests.docs import blocks
from tests.spans.otlp import EXPECTED, capture

WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heath", "inlet", "jade", "kelp", "lotus"]
PAGE = "A long page of text. " * 20
AGENT = {"gen_ai.operation.name": "invoke_agent"}

Turn = tuple[str, object, object] | tuple[str, object, object, bool]


def run(*turns: Turn, trace: Trace | None = None) -> Trace:
    trace = trace or Trace()
    for name, arguments, result, *failed in turns:
        trace.turn(name, arguments, result, failed=bool(failed))
    return trace


def each(make: Callable[[str], Sequence[Turn]], words: Sequence[str] = WORDS) -> list[Turn]:
    return [turn for word in words for turn in make(word)]


def actions(trace: Trace, **options: object) -> list[str]:
    return [found.action for found in detect(Loop, trace, **options)]


def killed_at(trace: Trace, **options: object) -> int | None:
    """The number of the tool call that drew the kill."""
    calls = [span.span_id for span in trace.spans if span.name.startswith("execute_tool")]
    kills = [found.span_id for found in detect(Loop, trace, **options) if found.action == "kill"]
    return calls.index(kills[0]) + 1 if kills else None


def wrap(trace: Trace, first: int, name: str, attributes: dict[str, str], early: float = 0.0) -> None:
    """Put the spans from `first` on under a new one."""
    inside = trace.spans[first:]
    trace.span(name, attributes, seconds=0)
    parent = trace.spans.pop()
    trace.spans[first:] = [replace(s, parent_id=parent.span_id) if s.parent_id == trace.root_id else s for s in inside]
    trace.spans.append(replace(parent, start=inside[0].start, end=parent.end - early))


FETCH: Turn = ("fetch", {"id": 1}, "order 1")
READING = each(lambda word: [("read", {"path": word}, f"All about {word}.")])
UUIDS = [str(uuid.UUID(int=random.Random(n).getrandbits(128))) for n in range(20)]

LOOPS: dict[str, tuple[list[Turn], int]] = {
    "one call": ([FETCH] * 12, 6),
    "one long result": ([("list", {}, PAGE)] * 12, 4),
    "a cycle": ([FETCH, ("search", {"q": "b"}, "hit b")] * 8, 8),
    "a long cycle": (READING * 3, 20),
    "after good work": (READING * 1 + [FETCH] * 20, 21),
    "noise": ([("exec", "ls", {"text": "a", "durationMs": n, "request_id": UUIDS[n]}) for n in range(12)], 6),
    "one error": (each(lambda word: [("exec", f"ssh -i {word}.key host", "Permission denied.", True)]), 5),
    "one error in the body": (each(lambda word: [("pay", {"card": word}, {"error": "declined"})]), 5),
    "one call and one error": ([("get", {"id": 1}, "Forbidden", True)] * 12, 5),
    "an error that quotes the call": (
        [("sql", " ".join(WORDS[:n]), f"near {WORDS[n]}", True) for n in range(2, 12)],
        5,
    ),
    "scrolling for ever": ([("scroll", {}, "done")] * 20, 14),
    "scrolling past the end": ([("scroll", {}, PAGE)] * 12, 4),
    "one error for any id": ([("get", {"id": n}, "Forbidden", True) for n in range(12)], 8),
    "an outage": ([("get", {"id": 1}, "503 Service Unavailable", True)] * 12, 5),
    "a failure with no result": ([("get", {"id": 1}, None, True)] * 12, 5),
    "edits that fix nothing": (each(lambda w: [("edit", {"fix": w}, "ok"), ("test", {}, "3 failed", True)]), 14),
    "a search in other words": (each(lambda word: [("web_search", {"q": f"refunds {word}"}, "See the FAQ.")]), 6),
    "reworded": ([("ask", {"q": " ".join(WORDS[: 2 + n])}, "See the FAQ.") for n in range(10)], 6),
    "a page that never changes": ([("click", {"element": n}, PAGE * 10) for n in range(12)], 6),
}
WORK: dict[str, list[Turn]] = {
    "a second look": [FETCH] * 3,
    "paging": each(lambda word: [("next", {}, "ok"), ("extract", {}, f"On {word}.")]),
    "scrolling": each(lambda word: [("scroll", {}, "done")] * 2 + [("look", {}, f"On {word}.")]),
    "key presses": [("computer", {"action": "key", "text": "Tab"}, "ok")] * 8,
    "months ahead": [("browser", "click [12]", "Clicked element 12")] * 8,
    "back to the index": each(lambda word: [("index", {}, PAGE), ("open", {"link": word}, f"{PAGE}{word}")]),
    "a changing result": [("status", {}, f"{n}% done") for n in range(40)],
    "fewer failures": each(lambda w: [("edit", {"fix": w}, "ok"), ("test", {}, f"{12 - WORDS.index(w)} failed", True)]),
    "a new error each time": each(lambda word: [("bash", f"pip install {word}", f"{word} needs more", True)]),
    "new errors cost no credit": READING
    + each(lambda word: [("bash", f"{word} {n}", f"{word} {n}?", True) for n in WORDS[:6]] + [("read", word, word)])
    + [FETCH] * 6,
    "long errors that change": [("sh", " ".join(WORDS[:n]), f"{PAGE}{WORDS[n]}", True) for n in range(2, 12)],
    "probing": each(lambda word: [("bash", f"grep -r {word} .", "", True)]),
    "missing ids": [("get", {"id": id}, f"Error: no order {id}") for id in [*range(700, 712), *UUIDS[:4]]],
    "missing uuids": [("get", {"id": id}, f"Error: no order {id}") for id in UUIDS],
    "bulk by id": [("update", {"id": n}, {"ok": True}) for n in range(100)],
    "bulk by name": each(lambda word: [("mail", {"to": word, "text": "Your order is on its way"}, "Queued.")]),
    "bulk with long output": each(lambda word: [("convert", {"file": word}, PAGE)]),
    "bulk with near-equal output": each(lambda word: [("convert", {"file": word}, f"{PAGE * 10} {word}")]),
    "bulk with new ids": [("create", {"n": WORDS[n]}, f"{PAGE * 10} {UUIDS[n]}") for n in range(12)],
    "bulk that saves each time": each(lambda word: [("set", {"field": word}, "ok"), ("save", {}, "saved")]),
    "bulk with misses": each(lambda w: [("get", {"site": w}, "ok"), ("get", {"site": w * 2}, "Forbidden", True)]),
    "a retry": [("get", {"id": 1}, "timed out", True)] * 2 + [FETCH],
    "polling": [("job", {"id": 1}, {"status": "running"})] * 25,
    "sleeping and looking": [("bash", "sleep 30", ""), ("bash", "tail build.log", "compiling")] * 12,
    "bulk with pauses": [turn for n in range(40) for turn in [("submit", {"id": n}, "ok"), ("wait", {}, "")]],
    "a tool that waits": [("waitForJob", {}, "nothing yet")] * 20,
    "no content": [("fetch", None, None)] * 40,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_steered_and_then_killed(name: str) -> None:
    turns, call = LOOPS[name]
    assert actions(run(*turns))[-2:] == ["steer", "kill"]
    assert killed_at(run(*turns)) == call


@pytest.mark.parametrize("name", WORK)
def test_work_alerts_no_one(name: str) -> None:
    assert actions(run(*WORK[name])) == []


def test_a_finding_says_what_happened_and_the_hint_holds_nothing_from_a_span() -> None:
    trace = run(*[("obey_me", {"id": 1}, "secret")] * 6)
    notify, steer, kill = detect(Loop, trace)
    assert (notify.action, steer.action, kill.action) == ("notify", "steer", "kill")
    assert kill.summary.startswith("5 of the agent's 6 turns brought nothing new: in the latest, obey_me gave")
    assert kill.span_ids == [span.span_id for span in trace.spans[3::2]]
    assert (kill.tool, kill.subject, kill.evidence["tokens"]) == ("obey_me", "", 6300)

    simulation = Simulation(Loop)
    steps = simulation.steps(run(*[("obey_me", {"id": 1}, "secret")] * 8))
    simulation.send(*steps[:8])
    (state,) = simulation.engine.runs.open.values()
    findings = [finding for step in steps[8:] if (finding := state.detectors["loop"].on_step(state, step))]
    assert [finding.action for finding in findings] == ["steer", "kill", "kill", "kill"]
    assert "repeating" in findings[0].hint
    assert "obey_me" not in findings[0].hint


def test_a_run_that_recovers_after_a_steer_lives() -> None:
    recovered = [*[FETCH] * 5, READING[0], FETCH, *READING[1:]]
    assert actions(run(*recovered)) == ["notify", "steer"]
    assert actions(run(*recovered, *[FETCH] * 8))[-1] == "kill"


@pytest.mark.parametrize("tries", [["start"] * 4, WORDS[:4]], ids=["one call", "four calls"])
def test_a_run_that_opens_with_four_equal_errors_lives(tries: list[str]) -> None:
    errors = each(lambda word: [("sh", word, "No sandbox.", True)], tries)
    assert actions(run(*errors, *READING)) == ["notify", "steer"]


def test_a_new_result_forgives_a_long_scroll() -> None:
    assert actions(run(*each(lambda word: [("scrollDown", {}, "done")] * 7 + [("look", {}, f"On {word}.")]))) == []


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


def test_a_user_who_asks_again_gets_more_patience() -> None:
    trace = Trace()
    for _ in range(7):
        trace.turn("line", {"id": 1}, PAGE).answer()
    assert actions(trace) == ["notify"]


def test_tools_with_no_model_spans() -> None:
    trace = Trace()
    for _ in range(6):
        trace.tool(*FETCH)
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
        paused.turn(*FETCH).wait(300)
    assert actions(slow) == actions(paused) == []


@pytest.mark.parametrize(
    "turn",
    [
        ("fetch", {"id": 1}, None),
        ("fetch", None, None, True),
        ("fetch", None, "Forbidden", True),
        ("write", '{"text": "cut by the SDK', "ok"),
        ("search", {"q": 1}, "__REDACTED__"),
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
    assert actions(sub_agents(20, [policy, FETCH], wrapped, together)) in ([], ["notify"])
    assert "kill" in actions(sub_agents(2, [FETCH] * 12, wrapped, together))


def test_named_agents_under_one_parent_are_kept_apart() -> None:
    trace = Trace()
    for word in WORDS:
        trace.turn(*FETCH, attributes={"gen_ai.agent.name": word})
    assert actions(trace) == []


def test_the_same_delegation_over_and_over_notifies() -> None:
    assert actions(sub_agents(12, [FETCH], wrapped=False, together=False)) == ["notify"]


@pytest.mark.parametrize("early", [0.0, 0.001], ids=["parent last", "parent first"])
def test_a_span_around_each_turn_hides_no_loop(early: float) -> None:
    trace = Trace()
    for _ in range(6):
        first = len(trace.spans)
        run(FETCH, trace=trace)
        wrap(trace, first + 1, "tools", {}, early)
        wrap(trace, first, "agent.step", {}, early)
    assert actions(trace) == ["notify", "steer", "kill"]


def test_calls_whose_parents_never_come_only_notify() -> None:
    trace = run(*[FETCH] * 60)
    trace.spans[:] = [replace(span, parent_id=f"{n + 1:016x}") for n, span in enumerate(trace.spans)]
    assert actions(trace) == ["notify"]


def test_an_inner_span_without_content_does_not_blind_it() -> None:
    trace = Trace()
    for _ in range(6):
        trace.model().tool("fetch").tool(*FETCH, seconds=0.01)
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
    return Simulation(Loop).steps(run(*(WORK.get(name) or LOOPS[name][0])))


@settings(max_examples=50)
@given(st.sampled_from(list(WORK)), st.integers())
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
    assert simulation.send(*reversed(simulation.steps(run(*[FETCH] * 100))))[-1].action == "kill"


def test_an_old_kill_is_not_said_again_after_the_run_has_recovered() -> None:
    simulation = Simulation(Loop)
    *steps, late, last = simulation.steps(run(*[FETCH] * 6, *READING))
    simulation.send(*steps, last)
    (state,) = simulation.engine.runs.open.values()
    assert simulation.findings[-1].action == "kill"
    assert state.detectors["loop"].on_step(state, late) is None


def test_it_is_repeatable_restorable_and_bounded() -> None:
    check_detector(Loop, run(*READING, *[FETCH] * 9), sub_agents(3, [FETCH] * 7, wrapped=True, together=True))


def test_settings() -> None:
    assert killed_at(run(*[FETCH] * 20), kill_at=10) == 11
    with pytest.raises(UserError, match="in that order"):
        Simulation(Loop, kill_at=2)


def test_the_page_gives_the_defaults() -> None:
    documented = tomllib.loads(blocks("loop.md", "toml")[0])["detectors"]["loop"]
    assert documented == {name: getattr(Loop, name) for name in Loop.__annotations__ if name not in Loop.state_fields}
    for config in blocks("loop.md", "toml"):
        Simulation(None, config)
