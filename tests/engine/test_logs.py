"""Messages and scores that come as OTLP logs serve as they would on the span."""

import json

import pytest
from msgspec.structs import replace

from spanwatch.detectors.builtin.quality import Quality
from spanwatch.engine import logs as joining
from spanwatch.intake.otlp import Intake, Undecodable
from spanwatch.intake.otlp import logs as decoding
from spanwatch.intake.otlp.logs import LogIntake
from spanwatch.testing import Simulation, Trace
from tests.support import logs

PAGE = "The kettle is packed and sent on the day of the order. " * 8


class Server(Simulation):
    """Only a live engine takes logs. `runs` has a summary for each time that a run closed."""

    def __init__(self, *detector, **settings):
        super().__init__(*detector, live=True, **settings)
        self.runs = []

    def _start(self, settings):
        engine = super()._start(settings)
        drain = engine.drain

        def keeping_summaries():
            output = drain()
            self.runs += output.summaries
            return output

        engine.drain = keeping_summaries
        return engine


def conversation(results, answer, on_spans=False, stamped=False):
    """An agent whose tool has no spans. Returns its trace, and each model call's prompt and reply."""
    trace, prompt, calls = Trace(), [logs.QUESTION], []
    stamp = {"spanwatch.run.id": trace.root_id} if stamped else {}
    for number, result in enumerate([*results, None]):
        call = {"id": f"call_{number}", "function": {"name": "search_orders", "arguments": '{"q": "kettle"}'}}
        reply = {"role": "assistant"} | ({"content": answer} if result is None else {"tool_calls": [call]})
        own = {"gen_ai.input.messages": json.dumps(prompt), "gen_ai.output.messages": json.dumps([reply])}
        trace.model(finish="stop" if result is None else "tool_calls", attributes=stamp | (own if on_spans else {}))
        calls.append((prompt, reply))
        prompt = [*prompt, reply, {"role": "tool", "tool_call_id": call["id"], "content": result}]
    return trace.end(attributes=stamp), calls


def steps_of(simulation, *records, intake=None, encode=logs.protobuf):
    intake = intake or LogIntake()
    decoded = intake.decode(Intake(), encode(*records), encode is logs.as_json, simulation.now)
    intake.accept(decoded, simulation.now)
    return decoded.steps


def outcome(simulation, trace):
    """The findings, each with the number of the span that drew it, and the totals."""
    simulation.wait(10)
    numbers = {span.span_id: number for number, span in enumerate(trace.spans)}
    run = simulation.runs[-1]
    found = [(one.detector, one.action, numbers.get(one.span_id)) for one in simulation.findings]
    return found, run.totals, run.status, round(run.end - run.start, 3)


STORIES = {
    "a loop": ([PAGE] * 12, "Done.", ("loop", "kill")),
    "two repeats": ([PAGE] * 2, "Done.", None),
    "an invention": (["[]"], "I found nothing, but it costs $12.95.", ("empty_result", "notify")),
    "an honest answer": (["[]"], "I couldn't find order 48213.", ("empty_result", "record")),
}


@pytest.mark.parametrize("form", [logs.one_each, logs.all_in_one])
@pytest.mark.parametrize("order", ["before", "after", "all first", "all last", "twice", "on the spans too", "stamped"])
@pytest.mark.parametrize("story", STORIES)
def test_messages_serve_as_on_the_span(story, order, form):
    results, answer, expected = STORIES[story]
    plain, (trace, _) = Server(), conversation(results, answer, on_spans=True)
    plain.send(*plain.steps(trace))
    wanted = outcome(plain, trace)
    assert expected in [found[:2] for found in wanted[0]] if expected else not wanted[0]

    simulation = Server()
    trace, calls = conversation(results, answer, order == "on the spans too", order == "stamped")
    *spans, root = simulation.steps(trace)
    logged = [steps_of(simulation, *form(trace, number, *call))[0] for number, call in enumerate(calls)]
    pairs = list(zip(logged, spans, strict=True))
    sequence = {
        "after": [step for log, span in pairs for step in (span, log)],
        "all first": [*logged, *spans],
        "all last": [*spans, *logged],
        "twice": [step for log, span in pairs for step in (log, span, log)],
    }.get(order, [step for pair in pairs for step in pair])
    simulation.send(*sequence[:1])
    simulation.restart()
    simulation.send(*sequence[1:], root)
    assert outcome(simulation, trace) == wanted


@pytest.mark.parametrize("encode", [logs.protobuf, logs.as_json])
def test_a_prompt_that_comes_a_record_at_a_time_is_read_whole(encode):
    simulation, intake = Server(), LogIntake()
    trace, calls = conversation(["a", "[]"], "Nothing was found.")
    records = logs.one_each(trace, 2, *calls[2])
    [apart] = [step for one in records for step in steps_of(simulation, one, intake=intake, encode=encode)]
    assert apart == steps_of(simulation, *records)[0]
    assert [one.result.empty for one in apart.dialogue.exchanges] == [False, True]
    assert intake.expire(simulation.now) is None


