"""Refusal before spending, with real servers, the real library and a scripted model."""

import asyncio
import json
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, suppress

import pytest
from aiokafka import AIOKafkaProducer

from spanwatch.agent import RunKilled, WatchMiddleware, connect
from spanwatch.agent.transport.refusals import ask
from spanwatch.protocol.refusals import digest
from tests.agent.shop import Shop
from tests.agent.stand_in import StandIn
from tests.docs import ROOT, blocks
from tests.frameworks.stopping import stored_run
from tests.support.model import Model
from tests.support.programs import free_port
from tests.support.samples import consume
from tests.support.waiting import until

SETTINGS = '[runs]\ngrace_seconds = 0.2\n[[detectors.budget.periods]]\nperiod = "day"\nper = "tenant"\nusd = 0.50\n'
REASON = "The run was refused: its daily tenant budget is spent."
PATIENCE = 30  # for the first list, on a machine that may be busy
PROGRAM = """
import json, os, sys
from spanwatch.agent import RunKilled, connect

def attempt():
    try:
        with watch.run(tenant="acme"):
            print("ran", flush=True)
    except RunKilled as stop:
        print(stop.detector, flush=True)

watch = connect(service="shop-agent", **json.loads(sys.argv[1]))
attempt()
if os.fork():
    os.wait()
else:
    attempt()
"""


class Agent:
    """Each of its runs makes one model call, which costs $0.30."""

    def __init__(self, stack: ExitStack, **options) -> None:
        self.options = options | {"wait": PATIENCE}
        self.model, self.shop = stack.enter_context(Model()), Shop()
        self.watch = stack.enter_context(connect(service="shop-agent", provider=self.shop.provider, **self.options))

    def answer(self, tenant: str, **dimensions: str) -> RunKilled | None:
        try:
            with self.watch.run(tenant=tenant, **dimensions), self.shop.model({"gen_ai.usage.cost": 0.3}):
                body = json.dumps({"messages": [{"role": "user", "content": f"TASK-healthy-{tenant}"}]})
                urllib.request.urlopen(f"{self.model.url}/v1/chat/completions", body.encode()).close()
        except RunKilled as stop:
            return stop
        return None

    def calls(self, tenant: str) -> int:
        return len(self.model.calls[f"TASK-healthy-{tenant}"])

    def refuses(self, tenant: str = "acme", **dimensions: str) -> bool:
        return self.watch.link.refusal("shop-agent", {"tenant": tenant} | dimensions) is not None

    def use_up(self, tenant: str) -> None:
        self.answer(tenant)
        self.answer(tenant)
        until(lambda: self.refuses(tenant))
        assert self.watch.flush()  # only acknowledged spans are sure to survive a crash


@pytest.fixture
def stack():
    to_midnight = -time.time() % 86400
    time.sleep(to_midnight if to_midnight < 180 else 0)  # daily budgets would start over in mid-test
    with ExitStack() as stack:
        yield stack


def over_kafka(kafka, prefix):
    return {"url": f"kafka://{kafka}", "topic": f"{prefix}.in", "topic_prefix": prefix}


@pytest.mark.parametrize("way", ["embedded", "kafka"])
def test_a_tenant_with_nothing_left_makes_no_call_until_that_ends(way, request, serve, prefix, stack):
    kafka = request.getfixturevalue("kafka") if way == "kafka" else None
    server = serve(*(["--kafka", kafka] if kafka else []), config=SETTINGS)
    agent = Agent(stack, **(over_kafka(kafka, prefix) if kafka else {"url": server.url}))
    agent.use_up("acme")

    stops = [agent.answer("acme") for _ in range(10)]
    assert {(stop.detector, stop.reason) for stop in stops} == {("budget", REASON)}
    assert (agent.answer("globex"), agent.calls("acme"), agent.calls("globex")) == (None, 2, 1)
    run = stored_run(server, stops[-1].trace_id)
    assert [(kill["id"], kill["reason"]) for kill in run["kills"]] == [(stops[-1].signal_id, REASON)]
    assert (run["run"]["killed"], run["run"]["llm_calls"], run["run"]["dimensions"]) == (True, 0, {"tenant": "acme"})

    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, json.dumps(agent.options)]
    fresh = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (fresh.stdout, fresh.stderr) == ("budget\nbudget\n", "")

    def order(verb, **target):
        assert server.post("/api/commands", {"verb": verb, "author": "ann", "reason": "why"} | target).status == 201

    order("spare", session="chat-81")
    until(lambda: not agent.refuses(session="chat-81"))
    assert (agent.answer("acme", session="chat-81"), agent.answer("acme", session="chat-82").reason) == (None, REASON)
    order("resume", session="chat-81")
    until(agent.refuses)
    order("pause")
    until(lambda: not agent.refuses())
    order("resume")
    until(agent.refuses)

    order("kill", agent="shop-agent", seconds=600)
    until(lambda: agent.refuses("globex"))
    stop = agent.answer("globex")
    assert (stop.detector, stop.reason, agent.calls("globex")) == ("operator", "why", 1)
    assert [kill["author"] for kill in stored_run(server, stop.trace_id)["kills"]] == ["ann"]
    order("resume", agent="shop-agent")
    until(lambda: not agent.refuses("globex"))

    server.config.write_text(SETTINGS.replace("0.50", "5"))
    until(lambda: not agent.refuses())
    server.config.write_text(SETTINGS)
    until(agent.refuses)
    server.post("/api/erasures", {"dimension": "tenant", "value": "acme", "author": "ann"})
    until(lambda: not agent.refuses())
    assert agent.answer("acme") is None
    if kafka:
        assert not any(b"acme" in (each.value or each.key) for each in consume(kafka, f"{prefix}.refusals"))
        signals = [json.loads(each.value) for each in consume(kafka, f"{prefix}.signals")]
        assert signals and all(signal["trace_id"] and signal["run_id"] for signal in signals)


