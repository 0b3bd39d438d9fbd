"""`spanwatch serve --kafka` on a real broker with TLS, SASL and access control."""

import asyncio
import base64
import json
import shlex
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiokafka import AIOKafkaProducer
from opentelemetry.sdk.trace import TracerProvider

from spanwatch.agent import connect
from spanwatch.testing import Trace
from tests.deploy.looping import assert_killed
from tests.support.secure_broker import PASSWORD, SecureBroker, bearer_token
from tests.support.server import SPANWATCH

SLOW = pytest.mark.slow
USERS = ["no_transactions", "least", "no_rights", "no_group", "no_write", "no_input", "old_agent"]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with SecureBroker(tmp_path_factory.mktemp("secure-kafka"), USERS) as broker:
        yield broker


@pytest.fixture
def config(broker, prefix):
    """Makes the settings file: SASL over TLS as "admin", but for the changes. None leaves a setting out."""

    def make(**changes):
        values = {"bootstrap": broker.sasl_address, "prefix": prefix, "input_topic": f"{prefix}.in", "partitions": 1}
        values |= {"tls_ca": broker.ca, "sasl": "PLAIN", "username": "admin", "password": PASSWORD} | changes
        lines = [f"{key} = {json.dumps(value, default=str)}" for key, value in values.items() if value is not None]
        return "\n".join(["[kafka]", *lines])

    return make


@contextmanager
def identity_provider():
    """An OAuth endpoint for client credentials."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            form = self.rfile.read(int(self.headers["Content-Length"]))
            known = self.headers["Authorization"] == "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
            self.send_response(200 if known and b"grant_type=client_credentials" in form else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": bearer_token("admin")} if known else {}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/token"
        finally:
            server.shutdown()


def assert_works(serve, receiver, broker, prefix, config):
    """A loop on the input topic draws a kill and an alert, so each of the server's clients has got in."""
    server = serve("--webhook", receiver.url, config=config)
    trace = Trace()
    for _ in range(12):
        trace.turn("search", {"query": "kettle"}, ["One kettle is in stock."])

    async def produce():
        async with AIOKafkaProducer(bootstrap_servers=broker.address) as producer:
            await producer.send_and_wait(f"{prefix}.in", trace.protobuf())

    asyncio.run(produce())
    assert server.signal(trace.trace_id, wait=60, action="kill")["action"] == "kill"
    receiver.wait(detector="loop")
    assert PASSWORD not in server.log.read_text()
    return server


def refusal(serve, config):
    """The one line with which the server gives up."""
    server = serve(config=config, wait=False)
    assert server.process.wait(90) == 1
    log = server.log.read_text()
    assert PASSWORD not in log and "Traceback" not in log
    return log.splitlines()[-1]


def topics_command(tmp_path, config, *flags):
    (tmp_path / "topics.toml").write_text(config)
    command = [*SPANWATCH, "topics", "--config", tmp_path / "topics.toml", *flags]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def grant_printed_rights(broker, printed, user, keep=lambda operation, resource, name: True):
    """Does what the kafka-acls.sh lines of `spanwatch topics` would."""
    for words in [shlex.split(line) for line in printed.splitlines() if line.startswith("kafka-acls.sh")]:
        pairs = list(zip(words, words[1:], strict=False))  # noqa: RUF007
        star = "*" if ("--resource-pattern-type", "prefixed") in pairs else ""
        for operation in [value for flag, value in pairs if flag == "--operation"]:
            for flag, name in pairs:
                if flag in ("--topic", "--group", "--transactional-id") and keep(operation, flag[2:], name):
                    broker.allow(user, [operation], flag[2:], name + star)


# In the default run, PLAIN is in the test of the printed rights, and SCRAM in the agent's.
@SLOW
@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_scram(mechanism, serve, receiver, broker, prefix, config):
    assert_works(serve, receiver, broker, prefix, config(sasl=mechanism))


@SLOW
def test_oauthbearer_from_an_identity_provider(serve, receiver, broker, prefix, config):
    with identity_provider() as url:
        assert_works(serve, receiver, broker, prefix, config(sasl="OAUTHBEARER", token_url=url))
        assert "401" in refusal(serve, config(sasl="OAUTHBEARER", token_url=url, password="wrong"))


@SLOW
def test_oauthbearer_from_a_file(serve, receiver, broker, prefix, config, tmp_path):
    (tmp_path / "token").write_text(bearer_token("admin") + "\n")
    settings = config(sasl="OAUTHBEARER", token_file=tmp_path / "token", username=None, password=None)
    assert_works(serve, receiver, broker, prefix, settings)


