"""The library against a real broker, with no server."""

import asyncio
import json
import subprocess
import sys
import threading
import time

import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from opentelemetry import context, propagate
from opentelemetry.sdk.trace.export import SimpleSpanProcessor, SpanExportResult

from spanwatch.agent import KafkaSpanExporter, RunKilled, connect
from spanwatch.agent.transport import link
from spanwatch.agent.transport.kafka import KafkaClient
from tests.agent.stand_in import spans_in
from tests.docs import ROOT
from tests.support.broker import Broker
from tests.support.programs import free_port
from tests.support.waiting import until

OTHERS = [f"{number:032x}" for number in range(1, 51)]


class Topics:
    def __init__(self, bootstrap: str, prefix: str) -> None:
        self.bootstrap, self.prefix = bootstrap, prefix
        self.options = {"topic": f"{prefix}.in", "topic_prefix": prefix}

    def create(self) -> "Topics":
        async def create():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.bootstrap)
            await admin.start()
            await admin.create_topics([NewTopic(f"{self.prefix}.{end}", 2, 1) for end in ("in", "signals", "receipts")])
            await admin.close()

        asyncio.run(create())
        return self

    def kill(self, *trace_ids: str, keyed: bool = True, age: float = 0) -> None:
        async def produce():
            async with AIOKafkaProducer(bootstrap_servers=self.bootstrap) as producer:
                for trace_id in trace_ids:
                    signal = {"id": "s1", "action": "kill", "trace_id": trace_id, "expires": time.time() + 3600}
                    key, sent = trace_id.encode() if keyed else None, int((time.time() - age) * 1000)
                    await producer.send(f"{self.prefix}.signals", json.dumps(signal).encode(), key, 0, sent)

        asyncio.run(produce())

    def read(self, end: str, count: int) -> list[bytes]:
        async def consume():
            options = {"bootstrap_servers": self.bootstrap, "auto_offset_reset": "earliest", "fetch_max_wait_ms": 50}
            async with asyncio.timeout(60), AIOKafkaConsumer(f"{self.prefix}.{end}", **options) as consumer:
                return [(await consumer.getone()).value for _ in range(count)]

        return asyncio.run(consume())


def test_a_signal_from_before_the_connection_is_picked_up(kafka, prefix, shop):
    topics = Topics(kafka, prefix).create()
    with shop.span("request") as request:
        topics.kill(f"{request.get_span_context().trace_id:032x}", age=3000)
        watch = connect(f"kafka://{kafka}", provider=shop.provider, **topics.options)
        with pytest.raises(RunKilled), watch.run():
            shop.keep_going()


@pytest.fixture
def decoded(monkeypatch):
    """The traces of the signals that the library has decoded."""
    traces, decode = [], link._decode
    monkeypatch.setattr(link, "_decode", lambda data: traces.append(json.loads(data)["trace_id"]) or decode(data))
    return traces


def test_a_process_with_no_run_starts_at_the_end_and_decodes_only_its_own_signals(kafka, prefix, shop, decoded):
    topics = Topics(kafka, prefix).create()
    topics.kill(*OTHERS, keyed=False)  # with no key, a record is decoded if it is read at all
    with connect(f"kafka://{kafka}", provider=shop.provider, **topics.options) as watch:
        assert watch.ready(30)
        with pytest.raises(RunKilled), watch.run() as run:
            topics.kill(*OTHERS, run.trace_id)
            shop.keep_going()
    assert decoded == [run.trace_id]


def test_a_late_connection_reads_back_to_the_oldest_run_and_no_further(kafka, prefix, shop, decoded, monkeypatch):
    topics, reachable, listen = Topics(kafka, prefix).create(), threading.Event(), KafkaClient.listen
    monkeypatch.setattr(KafkaClient, "listen", lambda *args: reachable.wait(60) and listen(*args))
    topics.kill(*OTHERS, keyed=False, age=600)
    watch = connect(f"kafka://{kafka}", provider=shop.provider, wait=0, **topics.options)
    with watch, pytest.raises(RunKilled), watch.run() as run:
        topics.kill(run.trace_id, age=60)  # the server's clock is behind
        reachable.set()
        shop.keep_going()
    assert decoded == [run.trace_id]


