"""What the library sends, and what it leaves alone."""

import gc
import ssl
import weakref

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry import propagate, trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from spanwatch.agent import Budget, RunKilled, connect
from spanwatch.intake.otlp import Intake
from spanwatch.spans.mapping import Mapping
from tests.agent.shop import Shop
from tests.agent.stand_in import StandIn
from tests.support.waiting import until

SECRET = "zanzibar"


def steps(stand_in):
    return Intake(Mapping()).protobuf(b"".join(stand_in.bodies), None).steps


def test_each_span_carries_the_runs_identity_dimensions_and_budget(watch, shop, stand_in):
    budget = Budget(usd=0.5, tokens=9000, steps=20, seconds=60)
    with watch.run("refund", session="s1", user=7, tenant="acme", prompt_version="v2", budget=budget) as run:
        with shop.model({"gen_ai.conversation.id": "the framework's own"}):
            pass
        with watch.run("helper", budget=Budget(steps=1)):
            pass
        run.outcome = "success"
    until(lambda: len(stand_in.spans()) == 3)  # with no flush

    model, helper, root = steps(stand_in)
    assert (root.kind, root.name, root.span_id, root.trace_id) == ("workflow", "refund", run.run_id, run.trace_id)
    assert (helper.kind, helper.name) == ("agent", "helper")
    assert model.dimensions == {"session": "s1", "user": "7", "tenant": "acme", "prompt_version": "v2"}
    assert root.dimensions == model.dimensions | {"outcome": "success"}
    for step in (model, helper, root):
        assert (step.agent, step.run_id) == ("shop-agent", run.run_id)
        assert (step.allowance.usd, step.allowance.tokens, step.allowance.steps) == (0.5, 9000, 20)


def test_no_content_is_on_the_wire_and_other_exporters_keep_theirs(stand_in):
    shop = Shop(resource=Resource({"service.name": "shop-agent", "process.command_line": f"ask {SECRET}"}))
    shop.tracer = shop.provider.get_tracer("shop", attributes={"note": SECRET})
    with connect(stand_in.url, provider=shop.provider) as watch, pytest.raises(ValueError), watch.run():
        link = trace.Link(trace.get_current_span().get_span_context(), {"why": SECRET})
        with shop.model({"gen_ai.input.messages": f'[{{"content": "{SECRET}"}}]'}, links=[link]) as span:
            span.add_event("gen_ai.choice", {"message": SECRET})
        with shop.span(f"SELECT * FROM users WHERE name = '{SECRET}'", {"custom.note": SECRET}):
            pass
        with shop.tool("search", SECRET, f"{SECRET} found"):
            raise ValueError(f"no {SECRET}")

    assert SECRET.encode() not in b"".join(stand_in.bodies)
    sent = steps(stand_in)
    assert [(step.kind, step.failed) for step in sent if step.kind != "other"] == [
        ("model", False),
        ("tool", True),
        ("workflow", True),
    ]
    assert {step.agent for step in sent} == {"shop-agent"}
    assert sent[-2].arguments and sent[-2].result
    assert all(SECRET in span.to_json() for span in shop.ended)


def test_extractors_and_a_mapping_apply_inside_the_agent(stand_in, shop):
    def asks_for_kettle(span):
        return span.arguments == "kettle"

    mapping = Mapping(names={"my.call": "tool"}, tool="my.name", arguments="my.input")
    options = {"mapping": mapping, "extractors": [asks_for_kettle]}
    watch = connect(stand_in.url, service="shop-agent", provider=shop.provider, **options)
    with pytest.raises(RunKilled), watch.run() as run:
        with shop.span("my.call", {"my.name": "find", "my.input": "kettle"}):
            stand_in.kill(run)
        with shop.span("my.call"):
            pytest.fail("a mapped tool started")
    watch.flush()
    tool = steps(stand_in)[0]
    assert (tool.kind, tool.name, tool.features) == ("tool", "find", {"asks_for_kettle": True})


@settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(text=st.text(st.characters(), max_size=300) | st.just("\ud800"))
def test_any_text_in_names_and_dimensions_arrives(watch, shop, stand_in, caplog, text):
    caplog.set_level("CRITICAL", "opentelemetry")  # it logs the lone surrogate, which xdist cannot carry
    stand_in.bodies.clear()
    with watch.run(text, user=text, **{"x" + text: "y"}) as run, shop.tool(text, text, text):
        run.outcome = text
    assert watch.flush()
    assert [step.run_id for step in steps(stand_in)] == [run.run_id] * 2


def test_a_sampled_out_run_is_still_watched_and_stays_out_of_other_exporters(stand_in):
    shop, theirs = Shop(sampler=ALWAYS_OFF), InMemorySpanExporter()
    shop.provider.add_span_processor(SimpleSpanProcessor(theirs))
    with connect(stand_in.url, service="shop-agent", provider=shop.provider) as watch:
        with shop.span("outside any run") as span:
            assert not span.is_recording()
        with pytest.raises(RunKilled), watch.run() as run:
            shop.turn()
            stand_in.kill(run)
            shop.keep_going()
    assert [step.kind for step in steps(stand_in)] == ["model", "tool", "workflow"]
    assert theirs.get_finished_spans() == ()


