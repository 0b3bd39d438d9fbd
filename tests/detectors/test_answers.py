"""`empty_result` and `truncation`, where spans hold the answer."""

import json
from itertools import permutations

import pytest

from spanwatch.detectors.builtin.empty_result import EmptyResult
from spanwatch.detectors.builtin.truncation import Truncation
from spanwatch.testing import Simulation, Trace
from tests.spans.test_answers import CUT, conversation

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
        (INVENTED, conversation("[]"), "2 figures, ids or addresses that are in neither its prompt nor any result."),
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
        ("The first costs 48.", conversation(CUT), ("medium", "unverified")),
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
