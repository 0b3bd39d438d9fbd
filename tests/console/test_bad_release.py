"""A change in a fleet, from a real exporter to Slack, its page and its acceptance, on both servers."""

import html
import random
import time

import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from playwright.sync_api import expect

from spanwatch.testing import Trace
from tests.console.steps import QUICK, order
from tests.support.server import Server
from tests.support.waiting import until

AGENT, GOOD, BAD = "sales-assistant", "p12", "p13 <i>新"
TITLE = f"Cost per run has doubled in {AGENT}"
SECOND = 10**9
BOTH = pytest.mark.parametrize("kind", ["embedded", pytest.param("kafka", marks=pytest.mark.slow)])


def release(server: Server, version: str, runs: int, tokens: int) -> None:
    provider = TracerProvider(resource=Resource({"service.name": AGENT}), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{server.url}/v1/traces", timeout=120)))
    tracer, chance = provider.get_tracer("shop"), random.Random(runs)
    for _ in range(runs):
        start = time.time_ns() - 2 * SECOND
        root = {"gen_ai.operation.name": "invoke_agent", "gen_ai.prompt.version": version}
        with tracer.start_as_current_span(f"invoke_agent {AGENT}", attributes=root, start_time=start):
            call = {
                "gen_ai.operation.name": "chat",
                "gen_ai.request.model": "gpt-4o",
                "gen_ai.usage.input_tokens": round(tokens * chance.uniform(0.9, 1.1)),
                "gen_ai.usage.output_tokens": 100,
                "gen_ai.response.finish_reasons": ["stop"],
            }
            tracer.start_span("chat gpt-4o", attributes=call, start_time=start).end(start + SECOND)
    assert provider.force_flush(120_000)
    provider.shutdown()


def read(server: Server, path: str) -> dict:
    """Empty while the control process moves."""
    answer = server.get(path)
    return answer.json() if answer.status == 200 else {}


def wait_for_runs(server: Server, count: int) -> None:
    until(lambda: read(server, "/api/runs?only=closed&limit=1").get("total") == count, 180, f"{count} runs")


@BOTH
def test_a_bad_release_draws_one_message_across_crashes_and_can_be_accepted(kind, request, serve, receiver, page):
    flags = ["--kafka", request.getfixturevalue("kafka")] if kind == "kafka" else []
    workers = [serve("--slack", receiver.url, *flags, config=QUICK, wait=False) for _ in range(2 if flags else 1)]
    for worker in workers:
        worker.wait_ready()

    def crash() -> Server:
        """On Kafka the other worker takes all over, and is the next to crash."""
        workers[0].kill()
        workers.reverse()
        if flags:
            until(lambda: read(workers[0], "/api/runs"), 180, "the takeover")
        workers[-1].start()
        return workers[0]

    release(workers[0], GOOD, 60, 4000)
    wait_for_runs(workers[0], 60)  # a chart has each run at its close, and runs that close together share a moment
    release(workers[0], BAD, 1, 8400)
    wait_for_runs(workers[0], 61)
    server = crash()
    assert receiver.requests == []
    release(server, BAD, 30, 8400)
    [message] = receiver.wait(seconds=180)
    assert TITLE in message["text"]
    assert f"since prompt version {BAD} appeared" in html.unescape(str(message))
    wait_for_runs(server, 91)

    page.goto(f"{server.url}/incidents")
    page.get_by_role("link", name=TITLE).click()
    chart = page.get_by_role("img", name="Cost per run: usually")
    band, change = chart.locator("rect.usual").bounding_box(), chart.locator("line.change").bounding_box()
    dots = [dot.bounding_box() for dot in chart.locator("circle").all()]
    centres = [(dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2) for dot in dots]
    (first_x, first_y), (last_x, last_y) = centres[0], centres[-1]
    assert first_x < change["x"] + change["width"] / 2 <= last_x
    assert last_y < band["y"] < first_y < band["y"] + band["height"]
    incident_path = page.url.removeprefix(server.url)
    page.get_by_role("link", name="All affected runs").click()
    expect(page.get_by_role("heading", name="31 runs")).to_be_visible()
    expect(page.get_by_role("link", name=GOOD)).to_have_count(0)

    page.goto(f"{server.url}/agents")
    expect(page.locator(".versions tbody tr")).to_contain_text([BAD, GOOD])
    expect(page.locator(".versions tbody tr").first.get_by_role("img", name="worse")).to_have_count(2)  # cost, tokens
    page.set_viewport_size({"width": 375, "height": 700})
    for path in ("/agents", incident_path):
        page.goto(server.url + path)
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        expect(page.locator("main i")).to_have_count(0)
    page.goto("about:blank")

    server = crash()
    release(server, BAD, 29, 8400)
    wait_for_runs(server, 120)
    assert len(receiver.requests) == 1

    page.goto(server.url + incident_path)
    order(page, "Accept as the new normal", reason="The longer prompt is meant", author="Ann")
    expect(page.get_by_role("heading", level=1)).to_contain_text("new normal")
    expect(page.get_by_role("main")).to_contain_text("accepted by Ann")
    expect(page.get_by_role("main")).not_to_contain_text("resolved", ignore_case=True)
    expect(page.get_by_role("img", name="Cost per run: usually")).to_be_visible()
    _, ending = receiver.wait(2)
    assert f"The new normal: Cost per run in {AGENT}" in ending["text"]
    [entry] = read(server, "/api/audit")["entries"]
    assert (entry["event"], entry["by"], entry["reason"]) == ("new normal", "Ann", "The longer prompt is meant")
    assert read(server, "/api/verdicts") == {"verdicts": []}


@BOTH
def test_accepting_a_model_a_tool_and_a_flood(kind, request, serve, receiver):
    flags = ["--kafka", request.getfixturevalue("kafka")] if kind == "kafka" else []
    server, sent = serve(*flags, "--webhook", receiver.url, config=QUICK), []

    def send(make, count: int) -> None:
        sent.extend(runs := [make(number) for number in range(count)])
        server.send(b"".join(run.protobuf() for run in runs))
        wait_for_runs(server, len(sent))

    def run(agent: str, **dimensions: str) -> Trace:
        return Trace(agent, start=time.time() - 5, dimensions=dimensions)

    def firing(title: str) -> dict:
        return until(lambda: [each for each in read(server, "/api/incidents")["firing"] if title in each["title"]])[0]

    send(lambda n: run("chat", tenant=f"t{n % 20}").answer("steady").end(), 160)
    send(lambda n: run("chat", tenant="<i>acme").answer("steady").end(), 240)
    for failed in (False, True):
        send(lambda n, failed=failed: run(f"user-{n % 2}").answer("flaky", failed=failed).end(), 80)
    for failed in (False, True):
        send(lambda n, failed=failed: run("shop").turn("pay", n, "ok", failed=failed).answer().end(failed=failed), 60)

    model, tool, flood = map(firing, ("Calls of flaky are failing", "pay is failing", "is flooding chat"))
    crashes = firing("Runs are crashing in shop")
    assert (model["agent"], crashes["held_by"]) == ("", tool["id"])
    assert "Runs are crashing in shop" in server.get(f"/incidents/{tool['id']}").body.decode()
    assert read(server, f"/api/incidents/{model['id']}")["more_runs"]["model"] == "flaky"
    assert read(server, f"/api/incidents/{flood['id']}")["more_runs"]["where"] == ["tenant=<i>acme"]
    assert b"<i>" not in server.get(f"/incidents/{flood['id']}").body

    done = server.cli("accept", f"{server.url}/incidents/{model['id']}", "--author", "Ann")
    assert done.stdout.startswith("The new normal: Failures of flaky"), done
    for incident in (model, tool, flood, flood):
        answer = server.post(f"/api/incidents/{incident['id']}/accept", {"author": "Ann", "reason": "<i>acme grew"})
        assert (answer.status, answer.json()["new_normal"], answer.json()["status"]) == (200, True, "resolved")
    assert [entry["event"] for entry in read(server, "/api/audit")["entries"]] == ["new normal"] * 3
    assert server.post("/api/incidents/none/accept", {"author": "Ann"}).status == 404

    assert server.post("/api/erasures", {"dimension": "tenant", "value": "<i>acme", "author": "Ann"}).status == 200
    assert b"acme" not in server.get(f"/api/incidents/{flood['id']}").body
