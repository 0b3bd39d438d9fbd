"""The stream's protocol, spoken to a real server by a plain WebSocket client, as another language would."""

import json
import secrets
from contextlib import contextmanager

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from spanwatch.protocol.stream import LARGEST_MESSAGE, MOST_HELD, PROTOCOL
from spanwatch.testing import Trace
from tests.support.runs import stopped_kill
from tests.support.server import Server
from tests.support.waiting import until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server")).start()
    yield server
    server.kill()


class Client:
    def __init__(self, socket) -> None:
        self.socket, self.sent, self.flags = socket, 0, []

    def send(self, message: bytes | dict) -> None:
        self.socket.send(message if isinstance(message, bytes) else json.dumps(message))
        self.sent += 1

    def receive(self) -> dict:
        message = json.loads(self.socket.recv(30))
        self.flags += message.get("flags", [])
        return message

    def signals(self, **message) -> list[dict]:
        """Sends a message, and gives the signals that come until that is acknowledged."""
        self.send(message | {"ack": True})
        heard = []
        while True:
            answer = self.receive()
            heard += answer.get("signals", [])
            if answer.get("ack") == self.sent:
                return heard

    def closing(self) -> tuple[int, str]:
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                self.receive()
        return closed.value.rcvd.code, closed.value.rcvd.reason


@contextmanager
def stream(server, query="", subprotocols=(PROTOCOL,), **options):
    with connect(f"ws://{server.http}/v1/stream{query}", subprotocols=subprotocols, proxy=None, **options) as socket:
        yield Client(socket)


def order(server, verb="kill", **target) -> None:
    assert server.post("/api/commands", {"verb": verb, "author": "ana", "reason": "stop"} | target).status == 201


def begin(client, agent: str, trace_id: str = "", **dimensions) -> tuple[str, str]:
    """Holds a new run, and sends its first span, as OTLP/JSON."""
    trace_id, run_id = trace_id or secrets.token_hex(16), secrets.token_hex(8)
    attributes = {"gen_ai.operation.name": "chat", "spanwatch.run.id": run_id, "spanwatch.agent": agent}
    attributes |= {f"spanwatch.dimension.{name}": value for name, value in dimensions.items()}
    span = {"traceId": trace_id, "spanId": secrets.token_hex(8), "parentSpanId": run_id, "name": "chat"}
    span["attributes"] = [{"key": key, "value": {"stringValue": value}} for key, value in attributes.items()]
    client.send(json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}).encode())
    assert client.signals(hold=[trace_id, run_id]) == []
    return trace_id, run_id


def check_routing(first: Server, second: Server) -> None:
    """Three processes of one agent, whose runs share a trace, and a fourth that works on the first one's run."""
    with stream(first) as one, stream(second) as two, stream(second) as three, stream(second) as helper:
        trace_id, run_one = begin(one, "routed", session="a")
        _, run_two = begin(two, "routed", trace_id, session="b")
        _, run_three = begin(three, "routed", trace_id, session="c")
        helper.signals(hold=[trace_id, run_one])
        until(lambda: sum(each.metric("spanwatch_open_runs") for each in {first, second}) >= 3)

        order(second, session="a")
        [kill] = until(one.signals)
        assert kill["run_id"] == run_one
        assert until(helper.signals) == [kill | {"ttl": pytest.approx(kill["ttl"], abs=60)}]  # each worker says its own
        assert two.signals() == three.signals() == []

        order(first, agent="routed")
        assert [signal["run_id"] for signal in until(two.signals)] == [run_two]
        assert [signal["run_id"] for signal in until(three.signals)] == [run_three]
        one.signals(receipts=[{"signal_id": kill["id"], "trace_id": trace_id}])

    # A process that comes later, or comes back, hears what it holds and nothing else.
    with stream(first) as late:
        assert late.signals() == []
        assert [signal["run_id"] for signal in until(lambda: late.signals(hold=[trace_id, run_two]))] == [run_two]
        assert late.signals(hold=[run_two]) == []
    detail = f"/api/runs/{trace_id}?run={run_one}"
    until(
        lambda: (page := first.get(detail)).status == 200 and "stopped" in [k["status"] for k in page.json()["kills"]]
    )


def test_a_signal_goes_only_to_those_who_hold_its_run(server):
    check_routing(server, server)


@pytest.mark.slow
def test_on_kafka_it_does_so_whichever_worker_each_is_connected_to(serve, kafka):
    workers = [serve("--kafka", kafka, wait=False) for _ in range(2)]
    check_routing(*(worker.wait_ready() for worker in workers))


