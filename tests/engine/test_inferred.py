"""Tool calls that only prompts tell of count like any other, and no call counts twice."""

import gzip
import random

import pytest
from msgspec.structs import replace
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.detectors import Detector, Finding, state
from spanwatch.detectors.builtin.budget.detector import Budget
from spanwatch.detectors.builtin.empty_result import EmptyResult
from spanwatch.engine.engine import Engine
from spanwatch.engine.ledger.inferred import WINDOW
from spanwatch.intake.otlp import Intake
from spanwatch.protocol.step import Dialogue, Exchange, Step
from spanwatch.settings import Settings
from spanwatch.testing import Simulation
from tests.docs import blocks
from tests.engine.test_totals import TRACE, facts, in_every_order, model, step, summaries
from tests.spans.otlp import CAPTURES, CHAT, EXPECTED, request, span, steps_of

COUNTS = ("tool_calls", "tool_errors", "empty_results")
ID = "call_0123456789abcdef"


def told(tool="search", call_id=ID, result="found it", query="kettle", **fields) -> Exchange:
    return Exchange(tool, call_id, reduce_arguments({"q": query}), reduce_result(result), **fields)


def prompt(span_id: str, start: float, *exchanges: Exchange, position=1, after_user=False, parent="root", **fields):
    dialogue = Dialogue(exchanges=exchanges, position=position, after_user=after_user)
    return model(span_id, parent, start, start + 1, dialogue=dialogue, **fields)


def counts(*steps: Step) -> tuple[int, ...]:
    totals = in_every_order(*steps)
    return tuple(totals[name] for name in COUNTS)


def totals_of(steps: list[Step]) -> dict[str, int]:
    runs = summaries([steps])
    return {name: sum(facts(run)[name] for run in runs) for name in COUNTS}


# These captures' prompts hold no history, or no content.
WITHOUT_HISTORY = {
    "agent_framework",
    "google_adk",
    "langfuse",
    "litellm",
    "mcp",
    "openai_v2__latest",
    "openai_v2_manual",
}
SCENARIOS = ("healthy", "loop", "parallel", "empty", "empty_none", "tool_error", "subagent", "mixed")


def not_in_prompts(stack: str, scenario: str) -> set[str]:
    if scenario == "tool_error" and stack.startswith("pydantic_ai") and not stack.endswith("double"):
        return {"tool_errors"}  # the message holds the error's text, and no mark that it is one
    return set()


@pytest.mark.parametrize("stack", sorted(EXPECTED.keys() - WITHOUT_HISTORY))
def test_real_prompts_alone_give_the_counts_that_the_tool_spans_give(stack):
    steps = Intake().protobuf(gzip.decompress((CAPTURES / f"{stack}.pb.gz").read_bytes()), None).steps
    scenarios = EXPECTED[stack].keys() & SCENARIOS
    assert scenarios
    for scenario in scenarios:
        own = [each for each in steps if each.trace_id in EXPECTED[stack][scenario]["traces"]]
        # No prompt follows a tool that gives the answer.
        expected = totals_of([each for each in own if not each.final])
        if scenario == "empty_none":  # the OpenAI Agents SDK leaves a None out of its span, but not out of the prompt
            expected["empty_results"] = 2
        found = totals_of([each for each in own if each.kind != "tool"])
        assert found["tool_calls"] > 0
        for name in set(COUNTS) - not_in_prompts(stack, scenario):
            assert found[name] == expected[name], (scenario, name)


@pytest.mark.parametrize(
    "client", ["openai_v2", "openai_openllmetry", "anthropic_openllmetry", "anthropic_openinference"]
)
def test_a_real_model_client_alone_shows_the_tool_calls(client):
    message = TracesData.FromString(gzip.decompress((CAPTURES.parent / f"clients/{client}.pb.gz").read_bytes()))
    assert totals_of(steps_of(message)) == {"tool_calls": 3, "tool_errors": 1, "empty_results": 1}


def test_the_example_in_the_manual():
    one = span("chat", CHAT | {"gen_ai.input.messages": blocks("guides/connect/otlp.md#messages", "json")[0]})
    (run,) = summaries([steps_of(request(one))])
    assert [(call.name, call.empty) for call in run.calls if call.kind == "tool"] == [("search_orders", 1)]