def test_stamps_survive_the_limit_on_attributes(stand_in):
    shop = Shop(span_limits=SpanLimits(max_span_attributes=4))
    with connect(stand_in.url, service="shop-agent", provider=shop.provider) as watch, watch.run() as run:
        shop.turn()
    assert {(step.agent, step.run_id) for step in steps(stand_in)} == {("shop-agent", run.run_id)}
    assert steps(stand_in)[0].dropped_attributes == 2


def test_baggage_holds_the_run_and_nothing_about_people(watch):
    headers = {}
    with watch.run(user="ada", tenant="acme") as run:
        propagate.inject(headers)
    assert set(headers["baggage"].split(",")) == {f"spanwatch.run.id={run.run_id}", "spanwatch.agent=shop-agent"}


def test_two_watches_share_a_provider(watch, shop, stand_in):
    with StandIn() as other, connect(other.url, service="second", provider=shop.provider) as second:
        with watch.run():
            shop.turn()
        with second.run():
            pass
        with shop.model():
            pass
    watch.flush()
    assert [step.agent for step in steps(stand_in)] == ["shop-agent"] * 3
    assert [step.agent for step in steps(other)] == ["second"] * 2


def test_spans_may_go_to_a_collector_while_signals_come_from_the_server(stand_in, shop):
    with StandIn() as collector:
        watch = connect(collector.url, signals=stand_in.url, service="shop-agent", provider=shop.provider)
        with watch, pytest.raises(RunKilled), watch.run() as run:
            stand_in.kill(run)
    assert (len(collector.spans()), collector.receipts, collector.streams) == (1, [], [])
    assert (stand_in.spans(), len(stand_in.receipts)) == ([], 1)


def test_a_provider_that_wraps_the_sdks_can_be_joined(stand_in, shop):
    class Wrapper:  # as Logfire's, which is not hashable
        __hash__ = None
        add_span_processor, get_tracer = shop.provider.add_span_processor, shop.provider.get_tracer

    with connect(stand_in.url, service="shop-agent", provider=Wrapper()) as watch, watch.run():
        shop.turn()
    assert len(steps(stand_in)) == 3


def test_a_finished_run_is_forgotten_with_the_spans_it_never_ended(watch, shop):
    with watch.run() as run:
        shop.tracer.start_span("leaked")
    watch.flush()
    alive = weakref.ref(run)
    del run
    gc.collect()
    assert alive() is None


def test_https_with_a_token(certificate, shop, monkeypatch, caplog):
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    serving.load_cert_chain(*certificate)
    monkeypatch.setenv("SPANWATCH_TOKEN", "sesame\n")

    with StandIn(tls=serving) as server:
        with connect(server.url, provider=shop.provider):
            until(lambda: "CERTIFICATE_VERIFY_FAILED" in caplog.text)
        trusting = certificate.trust()
        with connect(f"{server.url}/v1/traces", service="shop-agent", tls=trusting, provider=shop.provider) as watch:
            with pytest.raises(RunKilled), watch.run() as run:
                server.kill(run)
            assert watch.flush()
    assert server.tokens == {"Bearer sesame"}
    assert len(server.spans()) == len(server.receipts) == 1


@pytest.mark.parametrize(
    ("url", "options", "complaint"),
    [
        ("127.0.0.1:1", {}, "the server is http://HOST:PORT"),
        ("http://127.0.0.1:port", {}, "the server is http://HOST:PORT"),
        ("kafka://", {}, "a Kafka address is HOST:PORT"),
        ("kafka://127.0.0.1:x", {}, "a Kafka address is HOST:PORT"),
        ("kafka://me:hunter2@127.0.0.1:1", {}, "not in the URL$"),
        ("kafka://127.0.0.1:1", {"sasl": ("MAGIC", "me", "hunter2")}, "SCRAM-SHA-512, or .* if need be$"),
        ("http://127.0.0.1:1", {"tls": True}, "needs an https:// URL"),
        ("http://127.0.0.1:1", {"token": "a\nb"}, "header cannot carry"),
    ],
)
def test_a_wrong_setting_is_named_at_once(url, options, complaint, shop):
    with pytest.raises(ValueError, match=complaint):
        connect(url, provider=shop.provider, **options)


def test_misuse_is_named(watch):
    for limit in (0, -1, float("nan"), "5"):
        with pytest.raises(ValueError, match="usd must be a positive number"):
            Budget(usd=limit)
    with pytest.raises(TypeError, match=r"Budget\(usd"):
        watch.run(budget=5)
    with pytest.raises(TypeError, match="with its brackets"):
        watch.run(print)
    with pytest.raises(ValueError, match="not a NoOpTracerProvider"):
        connect("http://127.0.0.1:1", provider=trace.NoOpTracerProvider())