@pytest.mark.parametrize("lost", ["its start", "to age", "for room"])
def test_a_prompt_that_is_partly_lost_is_unknown(lost, monkeypatch):
    if lost == "for room":
        monkeypatch.setattr(decoding, "PROMPT_BYTES", 100)
    simulation, intake = Server(), LogIntake()
    trace, calls = conversation(["[]"], "I couldn't find order 48213.")
    first, *rest = logs.one_each(trace, 1, *calls[1])
    if lost != "its start":
        steps_of(simulation, first, intake=intake)
    if lost == "to age":
        intake.expire(simulation.now + decoding.PROMPT_SECONDS)
    [step] = steps_of(simulation, *rest, intake=intake)
    assert (step.dialogue.observation, step.dialogue.answer.admits, step.dialogue.answer.unsupported) == (None, 1, None)


@pytest.mark.parametrize("when", ["before", "during", "an hour later"])
@pytest.mark.parametrize("stamped", [False, True])
def test_a_score_reaches_quality_once_and_leaves_the_run_as_it_was(when, stamped):
    simulation = Server(Quality, floors={"relevance": 0.5})
    trace, _ = conversation([], "Hello.", stamped=stamped)
    answer, root = simulation.steps(trace)

    def send_score():
        simulation.send(*steps_of(simulation, *[logs.score(trace, 1, 0.2)] * 2))

    for moment, action in {"before": answer, "during": root, "an hour later": None}.items():
        if moment == when:
            simulation.wait(0 if action else 3600)
            send_score()
        simulation.send(*filter(None, [action]))
    simulation.wait(10)
    [finding] = simulation.findings
    assert finding.summary == "The run scored 0.2 for relevance, below its floor of 0.5."
    run = simulation.runs[-1]
    assert (run.status, run.run_id, run.end, run.spans) == ("finished", root.run_id, root.end, 3)


def test_logs_alone_make_no_run_and_wait_within_bounds(monkeypatch):
    monkeypatch.setattr(joining, "WAITING_BYTES", 5000)
    simulation = Server()
    for _ in range(20):
        trace, calls = conversation([], "Hello.")
        simulation.send(*steps_of(simulation, logs.score(trace, 0, 1.0), *logs.one_each(trace, 0, *calls[0])))
    waiting = simulation.engine.state()["logs"]
    assert 0 < len(waiting.keys()) == 40 - simulation.engine.context.limits_hit["waiting_logs"] < 40
    simulation.wait(700)
    assert (list(waiting), simulation.runs, len(simulation.engine.runs.open)) == ([], [], 0)


def test_an_outage_takes_nothing_from_the_time_that_a_log_may_wait():
    simulation = Server(Quality, floors={"relevance": 0.5})
    trace, _ = conversation([], "Hello.")
    simulation.send(*steps_of(simulation, logs.score(trace, 1, 0.2)))
    simulation.restart(outage=3600)
    simulation.wait(300)
    simulation.send(*(replace(step, arrival=simulation.now) for step in simulation.steps(trace)))
    simulation.wait(10)
    assert [finding.detector for finding in simulation.findings] == ["quality"]


def test_other_records_are_counted_and_dropped():
    trace = Trace().answer()
    nowhere = logs.score(trace, 0, 1.0)
    nowhere.trace_id = b""
    old_style = logs.record(trace, 0, "", {"message": {"content": "Hi"}}, {"event.name": "gen_ai.choice"})
    for encode in (logs.protobuf, logs.as_json):
        request = encode(logs.record(trace, 0, "", "disk is full"), nowhere, old_style)
        decoded = LogIntake().decode(Intake(), request, encode is logs.as_json, 1.0)
        assert (len(decoded.steps), decoded.read, decoded.dropped) == (1, 1, 2)


@pytest.mark.parametrize("body", [None, 7, "text", [1], {"message": 3, "finish_reason": {}}, {"tool_calls": "x"}])
@pytest.mark.parametrize("name", ["user.message", "choice", "evaluation.result", "client.inference.operation.details"])
def test_an_odd_event_costs_the_request_nothing(name, body):
    trace = Trace().answer().answer()
    records = (
        logs.record(trace, 0, f"gen_ai.{name}", body),
        logs.record(trace, 0, "gen_ai.choice"),
        logs.score(trace, 1, 1),
    )
    assert [step.scores for step in steps_of(Server(), *records) if step.scores] == [{"relevance": 1.0}]


@pytest.mark.parametrize("is_json", [False, True])
def test_a_request_that_is_no_otlp_is_refused_without_its_content(is_json):
    with pytest.raises(Undecodable, match="request for logs") as refusal:
        LogIntake().decode(Intake(), b'{"resourceLogs": "CANARY"}', is_json, 1.0)
    assert "CANARY" not in str(refusal.value)
