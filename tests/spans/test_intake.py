"""Odd and hostile requests."""

import json

import pytest
from google.protobuf.json_format import MessageToDict, MessageToJson
from hypothesis import given
from hypothesis import strategies as st

from spanwatch.content.values import Memo
from spanwatch.intake.otlp import Intake, Undecodable
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.vocabulary import Vocabulary
from tests.fuzz.targets import TARGETS, check, seeds
from tests.spans.otlp import CHAT, START, TOOL, as_json, capture, request, span, step_of

NOW = START / 1e9
INTAKE = Intake()


def both(message, arrival=None):
    decoded = INTAKE.protobuf(message.SerializeToString(), arrival)
    assert INTAKE.json(json.dumps(as_json(message)).encode(), arrival) == decoded
    return decoded


@pytest.mark.parametrize(
    "ids",
    [
        {"trace_id": b"short"},
        {"trace_id": bytes(16)},
        {"span_id": b""},
        {"span_id": bytes(8)},
        {"parent_span_id": b"x"},
    ],
)
def test_a_bad_id_costs_only_its_span(ids):
    decoded = both(request(span(number=1), span(number=2, **ids), span(number=3, **ids), span(number=4)))
    assert ([int(step.span_id, 16) for step in decoded.steps], decoded.rejected) == ([1, 4], 2)
    assert "id" in decoded.reason


def test_a_parent_of_zeros_is_none():
    assert both(request(span(parent_span_id=bytes(8)))).steps[0].parent_id == ""


@pytest.mark.parametrize(
    ("start", "end"),
    [(0, START), (START, 0), (0, 0), (START // 10**6, START), (START, 2**64 - 1), (START + 10**12, START)],
)
def test_times_that_cannot_be_true_become_a_moment(start, end):
    (step,) = both(request(span(start_time_unix_nano=start, end_time_unix_nano=end)), NOW).steps
    assert (step.start, step.end, step.arrival) == (NOW, NOW, NOW)


def test_names_and_dimensions_are_clipped_to_one_printable_line():
    flood = {f"spanwatch.dimension.d{n}": "v" * 5000 for n in range(500)}
    step = step_of(TOOL | flood | {"gen_ai.tool.name": "a\x1b[2J\n" + "n" * 5000})
    assert (step.name[:7], len(step.name)) == ("a [2J n", 200)
    assert [len(value) for value in step.dimensions.values()] == [200] * 32


def test_invalid_utf8_is_replaced():
    data = request(span("MARK", TOOL | {"gen_ai.tool.name": "MARK", "gen_ai.tool.call.result": "MARK"}), scope="MARK")
    for intake, raw in ((INTAKE.protobuf, data.SerializeToString()), (INTAKE.json, json.dumps(as_json(data)).encode())):
        (step,) = intake(raw.replace(b"MARK", b"caf\xe9"), None).steps
        assert step.name == step.source == "caf\ufffd"


def test_an_undecodable_attribute_name_costs_only_its_span():
    data = request(span(attributes={"MARK": 1}), span(number=2)).SerializeToString()
    decoded = INTAKE.protobuf(data.replace(b"MARK", b"\xff\xff\xff\xff"), None)
    assert (len(decoded.steps), decoded.rejected) == (1, 1)


def test_json_with_half_a_surrogate_pair_or_a_bare_nan():
    text = json.dumps(as_json(request(span(attributes=CHAT | {"gen_ai.usage.input_tokens": 1.5}))))
    (step,) = INTAKE.json(text.replace("gpt-4o", "m\\ud83d").replace("1.5", "NaN").encode(), None).steps
    assert (step.name, step.input_tokens) == ("m?", None)


def test_json_as_protobuf_prints_it():
    message = request(span(attributes=TOOL, error="no luck", parent_span_id=b"\xff" * 8))
    assert INTAKE.json(MessageToJson(message).encode(), None) == both(message)


@pytest.mark.parametrize(
    "data",
    [
        b"null",
        b"[]",
        b'{"resourceSpans": "hunter2"}',
        b'{"resourceSpans": [hunter2',
        b'{"x":' + b"[" * 10**6,
        b'{"resourceSpans":[{"resource":{"attributes":[{"value":' + b'{"arrayValue":{"values":[' * 10**5,
    ],
    ids=range(6),
)
def test_bad_requests_are_refused_without_their_content(data):
    for decode in (INTAKE.json, INTAKE.protobuf):
        with pytest.raises(Undecodable) as error:
            decode(data, None)
        assert "hunter2" not in str(error.value)


def test_deep_content_is_read_without_harm():
    assert step_of(TOOL | {"input.value": '{"args":' + "[" * 10**5, "openinference.span.kind": "TOOL"}).arguments
    one = span(attributes=TOOL)
    value = one.attributes.add(key="gen_ai.tool.call.result").value
    for _ in range(200):
        value = value.array_value.values.add()
    message = request()
    message.resource_spans[0].scope_spans[0].spans.add().CopyFrom(one)
    (step,) = INTAKE.protobuf(message.SerializeToString(), None).steps
    assert (step.name, step.result) == ("search", None)


def test_empty_requests_and_our_own_findings_give_nothing():
    assert INTAKE.protobuf(b"", None) == INTAKE.json(b"{}", None) == both(request(span(), scope="spanwatch.findings"))
    assert INTAKE.protobuf(b"", None).steps == []


def test_a_memo_stays_bounded():
    memo = Memo(str.upper, limit=10_000)
    assert [memo[f"k{n}"] for n in range(1000)][-1] == "K999"
    assert len(memo) < 100


KEYS = st.sampled_from(sorted(Vocabulary(Mapping()).known))
VALUES = st.recursive(
    st.text() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.booleans() | st.sampled_from(["chat", "TOOL"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=8), inner, max_size=3),
    max_leaves=4,
)


@given(st.sampled_from([{}, CHAT, TOOL]), st.dictionaries(KEYS, VALUES, max_size=12), st.none() | st.text())
def test_any_values_give_a_step_that_can_be_stored(base, attributes, error):
    (step,) = both(request(span("x", base | attributes, error=error))).steps
    check([step])


@pytest.mark.parametrize("target", TARGETS)
@given(st.data())
def test_the_fuzz_targets_on_damaged_seeds(target, data):
    seed = bytearray(data.draw(st.sampled_from(seeds(target))))
    for _ in range(data.draw(st.integers(0, 4))):
        seed[data.draw(st.integers(0, len(seed) - 1))] = data.draw(st.integers(0, 255))
    TARGETS[target](bytes(seed))


def test_json_may_spell_its_fields_in_snake_case():
    message = capture("pydantic_ai")
    document = MessageToDict(message, preserving_proto_field_name=True)
    steps = Intake().protobuf(message.SerializeToString(), None).steps
    assert Intake().json(json.dumps(document).encode(), None).steps == steps
    assert Intake().json(json.dumps({"resourceSpans": document["resource_spans"]}).encode(), None).steps == steps
