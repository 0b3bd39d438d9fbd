"""Alerts through real servers, from spans to the receiver."""

import asyncio
import json
import time

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from standardwebhooks import Webhook

from spanwatch.intake.otlp import Intake
from spanwatch.spans.mapping import Mapping
from spanwatch.testing import Trace
from tests.alerts.bench import VALIDATOR
from tests.alerts.test_destinations import NASTY, check_slack, secret
from tests.support.waiting import until


def looping(agent="shop-agent", tool="search", **options):
    trace = Trace(agent, start=time.time() - 30, **options)
    for _ in range(12):
        trace.turn(tool, {"query": "order 7"}, ["Order 7 is in transit to the depot."])
    return trace


def loops(sink, path="/hook"):
    return [post.json for post in sink.at(path, 200) if post.json["detector"] == "loop"]


# At speed 1 the runs take a minute and the timings are the defaults.
@pytest.mark.parametrize(
    ("workers", "speed"), [(1, 10), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(3, 6), (1, 1), (3, 1)])]
)
def test_a_thousand_looping_runs_give_at_most_five_messages(serve, sink, request, workers, speed):
    timings = {"update_seconds": 30, "unheard_seconds": 30, "resolve_seconds": 600 if speed == 1 else 90}
    config = "[alerts]\n" + "".join(f"{key} = {value / speed}\n" for key, value in timings.items())
    flags = ["--webhook", f"{sink.url}/hook", *(["--kafka", request.getfixturevalue("kafka")] if workers > 1 else [])]
    servers = [serve(*flags, config=config, wait=False) for _ in range(workers)]
    for server in servers:
        server.wait_ready()

    traces, started = [], time.monotonic()
    for batch in range(50):
        traces += [looping() for _ in range(20)]
        servers[batch % workers].send(b"".join(trace.protobuf() for trace in traces[-20:]))
        time.sleep(max(0, started + batch * 1.2 / speed - time.monotonic()))
    until(lambda: any(message["status"] == "resolved" for message in loops(sink)), 800 / speed)

    messages = {post.json["id"]: post.json for post in sink.posts}
    print(*(message["title"] for message in messages.values()), sep="\n")
    assert len(messages) <= 5
    last = loops(sink)[-1]
    assert (last["count"], set(last["outcomes"])) == (1000, {"unheard", "fuse"})
    assert any(message["fuse"] == "withholding" and message["status"] == "firing" for message in messages.values())
    signals = [servers[0].signal(trace.trace_id) for trace in traces]
    assert sum(bool(signal) and signal["action"] == "kill" for signal in signals) == last["outcomes"]["unheard"]


