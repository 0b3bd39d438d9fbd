"""deploy/kafka/broker, as a user runs it."""

import asyncio
import os
import socket
import subprocess

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from tests.support.broker import SCRIPT, Broker
from tests.support.programs import free_port, require


def refusal(*arguments, **environment):
    done = subprocess.run(
        [SCRIPT, *map(str, arguments)], env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 1
    # The first start on a machine also says that it fetches Kafka.
    [line] = [line for line in done.stderr.splitlines() if "fetching" not in line]
    return line


@pytest.mark.parametrize("port", ["0", "65536", "nine", "-1", "09092"])
def test_a_bad_port_is_named(port, tmp_path):
    assert f"not '{port}'" in refusal(port, tmp_path)


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert refusal(port, tmp_path) == f"broker: port {port} is in use"


def test_a_missing_properties_file_is_named(tmp_path):
    assert "'extra.properties' is neither" in refusal(free_port(), tmp_path, "extra.properties")


def test_a_bad_property_is_named(tmp_path):
    require("java")
    assert "num.partitions" in refusal(free_port(), tmp_path, "num.partitions=many")


@pytest.mark.parametrize(("present", "missing"), [([], "java is not on PATH"), (["java"], "Maven (mvn) is needed")])
def test_a_missing_program_is_named(present, missing, tmp_path):
    for name in ["bash", "sed", "dirname", "cksum", "cut", *present]:
        (tmp_path / name).symlink_to(require(name))
    assert missing in refusal(free_port(), tmp_path / "data", PATH=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))


def test_records_survive_a_restart_in_a_folder_with_an_awkward_name(tmp_path):
    async def write(address):
        async with AIOKafkaProducer(bootstrap_servers=address) as producer:
            await producer.send_and_wait("kept", b"value")

    async def read(address):
        async with AIOKafkaConsumer(bootstrap_servers=address, auto_offset_reset="earliest") as consumer:
            consumer.assign([TopicPartition("kept", 0)])
            return (await asyncio.wait_for(consumer.getone(), 60)).value

    with Broker(tmp_path / "new folder, née=x", {"auto.create.topics.enable": "true"}) as broker:
        asyncio.run(write(broker.address))
        broker.stop()
        broker.start()
        assert asyncio.run(read(broker.address)) == b"value"
