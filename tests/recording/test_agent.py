"""The agent library and the gateway's guard, recording, against real servers."""

import json
import logging
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import pytest

from spanwatch.agent import RecordOptions, RunKilled, Watch, connect
from spanwatch.agent.gateway import marks
from spanwatch.agent.gateway.guard import GatewayLink, Guard
from spanwatch.agent.gateway.request import Caller
from spanwatch.agent.route import plan_route
from spanwatch.content.results.own_phrases import Phrases
from spanwatch.recording.masking import WITHHELD
from spanwatch.spans.privacy import Redactor
from tests.agent.shop import Shop
from tests.agent.stand_in import StandIn
from tests.frameworks.litellm_proxy import Relay
from tests.recording.making import served_lines, topic_bytes
from tests.support import provider
from tests.support.files import files_with
from tests.support.server import Server
from tests.support.waiting import until

QUICK = "[runs]\ngrace_seconds = 0.5\n"
PRIVATE = ("ann@example.com", "13800138000", "EMP-4471", "Annabel")
RESULT = "KEPT 客户Annabel的邮箱是ann@example.com电话13800138000工号EMP-4471"
OPTIONS = RecordOptions(patterns=[r"EMP-\d+"], function=lambda text: text.replace("Annabel", "[name]"), exit_wait=0)
# Its finding, `empty_result`, is made only when the run is closed.
SHORT_SCRIPT = """
import json, sys
from opentelemetry import trace
from spanwatch.agent import connect

watch = connect(service="shop-agent", record=True, **json.loads(sys.argv[1]))
span = trace.get_tracer("shop").start_as_current_span
with watch.run() as run:
    with span("find", attributes={"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "find",
                                  "gen_ai.tool.call.arguments": "order 7", "gen_ai.tool.call.result": "[]"}):
        pass
    answer = json.dumps([{"role": "assistant", "content": "It ships on 12 May, as parcel ZX-90417."}])
    with span("chat", attributes={"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o",
                                  "gen_ai.response.finish_reason": "stop", "gen_ai.output.messages": answer}):
        pass
print(run.trace_id)
"""


@contextmanager
def recording(url: str, options: RecordOptions = OPTIONS, **more: str) -> Iterator[tuple[Watch, Shop]]:
    shop = Shop()
    with connect(url, service="shop-agent", provider=shop.provider, record=options, **more) as watch:
        assert watch.ready(60)
        yield watch, shop


def run_well(watch: Watch, shop: Shop) -> None:
    with watch.run(user="bob"):
        shop.turn("search", "HEALTHY query", "HEALTHY result")


def loop(watch: Watch, shop: Shop, turns: int = 2000) -> str:
    with suppress(RunKilled), watch.run(user="ann") as run:
        for _ in range(turns):
            shop.turn("search", "KEPT query", RESULT)
    return run.trace_id


def results(server: Server, trace_id: str, least: int = 3) -> list[str]:
    def found() -> list[str]:
        texts = [text for role, text in served_lines(server, trace_id) if role == "result"]
        return texts if len(texts) >= least else []

    return until(found, 60, f"{least} recorded results")


def test_only_a_killed_runs_content_crosses_the_socket_and_only_masked(serve, caplog) -> None:
    caplog.set_level(logging.DEBUG, "spanwatch")
    server = serve(config=QUICK)
    with closing(Relay(server.http)) as relay, recording(relay.url) as (watch, shop):
        run_well(watch, shop)
        trace_id = loop(watch, shop)
        run_well(watch, shop)
        [text] = set(results(server, trace_id))
        until(lambda: all(run["status"] != "open" for run in server.get("/api/runs").json()["runs"]))

    assert text.startswith("KEPT 客户[name]的邮箱是[email ")
    assert [text for text in ("KEPT", "HEALTHY", *PRIVATE) if text.encode() in relay.sent] == ["KEPT"]
    assert "KEPT" not in caplog.text
    assert server.post("/api/erasures", {"dimension": "user", "value": "ann", "author": "dpo"}).json()["done"]
    assert files_with(server.directory, "KEPT") == []


def test_in_shadow_mode_a_flagged_run_goes_on_and_its_later_turns_follow(serve) -> None:
    server = serve("--shadow")
    with recording(server.url) as (watch, shop), watch.run() as run:
        for _ in range(8):
            shop.turn()
        results(server, run.trace_id, 8)
        shop.turn("search", "lamp", "a later result")
        assert results(server, run.trace_id, 9)[-1] == "a later result"


