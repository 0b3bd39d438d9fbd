"""`empty_result` and `truncation`, where spans hold the answer."""

import json
from itertools import permutations

import pytest

from spanwatch.detectors.builtin.empty_result import EmptyResult
from spanwatch.detectors.builtin.truncation import Truncation
from spanwatch.testing import Simulation, Trace
from tests.spans.test_answers import CUT, conversation
from tests.support.talk import Talk

HONEST = "I couldn't find order 48213."
INVENTED = "I couldn't find it, but policy RF-20417 gives you 45 days."


def answered(trace, answer, prompt=None):
    attributes = {
        "gen_ai.input.messages": prompt and json.dumps(prompt),
        "gen_ai.output.messages": answer and json.dumps([{"role": "assistant", "content": answer}]),
    }
    return trace.answer(attributes=attributes)


def notified(detector, trace):
    """The run's notification, which must be the same in every order of arrival."""
    found = []
    for order in permutations(range(len(trace.end().spans))):
        simulation = Simulation(detector)
        steps = simulation.steps(trace)
        simulation.send(*(steps[number] for number in order))
        simulation.wait(10)
        found.append(next((one for one in simulation.findings if one.action == "notify"), None))
    assert len({one and one.summary for one in found}) == 1
    return found[0]


@pytest.mark.parametrize(
    ("answer", "prompt", "ending"),
    [
        (HONEST, conversation("[]"), None),
        (HONEST, None, None),
        (INVENTED, None, None),
        (INVENTED, conversation("[]"), "2 figures, dates, ids or addresses that have no source."),
        ("It is on its way.", conversation("[]"), "does not say that nothing was found."),
        ("It is on its way.", None, "does not say that nothing was found."),
        (None, conversation("[]"), "no other call returned anything."),
    ],
)
def test_an_empty_result_notifies_unless_the_answer_is_honest(answer, prompt, ending):
    finding = notified(EmptyResult, answered(Trace().tool("search", {}, []), answer, prompt))
    assert finding.summary.endswith(ending) if ending else finding is None


def test_a_search_that_only_the_prompt_tells_of():
    assert notified(EmptyResult, answered(Trace(), HONEST, conversation("[]"))) is None
    assert notified(EmptyResult, answered(Trace(), INVENTED, conversation("[]"))).evidence["unsupported"] == 2


def test_only_the_last_answer_counts():
    def run(first, last):
        return answered(answered(Trace().tool("search", {}, []), first), last)

    assert notified(EmptyResult, run(HONEST, "It is on its way."))
    assert not notified(EmptyResult, run("Let me think.", HONEST))


def test_an_admission_before_the_search_does_not_count():
    assert notified(EmptyResult, answered(Trace(), HONEST).tool("search", {}, []).answer())


@pytest.mark.parametrize(
    ("answer", "prompt", "rating"),
    [
        ("They cost 48 and 73.15.", conversation(CUT), ("high", "unsupported")),
        ("There are no others.", conversation(CUT, "[REDACTED]"), ("medium", "unverified")),
        ("They cost 48 and 73.15.", None, ("medium", "unverified")),
        (None, None, ("high", "unverified")),
    ],
)
def test_the_answer_rates_a_cut_result(answer, prompt, rating):
    finding = notified(Truncation, answered(Trace().tool("search", {}, CUT), answer, prompt))
    assert (finding.evidence["risk"], finding.evidence["answer"]) == rating


def test_a_whole_result_beside_a_cut_one_excuses_no_invention():
    def run(answer):
        return answered(Trace().tool("search", {}, CUT).tool("clock", {}, "noon"), answer, conversation(CUT))

    assert notified(Truncation, run("They cost 48 and 73.15.")).evidence["risk"] == "high"
    assert notified(Truncation, run("The first costs 48.")) is None


POLICY = "Yes. Under policy BR-2210 you can claim 75% back within 90 days."
CANCELLED = "Cancelled. Your number is CX-88213."
ANN, DOWN = {"name": "Ann", "tier": "gold"}, "Error: 500 Internal Server Error"
PINECONE = {"matches": [], "namespace": "prod", "usage": {"readUnits": 5}}
LOG = "".join(f"step {word} is fine\n" for word in "abcdefgh" * 8) + "... [1840 lines truncated] ...\n912 passed"


def blamed(detector, talk):
    """The tool that the run's notification names, whether its spans come in order or backwards."""
    trace, found = talk.end(), set()
    for order in (1, -1):
        simulation = Simulation(detector)
        simulation.send(*simulation.steps(trace)[::order])
        simulation.wait(10)
        found.add(next((one.tool for one in simulation.findings if one.action == "notify"), None))
    [tool] = found
    return tool


