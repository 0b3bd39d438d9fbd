"""Real frameworks' spans, against the counts that their scripted model kept."""

import pytest

from spanwatch.detectors.run import Summary
from spanwatch.intake.otlp import Intake
from spanwatch.settings import Settings
from spanwatch.spans.privacy import Redactor
from spanwatch.streams.replay import Replay
from tests.spans.otlp import CAPTURES, EXPECTED, capture, reduced, steps_of

WITHOUT_CONTENT = {"google_adk", "agent_framework"}
WITH_LOOPS = [stack for stack in EXPECTED if "loop" in EXPECTED[stack] and stack not in WITHOUT_CONTENT]
# Words from the prompts, arguments, results, answers and errors of every capture, and from its URLs and stack traces.
CONTENT = [b"A-1001", b"X-1", b"shipped", b"Where is", b"unavailable", b"support agent", b"127.0.0.1", b"/app/"]


def tools(stack, scenario):
    steps = Intake().protobuf(capture(stack).SerializeToString(), None).steps
    traces = EXPECTED[stack][scenario]["traces"]
    return [step for step in steps if step.trace_id in traces and step.kind == "tool" and not step.final]


@pytest.mark.parametrize("stack", EXPECTED)
def test_totals(stack):
    replay = Replay(Settings())
    runs = [run for run in replay.run(replay.read([CAPTURES / f"{stack}.pb.gz"])) if isinstance(run, Summary)]
    for scenario, truth in EXPECTED[stack].items():
        if scenario != "packages":
            own = [run for run in runs if run.trace_id in truth["traces"]]
            totals = {key: sum(getattr(run.totals, key) for run in own) for key in truth if key != "traces"}
            assert {"traces": sorted(run.trace_id for run in own), **totals} == truth, scenario


@pytest.mark.parametrize("stack", EXPECTED)
def test_every_route_gives_the_same_steps_and_the_agent_sends_no_content(stack):
    message = capture(stack)
    assert len(steps_of(message)) == sum(len(g.spans) for block in message.resource_spans for g in block.scope_spans)
    sent = reduced(message, Redactor()).SerializeToString()
    assert [word for word in CONTENT if word in sent] == []
    assert stack == "mcp" or any(word in message.SerializeToString() for word in CONTENT)


@pytest.mark.parametrize("stack", WITH_LOOPS)
def test_equal_calls_look_equal_and_others_do_not(stack):
    assert [call.result.empty for call in tools(stack, "loop")] == [False] * 8
    assert len({(call.arguments.exact, call.result.exact) for call in tools(stack, "loop")}) == 1
    assert len({call.arguments.exact for call in tools(stack, "parallel")}) == 8


@pytest.mark.parametrize("stack", WITH_LOOPS)
def test_content_that_is_off_is_unknown(stack):
    calls = tools(stack, "loop_nocontent")
    assert [(call.arguments, call.result, call.empty) for call in calls] == [(None, None, False)] * 8