@SLOW
def test_a_client_certificate(serve, receiver, broker, prefix, config):
    certificate = {"bootstrap": broker.tls_address, "tls_cert": broker.client_cert, "tls_key": broker.client_key}
    assert_works(serve, receiver, broker, prefix, config(sasl=None, username=None, password=None, **certificate))


@pytest.mark.parametrize("mechanism", ["PLAIN", pytest.param("SCRAM-SHA-512", marks=SLOW)])
def test_a_wrong_password_is_explained(mechanism, serve, config):
    line = refusal(serve, config(sasl=mechanism, password="wrong"))
    assert "refuses the connection" in line and "Authentication failed" in line


@SLOW
def test_an_expired_token_is_explained(serve, config, tmp_path):
    (tmp_path / "token").write_text(bearer_token("admin", seconds=-3600))
    settings = config(sasl="OAUTHBEARER", token_file=tmp_path / "token", username=None, password=None, wait_seconds=1)
    assert "OAuth token" in refusal(serve, settings)


def test_an_untrusted_broker_is_explained(serve, broker, config):
    assert "certificate verify failed" in refusal(serve, config(tls_ca=broker.client_cert))


@pytest.mark.parametrize(
    ("changes", "hint"),
    [({"tls_ca": None}, "kafka.tls"), ({"sasl": None, "username": None, "password": None}, "kafka.sasl")],
)
@SLOW
def test_leaving_out_tls_or_sasl_is_explained(changes, hint, serve, config):
    assert hint in refusal(serve, config(wait_seconds=1, **changes))


def test_the_printed_rights_are_enough(serve, receiver, broker, prefix, config, tmp_path):
    topics_command(tmp_path, config(), "--create")
    grant_printed_rights(broker, topics_command(tmp_path, config()), "least")
    assert_works(serve, receiver, broker, prefix, config(username="least"))


def test_a_user_with_no_rights_is_told_what_to_ask_for(serve, config):
    line = refusal(serve, config(username="no_rights"))
    assert "cannot create the topic" in line and "spanwatch topics" in line


@pytest.mark.parametrize(
    ("user", "keep", "named"),
    [
        ("no_group", lambda operation, resource, name: resource != "group", "group"),
        ("no_write", lambda operation, resource, name: operation != "Write", "write"),
        ("no_input", lambda operation, resource, name: name != "input", "input"),
        ("no_transactions", lambda operation, resource, name: resource != "transactional-id", "transactional id"),
    ],
    ids=["group", "write", "input", "transactions"],
)
@SLOW
def test_a_missing_right_is_named(user, keep, named, serve, broker, config, tmp_path):
    # An input topic outside the prefix, whose rights would cover it.
    topics_command(tmp_path, config(input_topic="input"), "--create")
    grant_printed_rights(broker, topics_command(tmp_path, config(input_topic="input")), user, keep)
    broker.allow(user, ["Describe"], "topic", "input")
    line = refusal(serve, config(input_topic="input", username=user))
    assert "we lack the right" in line and named in line


def test_an_agent_on_secure_kafka_is_killed(serve, broker, prefix, config):
    serve(config=config(sasl="SCRAM-SHA-512"))
    provider = TracerProvider()
    security = {"tls": ssl.create_default_context(cafile=broker.ca), "sasl": ("SCRAM-SHA-256", "admin", PASSWORD)}
    topics = {"topic": f"{prefix}.in", "topic_prefix": prefix}
    watch = connect(f"kafka://{broker.sasl_address}", service="shop", provider=provider, **security, **topics)
    assert_killed(watch, provider)


@SLOW
def test_an_agent_that_may_not_read_refusals_starts_its_runs_and_hears_kills(serve, broker, prefix, config):
    serve(config=config())
    for operation, topic in (("Write", "in"), ("Write", "receipts"), ("Read", "signals"), ("Describe", "refusals")):
        broker.allow("old_agent", [operation], "topic", f"{prefix}.{topic}")
    provider = TracerProvider()
    security = {"tls": ssl.create_default_context(cafile=broker.ca), "sasl": ("PLAIN", "old_agent", PASSWORD)}
    topics = {"topic": f"{prefix}.in", "topic_prefix": prefix}
    watch = connect(
        f"kafka://{broker.sasl_address}", service="shop", provider=provider, wait=3600, **security, **topics
    )
    assert_killed(watch, provider)