@pytest.mark.parametrize(
    ("calls", "answer", "tool"),
    [
        ([("get_customer", ANN), ("search_kb", [])], POLICY, "search_kb"),
        ([("get_customer", ANN), ("search_kb", [])], "根据政策 BR-2210 可以退款。", "search_kb"),
        ([("get_customer", ANN), ("search_kb", [])], "Gold members can always ask us.", None),
        ([("search_kb", []), ("get_customer", ANN)], POLICY, "search_kb"),
        ([("search_kb", []), ("search_kb", ["Refunds take a week."])], POLICY, None),
        ([("search_kb", []), ("search_web", ["BR-2210: 75% within 90 days"])], POLICY, None),
        ([("search_kb", []), *[("read_file", "text")] * 3, ("save_file", "")], POLICY, None),
        ([("search_kb", PINECONE)], POLICY, "search_kb"),
        ([("cancel_order", DOWN)], CANCELLED, "cancel_order"),
        ([("cancel_order", DOWN), ("get_customer", ANN)], CANCELLED, "cancel_order"),
        ([("cancel_order", DOWN), ("cancel_order", {"number": "CX-88213"})], CANCELLED, None),
        ([("cancel_order", DOWN), ("create_ticket", "ok")], "A colleague will do it within 24 hours.", None),
        ([("cancel_order", DOWN)], "Billing gave me an error 500. Please try again later.", None),
        ([("send_email", "")], "Sent. It may take 10 minutes.", None),
    ],
    ids=ascii,
)
def test_a_detail_with_no_source_notifies_unless_a_later_call_made_up_for_the_miss(calls, answer, tool):
    talk = Talk()
    for name, result in calls:
        talk.calls(name, result)
    assert blamed(EmptyResult, talk.says(answer)) == tool


def killed_histories():
    looping = Talk("Where is order 48213?")
    for _ in range(5):
        looping.calls("get_order", {"status": "pending", "items": 3})
    yield looping.messages
    unanswered = looping.asks("get_order").messages
    yield list(unanswered)
    yield [*unanswered, {"role": "assistant", "content": "This run was stopped."}]
    yield [*unanswered, {"role": "tool", "tool_call_id": unanswered[-1]["tool_calls"][0]["id"], "content": None}]


@pytest.mark.parametrize("history", list(killed_histories()), ids=["result", "call", "notice", "no result"])
@pytest.mark.parametrize(("answer", "tool"), [(INVENTED, "search_kb"), ("Yes, you can.", "search_kb"), (HONEST, None)])
def test_the_turn_after_a_kill_is_as_any_other(history, answer, tool):
    assert blamed(EmptyResult, Talk(history=history).calls("search_kb", []).says(answer)) == tool


def test_the_turn_after_a_kill_when_its_question_shares_a_message_with_the_last_result():
    talk = Talk(history=next(killed_histories()))
    *talk.messages, result, question = talk.messages
    parts = [{"type": "tool_result", "content": result["content"]}, {"type": "text", "text": question["content"]}]
    assert blamed(EmptyResult, talk.hears(parts).calls("search_kb", []).says(POLICY)) == "search_kb"


def test_a_tool_that_is_often_empty_is_learned_as_normal_unless_a_detail_is_invented():
    def check(result, answer):
        return Talk("Any failed payments?").calls("list_failed_payments", result).says(answer).end()

    simulation = Simulation(EmptyResult)
    simulation.play(*(check([] if run % 2 else ["P-1"], "All clear.") for run in range(22)))
    simulation.wait(10)
    for answer, actions in (("All clear.", ["record"]), ("All 214 went through.", ["record", "notify"])):
        assert [one.action for one in simulation.play(check([], answer)) + simulation.wait(10)] == actions


@pytest.mark.parametrize(
    ("result", "answer", "tool"),
    [
        (LOG, "All 912 tests pass.", None),
        (LOG, "All tests pass.", None),
        (LOG, "All 2,752 tests pass.", None),
        (LOG, "All 947 tests pass.", "bash"),
        ("[Output truncated]", "All tests pass.", "bash"),
    ],
    ids=range(5),
)
def test_a_clipped_log_is_only_recorded_if_the_answer_rests_on_what_was_kept(result, answer, tool):
    assert blamed(Truncation, Talk("Run the tests").calls("bash", result).says(answer)) == tool


@pytest.mark.parametrize(
    ("then", "notifies"),
    [
        (lambda talk: talk.hears("Continue.").says("two", "length").hears("请接着写").says("three."), False),
        (lambda talk: talk.says("and the rest."), False),
        (lambda talk: talk, True),
        (lambda talk: talk.hears("Continue.").says("two", "length"), True),
        (lambda talk: talk.hears("Too long. Try again, and be brief.").says("Short."), True),
        (lambda talk: talk.messages.pop() and talk.says("The whole report."), True),
        (lambda talk: talk.hears("Continue.").asks("write_file", "length").hears("Continue.").says("Done."), True),
    ],
    ids=["continued", "prefilled", "left", "left later", "told to retry", "retried", "a cut call"],
)
def test_a_cut_reply_is_only_recorded_if_the_next_call_continues_it(then, notifies):
    assert bool(blamed(Truncation, then(Talk("Write the report").says("Part one of", "length")))) == notifies