def test_a_run_that_an_operator_kills_is_recorded(serve) -> None:
    server = serve()
    with recording(server.url) as (watch, shop), pytest.raises(RunKilled), watch.run() as run:
        shop.turn("search", "lamp", "the first result")
        assert watch.flush()
        server.post("/api/commands", {"verb": "kill", "trace_id": run.trace_id, "author": "ann", "reason": "why"})
        assert results(server, run.trace_id, 1) == ["the first result"]
        shop.keep_going(looping=False)


def test_if_the_users_function_fails_nothing_leaves_and_a_slow_one_delays_no_kill(serve, caplog) -> None:
    server, may_go_on = serve(), threading.Event()

    def broken(text: str) -> str:
        may_go_on.wait(120)
        raise ValueError(text)

    with (
        closing(Relay(server.http)) as relay,
        recording(relay.url, RecordOptions(function=broken, exit_wait=0)) as (watch, shop),
    ):
        trace_id = loop(watch, shop)
        assert len(shop.ended) < 2000
        may_go_on.set()
        assert set(results(server, trace_id)) == {WITHHELD}
    assert b"KEPT" not in relay.sent
    assert "failed with ValueError" in caplog.text
    assert "KEPT" not in caplog.text


def run_short_script(server: Server, **options: str) -> None:
    done = subprocess.run([sys.executable, "-c", SHORT_SCRIPT, json.dumps(options)], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
    assert until(lambda: served_lines(server, done.stdout.decode().strip()), 30, "the recording") == [
        ("call", "order 7"),
        ("result", "[]"),
        ("model", "It ships on 12 May, as parcel ZX-90417."),
    ]


def test_a_script_that_is_about_to_exit_still_sends_for_a_finding_at_the_runs_close(serve) -> None:
    server = serve(config="[runs]\ngrace_seconds = 2\n")
    run_short_script(server, url=server.url)


@pytest.mark.slow
def test_over_kafka(serve, kafka: str, prefix: str) -> None:
    server = serve("--kafka", kafka, config=QUICK)
    names = {"topic": f"{prefix}.in", "topic_prefix": prefix}
    with recording(f"kafka://{kafka}", **names) as (watch, shop):
        run_well(watch, shop)
        results(server, loop(watch, shop))
    run_short_script(server, url=f"kafka://{kafka}", **names)

    sent = topic_bytes(kafka, f"{prefix}.in") + topic_bytes(kafka, f"{prefix}.recordings")
    assert [text for text in ("KEPT", "HEALTHY", *PRIVATE) if text.encode() in sent] == ["KEPT"]
    assert all("action" in json.loads(b"{" + line) for line in topic_bytes(kafka, f"{prefix}.signals").split(b"{")[1:])


def test_a_server_that_sends_no_flags_is_named_once_and_not_waited_for(caplog) -> None:
    with StandIn() as old, recording(old.url, RecordOptions()) as (watch, shop):
        run_well(watch, shop)
    assert caplog.text.count("nothing will be recorded") == 1
    assert len(old.attempts) == len(old.bodies)


def test_a_gateways_workers_each_send_their_turns_of_one_conversation(serve) -> None:
    server, (chat, _) = serve("--shadow"), next(iter(provider.APIS.values()))
    links = [GatewayLink(plan_route(server.url), Redactor(), "gateway", record=OPTIONS) for _ in range(2)]
    guards = [Guard(link, False, Phrases()) for link in links]
    messages = [{"role": "user", "content": "Where is my KEPT kettle?"}]
    for turn in range(8):
        guard, body = guards[turn % 2], {"messages": json.loads(json.dumps(messages)), "tools": [{}]}
        call = guard.admit(Caller("shop-agent", {}, "key", {}), body)
        marks.remove(body["messages"])
        assert "KEPT" not in repr(call)
        step, response = call.step("model", "gpt-4o"), chat("gpt", "", [provider.Call("search", {"q": 1}, "call_1")])
        step.finish = "tool_calls"
        guard.report(call, step, response)
        assert guard.link.flush(30)
        messages.append(reply := call.marked(response)["choices"][0]["message"])
        messages.append({"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": RESULT})

    until(lambda: len(served_lines(server, step.trace_id)) == 16, 60, "both workers' turns")
    assert [role for role, _ in served_lines(server, step.trace_id)] == ["user", *["call", "result"] * 7, "call"]
    assert len(set(results(server, step.trace_id))) == 1
    for link in links:
        link.close()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: RecordOptions(patterns=["("]), ValueError, "not a regular expression"),
        (lambda: RecordOptions(function="mask"), TypeError, "must take a text"),
        (lambda: RecordOptions(megabytes=0), ValueError, "4 or more"),
        (lambda: RecordOptions(exit_wait=-1), ValueError, "number of seconds"),
        (lambda: connect(record="yes"), TypeError, "record must be"),
    ],
)
def test_a_mistake_is_named(make, error, words) -> None:
    with pytest.raises(error, match=words):
        make()
