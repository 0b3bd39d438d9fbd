"""On Kafka a run's spans arrive in any order. What is found in the run must not depend on it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.detectors.builtin.empty_result import EmptyResult
from spanwatch.detectors.builtin.truncation import Truncation
from spanwatch.testing import Simulation, Trace

CUT = '{"rows": [{"id": 1}, {"i'
SPANS = [
    lambda trace: trace.model(),
    lambda trace: trace.answer(),
    lambda trace: trace.model(finish="length"),
    lambda trace: trace.model(failed=True),
    lambda trace: trace.answer("llama3.1", input_tokens=512, prompt="word " * 2000),
    lambda trace: trace.tool("search", {}, []),
    lambda trace: trace.tool("search", {}, ["hit"]),
    lambda trace: trace.tool("search", {}, CUT),
    lambda trace: trace.tool("search", CUT, "refused", failed=True),
    lambda trace: trace.tool("send_email", CUT, ""),
]


def test_shuffling_a_run_changes_no_subjects_strongest_action():
    simulations = [Simulation(Truncation), Simulation(EmptyResult), Simulation(Budget, run={"steps": 5, "usd": 0.01})]

    def strongest(simulation, spans, order):
        trace = Trace()
        for span in spans:
            span(trace)
        steps = simulation.steps(trace.end())
        found = simulation.send(*(steps[number] for number in order)) + simulation.wait(10)
        # A run's findings on one subject only ever get stronger, so the last is the strongest.
        return {finding.subject: finding.action for finding in found if finding.scope == "run"}

    @settings(max_examples=300)
    @given(st.lists(st.sampled_from(SPANS), min_size=1, max_size=7), st.data())
    def check(spans, data):
        in_order = range(len(spans) + 1)
        shuffled = data.draw(st.permutations(in_order))
        for simulation in simulations:
            assert strongest(simulation, spans, shuffled) == strongest(simulation, spans, in_order)

    check()
