"""What a local broker can imitate of Confluent Cloud and Amazon MSK: their limits, their logins, sessions that end."""

import asyncio
import json
import ssl
import subprocess
import time
from pathlib import Path

import pytest
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from opentelemetry.sdk.trace import TracerProvider

from spanwatch.agent import connect
from spanwatch.settings.sections import KafkaSettings
from spanwatch.streams.kafka import setup
from tests.deploy.looping import assert_killed
from tests.deploy.test_secure_kafka import assert_works, refusal, topics_command
from tests.support.broker import class_path
from tests.support.programs import require
from tests.support.samples import healthy
from tests.support.secure_broker import PASSWORD, SecureBroker
from tests.support.waiting import until

SLOW = pytest.mark.slow
SESSION_SECONDS = 2
CLUSTER = {"logicalCluster": "lkc-1", "identityPoolId": "pool-1"}
# The signer takes these, and asks no other source for credentials.
AWS = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_EC2_METADATA_DISABLED": "true"}


@pytest.fixture(scope="module")
def broker(tmp_path_factory, kafka):
    """The shared broker has fetched the jars."""
    folder = tmp_path_factory.mktemp("managed-kafka")
    source = Path(__file__).parents[1] / "support" / "managed" / "Managed.java"
    subprocess.run([require("javac"), "-nowarn", "-proc:none", "-cp", class_path(), "-d", folder, source], check=True)
    broker = SecureBroker(folder, [])
    broker.env = {"CLASSPATH": str(folder)}
    broker.properties |= {
        "create.topic.policy.class.name": "Managed",
        "listener.name.sasl_ssl.oauthbearer.sasl.server.callback.handler.class": "Managed",
        "connections.max.reauth.ms": str(SESSION_SECONDS * 1000),
    }
    with broker:
        yield broker


def settings(broker, prefix, **changes):
    values = {"bootstrap": broker.sasl_address, "prefix": prefix, "input_topic": f"{prefix}.in", "partitions": 1}
    values |= {"tls_ca": str(broker.ca)} | changes
    lines = [f"{key} = {json.dumps(value)}".replace('": ', '" = ') for key, value in values.items()]
    return "\n".join(["[kafka]", *lines, ""])


def plain(broker, prefix, **changes):
    return settings(broker, prefix, sasl="PLAIN", username="admin", password=PASSWORD, **changes)


def config_of(broker, topic):
    async def describe():
        async with setup.connect(KafkaSettings(bootstrap=broker.address), 30) as admin:
            [response] = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        return {name: value for name, value, *_ in response.resources[0][4]}

    return until(lambda: asyncio.run(describe()))


def test_confluents_limits_and_oauth_with_sessions_that_end(serve, receiver, broker, prefix, tmp_path):
    prefix = f"confluent-{prefix}"
    (tmp_path / "token").write_text("confluent")
    login = {"sasl": "OAUTHBEARER", "token_file": str(tmp_path / "token"), "sasl_extensions": CLUSTER}
    server = assert_works(serve, receiver, broker, prefix, settings(broker, prefix, **login))
    state = config_of(broker, f"{prefix}.steps.state")
    assert (state["segment.bytes"], state["max.compaction.lag.ms"]) == ("52428800", "604800000")

    provider = TracerProvider()
    security = {
        "tls": ssl.create_default_context(cafile=broker.ca),
        "sasl": ("OAUTHBEARER", lambda: "confluent", CLUSTER),
    }
    topics = {"topic": f"{prefix}.in", "topic_prefix": prefix}
    watch = connect(f"kafka://{broker.sasl_address}", service="shop", provider=provider, **security, **topics)
    end = time.monotonic() + 2.5 * SESSION_SECONDS
    while time.monotonic() < end:
        server.send(healthy().protobuf())  # which insists on a 200
        time.sleep(0.02)
    assert_killed(watch, provider)
    assert "does not answer" not in server.log.read_text()


@SLOW
def test_oauth_without_the_extension_is_refused(serve, broker, prefix, tmp_path):
    (tmp_path / "token").write_text("confluent")
    login = {"sasl": "OAUTHBEARER", "token_file": str(tmp_path / "token"), "wait_seconds": 1}
    assert "logicalCluster" in refusal(serve, settings(broker, prefix, **login))


@SLOW
def test_msk_serverless_with_iam(serve, receiver, broker, prefix, monkeypatch):
    for name, value in AWS.items():
        monkeypatch.setenv(name, value)
    prefix = f"serverless-{prefix}"
    login = {"sasl": "AWS_MSK_IAM", "aws_region": "cn-north-1"}
    server = assert_works(serve, receiver, broker, prefix, settings(broker, prefix, **login))
    assert config_of(broker, f"{prefix}.steps.state")["cleanup.policy"] == "compact"
    assert "max.compaction.lag.ms" in server.log.read_text()  # erasure has no deadline there


@SLOW
def test_5000_requests_across_many_sessions(serve, broker, prefix):
    server = serve(config=plain(broker, prefix))
    for _ in range(5000):
        server.send(healthy().protobuf(slice(0, 1)))


def test_a_users_topic_settings_win_and_are_never_given_up(broker, prefix, tmp_path):
    own = '[kafka.topic_config]\nmax.message.bytes = 2000000\n[kafka.compacted_topic_config]\n"segment.bytes" = ""\n'
    topics_command(tmp_path, plain(broker, prefix) + own, "--create")
    state = config_of(broker, f"{prefix}.steps.state")
    assert (state["max.message.bytes"], state["segment.bytes"]) == ("2000000", str(2**30))
    assert state["max.compaction.lag.ms"] == "60000"
    with pytest.raises(subprocess.CalledProcessError):
        topics_command(tmp_path, plain(broker, f"serverless-{prefix}", topic_config={"segment.ms": 1}), "--create")