def test_a_released_run_is_not_heard_of_and_a_gateway_hears_all(server):
    with stream(server) as agent, stream(server) as gateway:
        gateway.signals(hold=["*"])
        trace_id, run_id = begin(agent, "released")
        agent.signals(release=[trace_id, run_id, "never held"])
        order(server, trace_id=trace_id)
        assert [signal["trace_id"] for signal in until(gateway.signals)] == [trace_id]
        assert agent.signals() == []


def test_flags_and_the_refusal_list_come_to_those_who_ask(server):
    with stream(server, "?flags=1&refusals=1") as asking, stream(server) as plain:
        assert "lease" in until(lambda: asking.receive().get("refusals"))
        trace_id, run_id = begin(asking, "flagged")
        plain.signals(hold=[trace_id, run_id])
        order(server, agent="flagged")
        [kill] = until(asking.signals)
        assert until(plain.signals) == [kill] and plain.flags == []
        assert [flag["run_id"] for flag in asking.flags] == [run_id]
        asking.signals(receipts=[{"signal_id": kill["id"], "trace_id": trace_id}])
    assert until(lambda: server.get("/api/runs?agent=flagged").json()["runs"])
    assert stopped_kill(server, {"trace_id": trace_id})["id"] == kill["id"]


def test_many_messages_share_an_acknowledgement_and_one_that_is_not_otlp_costs_no_other(server):
    before = server.metric("spanwatch_spans_total", source="stream")
    with stream(server) as client:
        for number in range(100):
            client.send(b"not OTLP" if number == 50 else Trace("many").turn("find", {"id": number}, "ok").protobuf())
        client.send({"ack": True, "a newer field": 1})
        acks = [client.receive()["ack"]]
        while acks[-1] < 101:
            acks.append(client.receive()["ack"])
    assert len(acks) < 10
    assert server.metric("spanwatch_spans_total", source="stream") - before == 2 * 99
    assert [letter["source"] for letter in server.get("/api/dead-letters").json()] == ["stream"]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"hold": ["ABC"]}, "32 or 16 hexadecimal digits"),
        ({"hold": "all"}, "Expected `array`"),
        ({"receipts": [{"signal_id": "a"}]}, "trace_id"),
    ],
)
def test_a_mistake_closes_the_stream_and_says_why(server, message, cause):
    with stream(server) as client:
        client.send(message)
        code, reason = client.closing()
    assert code == 1008 and cause in reason


def test_the_limits_of_one_stream(server):
    with stream(server) as client:
        for first in range(0, MOST_HELD, 25_000):
            client.signals(hold=[f"{number:016x}" for number in range(first, first + 25_000)])
        client.send({"hold": ["f" * 16]})
        assert client.closing() == (1008, "one stream may hold 100,000 ids: release those of runs that have ended")
    with stream(server) as client, pytest.raises(ConnectionClosed):
        client.send(bytes(LARGEST_MESSAGE + 1))
        client.signals()
    until(lambda: server.metric("spanwatch_signal_listeners") == 0)


@pytest.mark.parametrize(
    ("options", "status"),
    [({"subprotocols": ["spanwatch.v2"]}, 400), ({"origin": "https://example.com"}, 403), ({"origin": "null"}, 403)],
)
def test_another_version_and_another_web_page_are_refused(server, options, status):
    with pytest.raises(InvalidStatus) as refused, stream(server, **options):
        pass
    assert refused.value.response.status_code == status


def test_tokens_and_the_limit_on_listeners(serve, tmp_path):
    # A stream's token is checked again at each heartbeat.
    (tmp_path / "sitecustomize.py").write_text("from spanwatch.protocol import stream; stream.HEARTBEAT_SECONDS = 0.2")
    config = '[limits]\nlisteners = 1\n[server.tokens]\nagent = "%s"\nreader = "for-readers"\noperator = "for-people"'
    server = serve(config=config % "for-agents")
    server.token = "for-people"

    def opened(token: str):
        return stream(server, additional_headers={"Authorization": f"Bearer {token}"})

    def refusal(token: str):
        with pytest.raises(InvalidStatus) as refused, opened(token):
            pass
        return refused.value.response

    assert (refusal("a guess").status_code, refusal("for-readers").status_code) == (401, 403)
    with opened("for-agents") as client:
        client.signals()
        full = refusal("for-agents")
        assert (full.status_code, full.headers["Retry-After"]) == (503, "1") and b"limits.listeners" in full.body
        server.config.write_text(config % "a-new-token")
        assert client.closing() == (1008, "the token is no longer valid")