def test_a_new_control_process_lifts_what_ended_while_there_was_none(serve, kafka, prefix, stack):
    server = serve("--kafka", kafka, config=SETTINGS)
    agents = [Agent(stack, **over_kafka(kafka, prefix)), Agent(stack, url=server.url)]
    for tenant in ("acme", "globex"):
        agents[0].use_up(tenant)
    until(agents[1].refuses)
    server.stop()
    server.config.write_text(SETTINGS + 'only = ["globex"]')
    server.start()
    for agent in agents:
        until(lambda agent=agent: agent.refuses("globex") and not agent.refuses("acme"))

    async def write_as_its_predecessor_might():
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            for tenant, entry in (("globex", None), ("acme", b'{"type": "spent", "budget": "old", "reason": "old"}')):
                await producer.send_and_wait(f"{prefix}.refusals", entry, digest("tenant", tenant).encode())

    def spent_on_the_topic():
        latest = {record.key.decode(): record.value for record in consume(kafka, f"{prefix}.refusals")}
        return [tenant for tenant in ("acme", "globex") if latest[digest("tenant", tenant)]]

    asyncio.run(write_as_its_predecessor_might())
    until(lambda: spent_on_the_topic() == ["globex"])


def test_a_thousand_refused_runs_are_one_incident(serve, receiver, stack):
    server = serve("--webhook", receiver.url, config=SETTINGS)
    agent = Agent(stack, url=server.url)
    agent.use_up("acme")
    assert all(agent.answer("acme") for _ in range(1000))
    until(lambda: server.metric("spanwatch_runs_total", outcome="killed") >= 1000)
    [incident] = until(
        lambda: [each for each in server.get("/api/incidents").json()["firing"] if each["count"] >= 1000]
    )
    receiver.wait(action="kill")
    assert incident["subject"] == "daily tenant" and len(receiver.bodies()) <= 3
    assert agent.calls("acme") == 2


def test_the_list_survives_a_crash_and_goes_only_to_those_who_ask(serve, stack):
    server = serve(config=SETTINGS)
    Agent(stack, url=server.url).use_up("acme")
    server.kill()
    server.start()

    async def first_run():
        with connect(server.url, service="other", provider=Shop().provider, wait=PATIENCE) as watch:
            async with watch.run(tenant="acme"):
                pass

    with pytest.raises(RunKilled, match="usage limit"):
        asyncio.run(first_run())
    asked = [ask(lambda path: server.get(path).body, "shop-agent", {"tenant": name}) for name in ("acme", "globex")]
    assert [refusal and refusal.reason for refusal in asked] == [REASON, None]

    example = blocks("guides/budgets.md", "python")[0].replace("http://127.0.0.1:4318", server.url)
    example = example.replace('service="shop-agent"', f'service="shop-agent", wait={PATIENCE}')
    assert subprocess.check_output([sys.executable, "-c", example], cwd=ROOT, text=True) == REASON + "\n"

    def stream(query):
        heard = b""
        url = f"{server.url}/v1/signals?service=new{query}"
        with suppress(TimeoutError), urllib.request.urlopen(url, timeout=1) as response:
            for line in response:
                heard += line
        return heard.decode()

    assert until(lambda: stream("")) == ": ready\n\n"
    listed = until(lambda: (heard := stream("&refusals=1")).count("lease") and heard)
    assert digest("tenant", "acme") in listed and "acme" not in listed
    [documented] = [json.loads(block) for block in blocks("guides/connect/protocol.md", "json") if "lease" in block]
    sent = json.loads(listed.split("data: ")[1].splitlines()[0])  # the lease may be renewed meanwhile
    assert {id: entry.keys() for id, entry in sent.items()} == {id: entry.keys() for id, entry in documented.items()}


def test_a_refused_request_never_reaches_the_application(serve, stack):
    agent = Agent(stack, url=serve(config=SETTINGS).url)
    agent.use_up("acme")
    sent = []

    async def application(*_):
        sent.append("reached")

    async def send(message):
        sent.append(message)

    middleware = WatchMiddleware(application, lambda request: agent.watch.run(tenant="acme"))
    asyncio.run(middleware({"type": "http", "method": "GET", "path": "/", "headers": []}, None, send))
    start, body = sent
    assert start["status"] >= 400 and b"usage limit" in body["body"]


def test_no_run_waits_for_a_server_that_is_down_or_older(stack):
    for url in (
        f"http://127.0.0.1:{free_port()}",
        f"kafka://127.0.0.1:{free_port()}",
        stack.enter_context(StandIn()).url,
    ):
        with connect(url, provider=Shop().provider, wait=3600) as watch, watch.run(tenant="acme") as run:
            assert not run.killed
    with pytest.raises(ValueError, match="wait is a number of seconds"):
        connect(wait=-1)