def test_calls_failures_and_empty_results_are_counted_from_prompts():
    first = prompt("a", 2, told(result="[]"), told(call_id=ID + "2", failed=True))
    assert counts(first, prompt("b", 4, told("read", ID + "3"), position=3)) == (3, 1, 1)


@pytest.mark.parametrize("call_id", [ID, "call_0", ""])
@pytest.mark.parametrize("name", ["search", "mcp__shop__search", "Search", "db.query", "tool"])
def test_a_call_with_a_span_counts_once_whatever_the_span_calls_it(name, call_id):
    span = step("t", "root", "tool", 1, 2, name=name, failed=True)
    assert counts(model("a", "root", 0, 1), span, prompt("b", 2, told(call_id=call_id, failed=True))) == (1, 1, 0)


def test_tools_with_and_without_spans_add_up():
    turns = prompt("a", 2, told()), prompt("b", 4, told("read", ID + "2", "[]"), position=3)
    last = step("u", "root", "tool", 5.5, 6, name="send")  # no prompt follows it
    assert counts(step("t", "root", "tool", 1, 2), *turns, last) == (3, 0, 1)


@pytest.mark.parametrize(("one", "other"), [(ID, ID), ("call_0", "call_0"), ("", ""), (ID, "")])
def test_two_instrumentors_tell_of_one_call(one, other):
    outer = prompt("a", 2, told(call_id=one), told(call_id=one, query="mug"), source="framework")
    inner = prompt(
        "b", 2.1, told(call_id=other, failed=True), told(call_id=other, query="mug"), position=2, source="sdk"
    )
    assert counts(outer, replace(inner, parent_id="a")) == (2, 1, 0)


@pytest.mark.parametrize("call_id", [ID, "call_0", ""])
def test_a_retry_tells_of_the_same_call(call_id):
    assert counts(prompt("a", 2, told(call_id=call_id), failed=True), prompt("b", 4, told(call_id=call_id)))[0] == 1


@pytest.mark.parametrize("call_id", ["call_0", "", "functions.search:0"])
def test_equal_calls_in_later_turns_are_new_calls_though_their_id_is_used_again(call_id):
    assert counts(*(prompt(f"m{n}", 2 * n, told(call_id=call_id), position=2 * n + 1) for n in range(4)))[0] == 4


@pytest.mark.parametrize("kind", ["handoff", "answer", "rejected"])
def test_what_runs_no_tool_is_no_tool_call(kind):
    assert counts(prompt("a", 2, told(kind=kind)))[0] == 0


@pytest.mark.parametrize("kind", ["handoff", "retrieval"])
def test_a_span_of_another_kind_stands_for_its_call(kind):
    turn = prompt("a", 2, told("route"), told("read", ID + "2"))
    assert counts(step("t", "root", kind, 1, 2, name="route"), turn)[0] == 1


def test_a_sub_agent_that_is_called_as_a_tool_counts_once():
    inner = prompt("i", 3, told("search", ID + "2"), parent="sub")
    around = step("sub", "t", "agent", 1, 5, name="researcher"), prompt("o", 6, told("researcher"))
    assert counts(inner, *around)[0] == 2
    assert counts(inner, *around, step("t", "root", "tool", 1, 5.5, name="researcher"))[0] == 2


def test_a_call_from_before_the_users_message_belongs_to_this_run_only_if_it_was_asked_for_here():
    resumed = prompt("b", 2, told(), after_user=True)
    assert counts(resumed)[0] == 0
    assert counts(model("a", "root", 0, 1), resumed)[0] == 1


def test_a_request_that_is_its_own_run_counts_only_its_newest_turn():
    assert counts(prompt("a", 0, told(call_id="1", turns_ago=1), told(call_id="2"), parent=""))[0] == 1


