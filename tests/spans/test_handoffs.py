"""Who hands over to whom, as real frameworks write it."""

import gzip
import json

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

from spanwatch.content.results.reduction import reduce_arguments
from tests.engine.test_totals import summaries
from tests.spans.otlp import CAPTURES, TOOL, step_of, steps_of

BOTH = ["billing", "shipping"]
# The givers, where the spans name them, and whether the spans have arguments.
STACKS = {
    "openai_agents_openinference": (BOTH, True),
    "openai_agents_openllmetry": (BOTH, False),
    "langgraph_openinference": (BOTH, False),
    "langgraph_openllmetry": (BOTH, True),
    "strands": (["", ""], True),
    "google_adk": (BOTH, False),
}


def steps(stack):
    return steps_of(TracesData.FromString(gzip.decompress((CAPTURES.parent / f"handoffs/{stack}.pb.gz").read_bytes())))


@pytest.mark.parametrize("stack", STACKS)
def test_there_and_back_are_two_different_handoffs(stack):
    givers, has_arguments = STACKS[stack]
    handoffs = [step for step in steps(stack) if step.kind == "handoff"]
    assert [step.actor for step in handoffs] == givers
    assert [step.arguments is not None for step in handoffs] == [has_arguments] * 2
    assert len({(step.actor, step.name, step.arguments) for step in handoffs}) == 2


@pytest.mark.parametrize("stack", sorted(STACKS.keys() - {"google_adk"}))
@pytest.mark.parametrize("dropped", [(), ("tool", "handoff")])
def test_a_handoff_is_no_tool_call_on_its_span_or_in_a_prompt(stack, dropped):
    (run,) = summaries([[step for step in steps(stack) if step.kind not in dropped]])
    assert [call.name for call in run.calls if call.kind == "tool"] == ["get_order"]


def test_adk_names_the_taker_in_the_arguments():
    arguments = json.dumps({"agent_name": "billing"})
    attributes = TOOL | {"gen_ai.tool.name": "transfer_to_agent", "gcp.vertex.agent.tool_call_args": arguments}
    step = step_of(attributes, "execute_tool transfer_to_agent", scope="gcp.vertex.agent")
    assert (step.kind, step.arguments) == ("handoff", reduce_arguments(arguments))


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        ("Successfully transferred to savings", "handoff"),
        ("Successfully transferred $20 to savings", "tool"),
        ('{"ok": true}', "tool"),
        ('{"update": {"balance": 3}, "goto": []}', "tool"),
    ],
)
def test_a_tool_that_only_has_the_name_of_a_handoff_stays_a_tool(result, kind):
    assert step_of(TOOL | {"gen_ai.tool.name": "transfer_to_savings", "gen_ai.tool.call.result": result}).kind == kind


def test_a_taker_with_a_long_name_is_kept():
    name = "handoff to Seat Booking Agent"
    step = step_of({"openinference.span.kind": "TOOL"}, name, scope="openinference.instrumentation.openai_agents")
    assert step.name == name
