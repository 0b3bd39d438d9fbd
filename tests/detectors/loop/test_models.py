"""What model spans show: calls in prompts, new observations, repeated replies and handoffs."""

import json
import random
from dataclasses import replace

import pytest

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.testing import Simulation, Trace, check_detector, detect
from tests.detectors.loop.making import (
    AGENT,
    PAGE,
    READING,
    SEARCH,
    WORDS,
    actions,
    asks,
    conversation,
    each,
    killed_at,
    messages,
    says,
    wrap,
)

GREEN_TESTS = each(lambda word: [("edit", {"file": word}, "ok"), ("test", {}, PAGE)])


def test_prompts_alone_show_a_loop_and_show_work() -> None:
    assert killed_at(conversation([SEARCH] * 20), "chat") == 17
    assert actions(conversation(READING)) == actions(conversation(GREEN_TESTS)) == []


def test_a_call_in_both_a_span_and_a_prompt_counts_once() -> None:
    assert killed_at(conversation([SEARCH] * 20, with_spans=True)) == 16
    assert actions(conversation([SEARCH] * 3, with_spans=True)) == []


def test_prompts_make_up_for_tool_spans_without_content() -> None:
    assert killed_at(conversation([SEARCH] * 20, with_spans=True, content=False), "chat") == 17


