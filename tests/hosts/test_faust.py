"""The private names of Faust and aiokafka that we use are few, kept in one place, and still there."""

import ast
import asyncio
import inspect
import tomllib
from importlib.metadata import version
from pathlib import Path

import aiokafka
import faust
import pytest
from aiokafka.consumer.fetcher import Fetcher
from faust.transport.drivers import aiokafka as stock

import spanwatch
from spanwatch.streams.kafka import driver

SOURCE = Path(spanwatch.__file__).parent

# An override of a method that has been renamed would silently do nothing.
OVERRIDDEN = {
    driver.App: ["_new_transport", "_create_directories"],
    driver._ConsumerThread: ["_create_worker_consumer", "_commit", "_fetch_records"],
    driver._Consumer: ["_new_consumer_thread"],
    driver._Producer: ["_settings_auth"],
}
USED = {
    "thread": ["_ensure_consumer"],
    "consumer": ["_read_offset", "_commit"],
    "recovery": ["_generation_id"],
}
FETCHER = ["_prefetch_backoff"]  # of aiokafka, which consumers.py sets
OUR_OWN = {"_seek_if_ours"}


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__")


def nodes(path: Path) -> list[ast.AST]:
    return list(ast.walk(ast.parse(path.read_text())))


def test_faust_is_pinned_to_the_version_that_is_tested():
    project = tomllib.loads((SOURCE.parent / "pyproject.toml").read_text())["project"]
    assert f"faust-streaming=={version('faust-streaming')}" in project["dependencies"]


def test_the_lists_above_have_every_private_name_in_the_driver():
    code = nodes(Path(driver.__file__))
    names = {node.attr for node in code if isinstance(node, ast.Attribute)}
    names |= {node.name for node in code if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    listed = {name for names in (*OVERRIDDEN.values(), *USED.values()) for name in names}
    assert set(filter(is_private, names)) - OUR_OWN == listed


@pytest.mark.parametrize("ours", OVERRIDDEN, ids=lambda ours: ours.__name__)
def test_each_override_has_a_method_of_the_same_form_to_replace(ours):
    def form(method) -> tuple:
        return list(inspect.signature(method).parameters), inspect.iscoroutinefunction(method)

    public = [name for name, value in vars(ours).items() if inspect.isfunction(value) and name[0] != "_"]
    for name in {*OVERRIDDEN[ours], *public} - {"commit_offsets", "recovery_is_current"}:
        assert form(getattr(ours.__base__, name)) == form(getattr(ours, name)), name


def test_each_private_attribute_exists_on_fausts_own_objects():
    async def check() -> None:
        app = faust.App("unstarted", broker="kafka://127.0.0.1:1", store="memory://")
        owners = {"thread": stock.AIOKafkaConsumerThread, "consumer": app.consumer, "recovery": app.tables.recovery}
        assert [name for owner, names in USED.items() for name in names if not hasattr(owners[owner], name)] == []

    asyncio.run(check())


def test_the_agent_library_can_still_reach_a_consumers_client():
    """It is a distribution of its own, so its one private name cannot be in the driver."""

    async def check() -> None:
        consumer = aiokafka.AIOKafkaConsumer(bootstrap_servers="127.0.0.1:1")
        assert isinstance(consumer._client, aiokafka.AIOKafkaClient)
        await consumer.stop()

    asyncio.run(check())


def test_aiokafka_still_reads_what_shapes_its_fetches():
    read = [node for node in nodes(Path(inspect.getfile(Fetcher))) if isinstance(node, ast.Attribute)]
    assert set(FETCHER) <= {node.attr for node in read if isinstance(node.ctx, ast.Load)}


def test_no_other_file_that_deals_with_kafka_uses_another_objects_private_name():
    files = {path for path in SOURCE.rglob("*.py") if "kafka" in path.parts[-2:] or "aiokafka" in path.read_text()}
    found = {
        (path.relative_to(SOURCE).as_posix(), node.attr)
        for path in files - {Path(driver.__file__)}
        for node in nodes(path)
        if isinstance(node, ast.Attribute)
        and is_private(node.attr)
        and ast.unparse(node.value) not in ("self", "super()")
    }
    shaping = {("streams/kafka/consumers.py", name) for name in ("_fetcher", *FETCHER)}
    assert found == {
        ("agent/transport/kafka.py", "_client"),
        ("streams/kafka/consumers.py", "_contains_abort_marker"),
        *shaping,
    }