@pytest.mark.parametrize("before_connecting", [True, False])
def test_a_sub_agent_of_a_run_that_was_killed_earlier_makes_no_call(kafka, prefix, shop, before_connecting):
    topics, trace_id, run_id = Topics(kafka, prefix).create(), "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace_id}-{run_id}-01", "baggage": f"spanwatch.run.id={run_id},spanwatch.agent=a"}
    if before_connecting:
        topics.kill(trace_id, age=3000)
    with connect(f"kafka://{kafka}", provider=shop.provider, wait=30, **topics.options) as watch:
        assert watch.ready(30)
        if not before_connecting:
            topics.kill(trace_id)
        token = context.attach(propagate.extract(headers))
        with pytest.raises(RunKilled), watch.run():
            pytest.fail("the block was entered")
        context.detach(token)


@pytest.mark.parametrize("content", [False, True])
def test_the_exporter_reduces_content_unless_told_not_to(kafka, prefix, shop, content):
    topics = Topics(kafka, prefix).create()
    shop.provider.add_span_processor(
        SimpleSpanProcessor(KafkaSpanExporter(kafka, topic=f"{prefix}.in", content=content))
    )
    with shop.tool("search", "zanzibar"):
        pass
    [record] = topics.read("in", 1)
    assert spans_in(record)[0]["gen_ai.tool.name"] == "search"
    assert (b"zanzibar" in record) == content


def test_the_exporter_fails_quietly_with_no_broker(shop, caplog):
    shop.turn()
    exporter = KafkaSpanExporter(f"127.0.0.1:{free_port()}")
    assert [exporter.export(shop.ended) for _ in range(3)] == [SpanExportResult.FAILURE] * 3
    exporter.shutdown()
    assert len(caplog.records) == 1


def test_a_short_program_and_its_fork_flush_as_they_exit(kafka, prefix):
    topics = Topics(kafka, prefix).create()
    program = f"""
import os
from opentelemetry import trace
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from spanwatch.agent import KafkaSpanExporter, connect

address = "{kafka.replace("127.0.0.1", "localhost")}"
watch = connect("kafka://" + address, **{topics.options})
trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(KafkaSpanExporter(address, topic="{prefix}.in")))
watch.ready(30)
child = os.fork()
with watch.run("parent" if child else "child"):
    if child:
        os.wait()
"""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(span["name"] for span in spans_in(b"".join(topics.read("in", 4)))) == ["child"] * 2 + ["parent"] * 2


@pytest.mark.slow
def test_sasl_over_tls_through_a_restart_of_the_broker(tmp_path, shop, certificate, caplog):
    (tmp_path / "both.pem").write_text(certificate.key.read_text() + certificate.path.read_text())
    broker, port = Broker(tmp_path / "kafka"), free_port()
    listeners = f"PLAINTEXT://{broker.address},SASL_SSL://127.0.0.1:{port}"
    broker.properties = {
        "listeners": listeners,
        "advertised.listeners": listeners,
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(tmp_path / "both.pem"),
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": "org.apache.kafka.common.security.plain.PlainLoginModule"
        ' required user_shop="sesame";',
    }
    with broker:
        topics = Topics(broker.address, "secure").create()
        options = {"url": f"kafka://127.0.0.1:{port}", "tls": certificate.trust(), "provider": shop.provider}
        with connect(sasl=("PLAIN", "shop", "wrong"), **options, **topics.options) as watch:
            until(lambda: "is unavailable" in caplog.text)
            assert not watch.ready()
        with connect(sasl=("PLAIN", "shop", "sesame"), **options, **topics.options) as watch:
            with pytest.raises(RunKilled), watch.run() as run:
                assert watch.ready(60)
                broker.stop()
                shop.turn()
                broker.start()
                topics.kill(run.trace_id)
                shop.keep_going()
            until(watch.flush)
        assert watch.stats.dropped == 0
        assert json.loads(topics.read("receipts", 1)[0])["status"] == "stopped"