@pytest.mark.parametrize("with_spans", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_arrival_changes_nothing(seed: int, with_spans: bool) -> None:
    for turns, kills in (([SEARCH] * 17, 1), ([SEARCH] * 15, 0), (GREEN_TESTS, 0)):
        simulation = Simulation(Loop)
        steps = simulation.steps(conversation(turns, with_spans))
        random.Random(seed).shuffle(steps)
        assert [found.action for found in simulation.send(*steps)].count("kill") == kills


def test_a_missing_model_span_is_no_proof() -> None:
    simulation = Simulation(Loop)
    assert "kill" not in [found.action for found in simulation.send(*simulation.steps(conversation(GREEN_TESTS))[::2])]


def own_trace(trace: Trace) -> Trace:
    """Its last model call, as a gateway would report it."""
    trace.spans[:] = [replace(trace.spans[-1], parent_id="")]
    return trace


def test_a_request_that_is_its_own_trace_is_judged_by_its_last_turns() -> None:
    assert actions(own_trace(conversation([SEARCH] * 5))) == ["notify"]
    assert actions(own_trace(conversation([SEARCH] * 16)))[-1] == "steer"
    assert actions(own_trace(conversation([SEARCH] * 17)))[-1] == "kill"
    assert actions(own_trace(conversation([("get", {}, "one")] * 47)))[-1] == "kill"
    assert actions(own_trace(conversation([*[SEARCH] * 18, *READING[:3]]))) == []


def test_a_new_observation_in_the_prompt_is_progress() -> None:
    def clicking(months: list[str]) -> Trace:
        trace = Trace()
        for month in months:
            trace.model(prompt=f"A calendar that shows {month}.").tool("click", {"ref": "E7"}, PAGE)
        return trace

    assert actions(clicking(WORDS)) == []
    assert killed_at(clicking(WORDS[:1] * 20)) == 16


def test_a_model_that_repeats_itself_with_no_tool() -> None:
    def replying(times: int, known: bool) -> Trace:
        trace, prompt = Trace(), [says("user", "Judge it.")]
        for number in range(times):
            reply = asks("Verdict", {"approved": "maybe"}) if number % 2 else says("assistant", "Maybe.")
            trace.answer(input_tokens=900 + 140 * number, attributes=messages(prompt if known else None, reply))
        return trace

    assert actions(replying(200, known=False)) == ["notify"]
    assert actions(replying(100, known=True)) == ["notify", "steer"]
    assert killed_at(replying(60, known=True), "chat", patience=50) == 53


@pytest.mark.parametrize("known", [False, True])
@pytest.mark.parametrize("reply", [says("assistant", "yes"), asks("Label", {"kind": True})])
def test_equal_replies_to_new_inputs_are_bulk_work(reply: object, known: bool) -> None:
    trace, sizes = Trace(), random.Random(1)
    for number in range(200):
        prompt = [says("user", f"Is review {number} kind?")] if known else None
        trace.answer(input_tokens=sizes.randint(100, 400), attributes=messages(prompt, reply))
        wrap(trace, len(trace.spans) - 1, "agent.step", {})
    assert actions(trace) == []


def test_a_model_call_that_is_retried_again_and_again_notifies() -> None:
    def retrying(times: int) -> Trace:
        trace = Trace()
        for number in range(40):
            trace.model(failed=number % (times + 1) < times)
        return trace

    assert actions(retrying(30)) == ["notify"]
    assert actions(retrying(5)) == []


def test_failed_model_calls_hide_no_loop() -> None:
    trace = Trace()
    for _ in range(20):
        trace.model(failed=True).wait(1).turn(*SEARCH)
    assert killed_at(trace) == 16


def test_sub_agents_that_pass_one_task_down() -> None:
    trace = Trace()
    for _ in range(12):
        trace.model(attributes=messages(reply=asks("task", {"prompt": "Find the limit."})))
    trace.spans[:] = [replace(span, parent_id=f"{n + 1:016x}") for n, span in enumerate(trace.spans)]
    assert actions(trace) == ["notify"]


def handoffs(rounds: int, names: tuple[str, ...] = ("billing", "shipping"), **model: object) -> Trace:
    trace = Trace()
    for number in range(rounds):
        giver, taker, first = names[number % len(names)], names[(number + 1) % len(names)], len(trace.spans)
        trace.answer(**{key: value(number) if callable(value) else value for key, value in model.items()})
        trace.span(f"handoff to {taker}", {"gen_ai.operation.name": "handoff", "gen_ai.agent.name": giver})
        wrap(trace, first, f"invoke_agent {giver}", AGENT)
    return trace


def test_a_circle_of_handoffs_with_no_work_is_stuck() -> None:
    assert killed_at(handoffs(20), "handoff") == 18
    assert killed_at(handoffs(30, ("a", "b", "c")), "handoff") == 20
    assert "Agents handed over in a circle" in detect(Loop, handoffs(20))[-1].summary


def test_prompts_alone_show_such_a_circle() -> None:
    turns = [(f"transfer_to_{name}", {}, json.dumps({"assistant": name})) for name in ("billing", "shipping")] * 10
    assert killed_at(conversation(turns), "chat") == 19
    assert actions(own_trace(conversation(turns)))[-1] == "kill"


def test_agents_that_write_or_use_tools_between_handoffs_are_working() -> None:
    def drafts(number: int) -> dict[str, str | None]:
        return messages(reply=says("assistant", f"I offer {number} for it."))

    assert actions(handoffs(40, output_tokens=400, attributes=drafts)) == []
    assert actions(handoffs(200, output_tokens=20, attributes=drafts)) == ["notify", "steer"]
    assert actions(handoffs(200, output_tokens=400)) == ["notify", "steer"]
    trace = Trace()
    for number, (name, arguments, result, *_) in enumerate(READING * 2):
        trace.turn(name, arguments, result).model()
        trace.span(f"handoff to {'ab'[number % 2]}", {"gen_ai.operation.name": "handoff"})
    assert actions(trace) == []


def test_a_router_that_hands_each_request_to_someone_who_answers_is_working() -> None:
    trace = Trace()
    for number in range(40):
        trace.model().span(f"handoff to {'ab'[number % 2]}", {"gen_ai.operation.name": "handoff"}).answer()
    assert actions(trace) == []


def test_it_is_repeatable_restorable_and_bounded() -> None:
    check_detector(Loop, conversation([*READING, *[SEARCH] * 18]), handoffs(20))


def test_prompts_that_tell_of_wide_turns_keep_its_state_within_bounds() -> None:
    trace = Trace()
    for turn in range(40):
        ids = [f"call_{turn}_{number}" for number in range(30)]
        calls = [{"type": "tool_call", "id": id, "name": "read", "arguments": id} for id in ids]
        results = [{"type": "tool_call_response", "id": id, "response": f"All about {id}"} for id in ids]
        prompt = [says("user", "Read."), {"role": "assistant", "parts": calls}, {"role": "tool", "parts": results}]
        trace.model(attributes=messages(prompt))
    simulation = Simulation(Loop)
    for step in simulation.steps(trace):
        assert simulation.send(step) == []
        if int(step.end) % 10 == 0:
            simulation.restart()  # it fails the test if the state is too large to save


def test_replies_that_name_no_call_do_not_hide_a_loop_in_the_prompts() -> None:
    trace = conversation([SEARCH] * 20)
    as_text = {"gen_ai.output.messages": json.dumps([says("assistant", "search(q='kettle')")])}
    as_text["gen_ai.response.finish_reasons"] = ["stop"]
    trace.spans[:] = [replace(span, attributes={**span.attributes, **as_text}) for span in trace.spans]
    assert killed_at(trace, "chat") == 17
