import pytest
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from spanwatch.agent import KafkaSpanExporter, connect
from spanwatch.intake.otlp import Intake
from tests.agent.test_kafka import Topics
from tests.docs import blocks

BARE = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "stock", "gen_ai.tool.call.result": "库里没货了"}


def test_the_manual_s_phrases_apply_inside_the_agent(stand_in, shop):
    def connect_here(**options):
        return connect(stand_in.url, provider=shop.provider, **options)

    names = {"connect": connect_here}
    exec(
        blocks("guides/connect/otlp.md#failed-and-empty-results", "python")[0].replace(
            "from spanwatch.agent import connect", ""
        ),
        names,
    )
    with names["watch"].run(), shop.span("stock", BARE):
        pass
    names["watch"].flush()
    sent = b"".join(stand_in.bodies)
    assert Intake().protobuf(sent, None).steps[0].empty
    assert "没货".encode() not in sent


def test_the_exporter_takes_phrases(kafka, prefix, shop):
    topics = Topics(kafka, prefix).create()
    exporter = KafkaSpanExporter(kafka, topic=f"{prefix}.in", phrases={"empty": ["库里没货"]})
    shop.provider.add_span_processor(SimpleSpanProcessor(exporter))
    with shop.span("stock", BARE):
        pass
    [record] = topics.read("in", 1)
    assert Intake().protobuf(record, None).steps[0].empty


def test_bad_phrases_are_refused_at_once(stand_in):
    with pytest.raises(ValueError, match="'emtpy' is no kind of phrase"):
        connect(stand_in.url, phrases={"emtpy": ["a"]})
