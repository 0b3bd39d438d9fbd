import pytest

from spanwatch.detectors.builtin.unfinished import Unfinished
from spanwatch.detectors.outcome import succeeded
from spanwatch.engine.engine import Engine
from spanwatch.settings import Settings
from spanwatch.testing import Simulation, Trace, detect
from tests.support.talk import Talk

ANNOUNCES = "I have the details. Now I'll create the label:"


def begun():
    return Talk().calls("get_customer", {"name": "Ann"})


def taught(make=lambda: begun().says("Done.").end()):
    simulation = Simulation(Unfinished)
    simulation.play(*(make() for _ in range(20)))
    simulation.wait(10)
    return simulation


def ending(simulation, trace, order=1):
    found = simulation.send(*simulation.steps(trace)[::order]) + simulation.wait(10) + simulation.finish()
    return found[0].evidence["ending"] if found else None


def paused(talk):
    return talk.trace.span("execute_tool refund", {"gen_ai.tool.name": "refund", "error.type": "GraphInterrupt"}).end()


RUNS = {
    "a step limit": (lambda: begun().calls("create_label", "ok").end(), "tool_call"),
    "a lookup that is never made": (lambda: begun().asks("search_kb").end(), "tool_call"),
    "no content": (lambda: Trace().turn("search").turn("search").end(), "tool_call"),
    "a blank reply": (lambda: begun().says(" ").end(), "blank"),
    "only thoughts": (lambda: begun().says("<think>Hm.</think>").end(), "blank"),
    "an announcement": (lambda: begun().says(ANNOUNCES).end(), "announces"),
    "a call as text": (lambda: begun().says('<tool_call>{"name": "refund"}</tool_call>').end(), "writes_call"),
    "giving up": (lambda: begun().says("I was unable to complete the task.").end(), "gives_up"),
    "an answer": (lambda: begun().says(ANNOUNCES).calls("create_label", "ok").says("Here it is.").end(), None),
    "the result is handed over": (lambda: begun().calls("submit_report", "ok").end(), None),
    "the customer is handed over": (lambda: begun().calls("transfer_to_human_agents", "ok").end(), None),
    "the answer is saved": (lambda: begun().says("Done.").trace.tool("save_memory", {}, "ok").end(), None),
    "a question": (lambda: begun().calls("ask_user", "").end(), None),
    "an action awaits approval": (lambda: begun().asks("refund_order").end(), None),
    "an interrupt": (lambda: paused(begun().says(ANNOUNCES)), None),
    "one request of a client": (lambda: Talk().asks("search_kb").end(), None),
    "a crash": (lambda: begun().end(failed=True), None),
    "a kill": (lambda: begun().end(attributes={"spanwatch.killed": True}), None),
    "no root yet": (lambda: begun().trace, None),
    "not captured": (lambda: begun().trace.answer().end(), None),
    "only a role is captured": (lambda: begun().reply({}, "stop").end(), None),
    "redacted": (lambda: begun().says("[REDACTED]").end(), None),
}


@pytest.mark.parametrize("name", RUNS)
def test_how_a_run_ends_in_an_agent_that_usually_answers(name):
    make, expected = RUNS[name]
    simulation = taught()
    assert [ending(simulation, make(), order) for order in (1, -1)] == [expected] * 2


def test_a_new_agent_is_judged_only_by_its_words():
    assert detect(Unfinished, begun().end(), begun().says("").end()) == []
    assert [one.action for one in detect(Unfinished, begun().says(ANNOUNCES).end())] == ["notify"]


def test_an_agent_that_always_ends_on_a_tool_call_is_left_alone():
    assert ending(taught(lambda: begun().calls("post_entry", "ok").end()), begun().end()) is None


def test_a_tool_that_ends_every_run_that_calls_it_is_learned_as_an_ending():
    simulation = taught()
    endings = [ending(simulation, begun().calls("file_claim", "ok").end()) for _ in range(4)]
    assert endings == ["tool_call"] * 2 + [None] * 2


def test_a_client_that_runs_calls_written_as_text_is_learned():
    def request():
        return Talk().says("Thought: I must look.\nAction: search\nAction Input: {}").end()

    assert ending(taught(request), request()) is None
    assert ending(taught(), request()) == "writes_call"


def test_an_agent_that_breaks_is_not_learned_as_normal_at_once():
    simulation = taught()
    assert {ending(simulation, begun().end()) for _ in range(60)} == {"tool_call"}


@pytest.mark.parametrize(
    ("answer", "outcome", "success"), [("Done.", None, True), (ANNOUNCES, None, False), (ANNOUNCES, "success", True)]
)
def test_the_ending_stands_in_for_an_outcome(answer, outcome, success):
    engine = Engine(Settings())
    request = begun().says(answer).end(attributes={"task.outcome": outcome}).protobuf()
    engine.take(engine.context.intake.protobuf(request, 1.0).steps)
    engine.finish()
    assert [succeeded(run) for run in engine.drain().summaries] == [success]