@pytest.mark.parametrize("host", ["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def test_every_alert_outlasts_a_failing_receiver_and_a_kill_9_under_one_id(serve, sink, request, host):
    sink.script["/hook"] += [500, (429, {"Retry-After": "1"}, b"")] * 2
    sink.standing["/hook"] = 500
    flags = ["--kafka", request.getfixturevalue("kafka")] if host == "kafka" else []
    env = {"SPANWATCH_WEBHOOK": f"{sink.url}/hook", "SPANWATCH_ALERTS__WEBHOOK_SECRET": secret(b"k")}
    server = serve(*flags, env=env)
    agents = [f"agent-{number}" for number in range(6)]
    for agent in agents[:3]:
        server.send(looping(agent).protobuf())
    until(lambda: len(sink.posts) >= 5)
    for agent in agents[3:]:
        server.send(looping(agent).protobuf())
    server.kill()
    sink.standing.clear()
    server.start()
    until(lambda: {message["agent"] for message in loops(sink)} == set(agents))

    first = [post for post in sink.posts if post.json["event"] == "opened"]
    assert {post.status for post in first} == {200, 429, 500}
    assert len({(post.headers["webhook-id"], post.body) for post in first}) == len(agents)
    for post in sink.posts:
        VALIDATOR.validate(Webhook(secret(b"k")).verify(post.body, post.headers))
        assert post.json["count"] == 1


def test_hostile_names_in_spans_reach_slack_as_text(serve, sink):
    server = serve("--slack", f"{sink.url}/T0/B0/hunter2")
    name = NASTY.replace("\ud800", "") * 700
    assert len(name) > 100_000
    server.send(looping(name, name, dimensions={"tenant": name}).protobuf())
    (post, *_) = until(lambda: sink.posts)
    check_slack(post.json, server.url)
    assert "&lt;!channel&gt;" in post.json["text"]
    assert "hunter2" not in server.log.read_text() + server.get("/metrics").body.decode()


def test_a_silence_mutes_alerts_through_a_restart_but_stops_no_kill(serve, sink):
    server = serve("--webhook", f"{sink.url}/hook")
    added = server.cli("silence", "add", "agent=shop-*", "--for", "1h 30min", "--reason", "\x1b[2J", "--author", "ann")
    silence_id = added.stdout.strip()
    server.kill()
    server.start()
    (listed,) = until(lambda: server.get("/api/silences").json())
    assert (listed["id"], round(listed["until"] - listed["time"])) == (silence_id, 5400)
    assert server.cli("silence", "list").stdout.endswith("ann: \\x1b[2J\n")

    muted = looping()
    server.send(muted.protobuf())
    assert server.signal(muted.trace_id, 30, "kill")["action"] == "kill"
    server.send(looping("mail-agent").protobuf())
    assert [message["agent"] for message in until(lambda: loops(sink))] == ["mail-agent"]

    assert server.cli("silence", "end", silence_id).returncode == 0
    until(lambda: len(loops(sink)) == 2)
    assert loops(sink)[1]["trace_ids"] == [muted.trace_id]
    assert "no silence with this id" in server.cli("silence", "end", "unknown").stderr

    good = {"author": "ann", "reason": "why", "seconds": 60, "match": {"agent": "a"}}
    for change, words in [
        ({"reason": " "}, "reason"),
        ({"seconds": -1}, "seconds"),
        ({"match": {}}, "say what to silence"),
        ({"match": {"agnt": "a"}}, "did you mean 'agent'"),
    ]:
        answer = server.post("/api/silences", good | change)
        assert (answer.status, words in answer.body.decode()) == (400, True)


def test_what_failed_is_listed_and_sent_again_from_the_command_line(serve, sink):
    sink.script["/hook"] += [400]
    server = serve("--webhook", f"{sink.url}/hook")
    server.send(looping().protobuf())
    until(lambda: server.metric("spanwatch_outbox_failed") == 1)
    listed = server.cli("alerts", "failed").stdout
    assert listed.startswith(sink.posts[0].headers["webhook-id"])
    assert "webhook: HTTP 400  loop in shop-agent" in listed
    assert "no failed notification" in server.cli("alerts", "resend", "msg_0").stderr
    assert server.cli("alerts", "resend", "--all").stdout == "Queued again: 1.\n"
    assert until(lambda: sink.at("/hook", 200))[0].body == sink.posts[0].body
    assert server.get("/api/alerts/failed").json() == []


def test_destinations_reload_and_an_expected_agent_is_missed_until_it_speaks(serve, sink):
    server = serve()
    server.config.write_text(f'[alerts]\nwebhook = "{sink.url}/hook"\nexpected_agents.shop-agent = 2\n')
    assert until(lambda: sink.posts)[0].json["detector"] == "silent_agent"
    server.send(Trace("shop-agent").answer().end().protobuf())
    until(lambda: any(post.json["status"] == "resolved" for post in sink.posts))


def test_findings_that_come_back_as_spans_change_nothing(serve, sink):
    server = serve(config=f'[alerts.finding_spans]\nurl = "{sink.url}"')
    server.send(looping().protobuf())
    (post, *_) = until(lambda: sink.at("/v1/traces"))
    decoded = Intake(Mapping()).protobuf(post.body, None)
    assert b"spanwatch loop" in post.body
    assert (decoded.steps, decoded.rejected) == ([], 0)


def test_a_kafka_topic_gets_the_webhooks_body(serve, kafka, prefix):
    topic = f"{prefix}.my-alerts"

    async def create():
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
        await admin.start()
        await admin.create_topics([NewTopic(topic, 2, 1)])
        await admin.close()

    async def read():
        async with AIOKafkaConsumer(topic, bootstrap_servers=kafka, auto_offset_reset="earliest") as consumer:
            return await asyncio.wait_for(consumer.getone(), 60)

    asyncio.run(create())
    server = serve("--kafka", kafka, config=f'[alerts.destinations.bus]\ntype = "kafka"\ntopic = "{topic}"')
    server.send(looping().protobuf())
    record = asyncio.run(read())
    VALIDATOR.validate(body := json.loads(record.value))
    assert (record.key.decode(), body["detector"]) == (body["incident_id"], "loop")


def cut():
    return Trace("shop", start=time.time() - 5).model(finish="length", max_tokens=50).end()


@pytest.mark.parametrize("host", ["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def test_the_count_of_runs_and_the_digest_outlast_a_kill_9(serve, sink, request, tmp_path, host):
    """On Kafka a worker with an empty disk takes over."""
    flags = ["--slack", f"{sink.url}/slack", "--webhook", f"{sink.url}/hook"]
    flags += ["--kafka", request.getfixturevalue("kafka")] if host == "kafka" else []
    hour_furthest_off = (time.gmtime().tm_hour + 12) % 24
    config = f"[runs]\ngrace_seconds = 0.2\n[alerts]\ndigest_hour = {hour_furthest_off}\nupdate_seconds = 0.1"
    server = serve(*flags, config=config)

    def send_cut(number):
        server.send(cut().protobuf())
        until(lambda: any(post.json["count"] == number for post in sink.at("/hook")), 60)

    def restart():
        server.kill()
        return serve(*flags, config=config) if host == "kafka" else server.start()

    server.send(b"".join(Trace("shop", start=time.time() - 5).answer().end().protobuf() for _ in range(120)))
    until(lambda: server.metric("spanwatch_runs_total") >= 120, 60)
    time.sleep(2)  # for the count to come round
    send_cut(1)
    server = restart()
    send_cut(2)
    assert sink.at("/slack") == []

    (tmp_path / "sitecustomize.py").write_text("from spanwatch.alerts.incidents import quiet\nquiet.DAY = 2")
    restart()
    (post,) = until(lambda: sink.at("/slack"), 60)
    assert "Daily digest: 2 findings that could wait" in post.json["text"]