def random_run(rng: random.Random) -> tuple[list[Step], dict[str, int]]:
    """An agent whose tools may have spans, and whose model calls may be retried or told of twice; and the truth."""
    traced = {tool for tool in ("search", "read", "send") if rng.random() < 0.4}
    ids = rng.choice([lambda n: f"{ID}{n}", lambda n: "call_0", lambda n: ""])
    sources = ["framework", "sdk"][: rng.choice([1, 2])]
    steps, truth = [model("first", "root", 0, 1)], dict.fromkeys(COUNTS, 0)
    for turn in range(1, rng.randint(2, 8)):
        now, exchanges = 10.0 * turn, []
        for place in range(rng.randint(1, 3)):
            tool, outcome = rng.choice(["search", "read", "send"]), rng.choice(["ok", "ok", "failed", "empty"])
            failed, empty = outcome == "failed", outcome == "empty"
            exchanges.append(told(tool, ids(f"{turn}.{place}"), "[]" if empty else "found", failed=failed))
            truth = {name: truth[name] + n for name, n in zip(COUNTS, (1, failed, empty), strict=True)}
            if tool in traced:
                at = now + place
                steps.append(
                    step(f"t{turn}.{place}", "root", "tool", at, at + 1, name=tool, failed=failed, empty=empty)
                )
        for attempt in range(rng.choice([1, 1, 2])):
            for number, source in enumerate(sources):
                span_id, start = f"m{turn}.{attempt}{source}", now + 4 + 2 * attempt
                steps.append(prompt(span_id, start, *exchanges, position=2 * turn + number, source=source))
    return steps, truth


@pytest.mark.parametrize("seed", range(60))
def test_any_order_and_any_restart_give_the_true_counts_and_firm_totals_never_pass_them(seed):
    rng = random.Random(seed)
    steps, truth = random_run(rng)
    steps += rng.choices(steps, k=3)
    rng.shuffle(steps)
    engine, firm, restart = Engine(Settings()), [], rng.randrange(len(steps))
    for number, each in enumerate(steps):
        engine.take([replace(each, arrival=1.8e9)])
        firm.append(engine.runs.open[TRACE].firm_totals().tool_calls)
        if number == restart:
            saved, engine = engine.runs.dump(TRACE), Engine(Settings())
            engine.runs.restore(TRACE, saved)
    run = engine.runs.open[TRACE]
    assert {name: facts(run.summary(with_calls=True))[name] for name in COUNTS} == truth
    assert firm == sorted(firm)
    assert firm[-1] <= truth["tool_calls"]


def test_a_long_run_is_exact_and_its_state_bounded():
    engine = Engine(Settings())
    engine.take(prompt(f"m{n}", n, told(call_id=f"{ID}{n}", failed=n % 2 == 0)) for n in range(10 * WINDOW))
    run = engine.runs.open[TRACE]
    assert (run.totals.tool_calls, run.totals.tool_errors) == (10 * WINDOW, 5 * WINDOW)
    assert facts(run.summary(with_calls=True))["tool_calls"] == 10 * WINDOW
    assert len(engine.runs.dump(TRACE)) < 400_000


class Listener(Detector):
    kinds = ("tool",)

    calls: int = state(0)

    def on_step(self, run, step):
        self.calls += 1
        return Finding(f"{step.name} {step.inferred}", subject=str(self.calls))


def heard(detector, *steps: Step, **settings) -> list:
    simulation = Simulation(detector, **settings)
    return [
        finding for each in steps for finding in simulation.send(replace(each, arrival=1.8e9))
    ] + simulation.finish()


def test_a_detector_hears_of_each_call_once_and_its_finding_names_a_real_span():
    span, turn = step("t", "root", "tool", 1, 2), prompt("a", 2, told())
    assert [(one.summary, one.span_id) for one in heard(Listener, span, turn)] == [("search False", "t")]
    assert [(one.summary, one.span_id) for one in heard(Listener, turn, span)] == [("search True", "a")]
    later = step("u", "root", "tool", 3.5, 4)
    assert [one.span_id for one in heard(Listener, turn, later, span)] == ["a", "u"]


def test_a_budget_of_steps_counts_calls_from_prompts():
    turns = [prompt(f"m{n}", 2 * n, told(call_id=f"{ID}{n}")) for n in range(4)]
    assert "kill" in [finding.action for finding in heard(Budget, *turns, run={"steps": 7})]
    assert "kill" not in [finding.action for finding in heard(Budget, *turns, run={"steps": 8})]


def test_an_answer_after_nothing_is_seen_in_prompts_unless_an_earlier_turn_found_something():
    def actions(*exchanges: Exchange) -> list[str]:
        return [finding.action for finding in heard(EmptyResult, prompt("a", 0, *exchanges, parent="", finish="stop"))]

    assert "notify" in actions(told(result="[]"))
    assert "notify" not in actions(told(turns_ago=1), told(result="[]"))
