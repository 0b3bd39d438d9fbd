import json
import uuid
from itertools import permutations

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanwatch.content.results.reduction import reduce_arguments, reduce_result
from spanwatch.protocol.step import Content

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(st.sampled_from(["error", "status", "result", "pid", "count", "ok", "a"]), inner, max_size=4)
    ),
)


def flags(value: object) -> set[str]:
    content = reduce_result(value)
    return {flag for flag in ("empty", "failed", "pending", "cut") if getattr(content, flag)}


def mcp(text: str, **fields: object) -> dict[str, object]:
    return {"content": [{"type": "text", "text": text}], "isError": False, **fields}


@pytest.mark.parametrize(
    "value",
    [
        *("", " \n\t", "[]", "{}", "[ ]", "null", "None", '""', '"[]"', "()", None, [], {}, [""], [[]], [{}]),
        *("No results found.", "0 results", "Found 0 matches", "No results for 'refnd'", "(no output)"),
        {"result": None},
        {"orders": []},
        {"results": [], "total": 0, "query": "refunds", "took": 3},
        {"hits": {"total": {"value": 0, "relation": "eq"}, "max_score": None, "hits": []}, "timed_out": False},
        {"results": [{"url": "https://example.test/a", "content": " ", "error": None}]},
        {"success": True, "data": None},
        {"stdout": "", "stderr": "", "exitCode": 1},
        "{'results': [], 'error': None}",
        mcp(""),
        mcp("[]"),
    ],
)
def test_empty(value: object) -> None:
    assert flags(value) == {"empty"}


@pytest.mark.parametrize(
    "value",
    [
        *("0", "false", "False", "0.0", 0, False, [0], "ok", "10 results", "No refunds after 30 days."),
        {"count": 0},
        {"result": 0},
        {"result": False},
        {"ok": True},
        {"ok": True, "error": None, "warnings": []},
        {"error": "", "value": 3},
        {"error": 0.03},
        {"id": 5, "note": None},
        {"name": "Ann", "tags": []},
        {"results": [{"content": ""}, {"content": "text"}]},
        {"status": 200, "body": "hello"},
        {"id": "p1", "amount": 20, "status": "failed"},
        {"data": {"id": "p1", "amount": 20, "status": "failed"}},
        {"id": 1, "status": "pending", "items": [1], "user": "ann", "address": "x", "total": 3, "paid": 0},
        {"data": {"user": "ann"}, "errors": [{"message": "one field is missing"}]},
        {"logs": [{"level": "error", "error": "disk full"}]},
        ["Error: is how the message starts", "Errors and you"],
        "Error handling in Python",
        "Errors: 0",
        "The guide explains each error: timeouts, failed logins and more.",
        "Failed to Launch is a film. " + "It was shot in the spring. " * 40,
        "def read(truncated=False): ...",
        "The mean was truncated to two digits.",
        "[INFO] started",
        "[(0,), (1,)]",
        '{"a": 1}\n{"a": 2}',
        '{"a": NaN}',
        '{"it\'s": None}',
        "{name}, hello",
        "Running is good for you.",
        mcp("fine", structuredContent={"success": True, "error": None}),
    ],
)
def test_an_answer(value: object) -> None:
    assert flags(value) == set()


@pytest.mark.parametrize(
    "value",
    [
        *("Error: no such user", "ERROR: x", "ValueError: bad date", "Failed to connect", "404 Not Found"),
        "Traceback (most recent call last):\n" + '  File "a.py", line 3, in f\n' * 80,
        "Error executing tool search: boom",
        "bash: line 1: xxd: command not found",
        {"error": "invalid name"},
        {"error": {"code": 7, "message": "no"}},
        {"error": "quota", "results": []},
        {"errors": [{"message": "no"}], "data": None},
        {"success": False},
        {"ok": False, "user": "ann"},
        {"status": "error", "message": "no"},
        {"status": "failed", "reason": "no"},
        {"statusCode": 404, "body": "no"},
        {"exit_code": 2, "stdout": "x"},
        {"exitCode": 1, "stdout": "", "stderr": "boom"},
        {"exitCode": 2, "stdout": "line\n" * 50_000},
        {"result": {"error": "no"}},
        {"isError": False, "structuredContent": {"success": False, "error": "invalid name"}},
        "{'success': False, 'error': 'no'}",
        mcp("no", isError=True),
        mcp('{"error": "no"}'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_failed(value: object) -> None:
    assert flags(value) == {"failed"}


@pytest.mark.parametrize(
    "value",
    [
        *("pending", "Status: queued", "The job is still running.", "Build 12 is in progress", "Not ready yet"),
        {"status": "running"},
        {"job_id": "j1", "state": "IN_PROGRESS", "result": None},
        {"data": {"status": "queued"}},
        {"done": False},
        {"job": {"status": "running"}, "log": "line"},
    ],
)
def test_pending(value: object) -> None:
    assert flags(value) == {"pending"}


@pytest.mark.parametrize(
    "value",
    [
        '{"rows": [{"id": 1}, {"id',
        '[{"id": 1}, ',
        '["a", "b',
        '{"a": 1,, "b": 2}',
        '{"rows": [' + '{"id": 1}, ' * 20_000,
        "some text... [truncated]",
        "a\n" * 900 + "[... 40 lines truncated ...]" + "b\n" * 900,
        "word " * 900 + "Output was truncated.",
        {"rows": [1], "truncated": True},
        mcp('{"rows": [1, 2'),
    ],
    ids=lambda value: str(value)[:40],
)
def test_cut(value: object) -> None:
    assert flags(value) == {"cut"}


@pytest.mark.parametrize("success", [True, False])
def test_an_envelope_says_the_same_in_any_order(success: bool) -> None:
    fields = {"error": "the cache was stale", "success": success, "data": "done"}
    assert {reduce_result(json.dumps(dict(order))).failed for order in permutations(fields.items())} == {not success}


def test_only_some_failures_may_pass() -> None:
    assert reduce_result("upstream timed out", failed=True).pending
    assert reduce_result({"error": "rate limit"}).pending
    assert not reduce_result("no such table", failed=True).pending
    assert not reduce_result("The timeout is 30.").pending


def test_a_status_above_a_log_says_whether_the_job_is_going() -> None:
    log = "\nCompiling serde v1.0.1" * 40
    for going in ("<status>running</status>", "Status: running", "状态\uff1a运行中"):
        assert reduce_result(going + log).pending
    for other in ("<status>completed</status>", "Status: Active", "Running tests...\nStatus: Active"):
        assert not reduce_result(other + log).pending


def test_arguments_can_be_cut_or_sleep() -> None:
    assert reduce_arguments('{"path": "a", "text": "Dear').cut
    assert not reduce_arguments('{"path": "a"}').cut
    assert reduce_arguments({"command": "sleep 30 && tail log"}).pending
    assert reduce_arguments({"action": "wait"}).pending
    assert not reduce_arguments({"query": "how long to wait for sleep"}).pending


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("3 passed in 0.52s", "3 passed in 12.1s"),
        ("took 11 ms", "took 180 ms"),
        ("real 0m1.003s", "real 1m20.900s"),
        ("2026-09-21T10:00:00Z ready", "2026-09-22T11:30:07Z ready"),
        ("[9:59:59] ready", "[10:00:01] ready"),
        ("<Job at 0x7f3a2c001d90>", "<Job at 0x55d0c8a4b2e0>"),
        ("denied (pid 400)", "denied (pid 41313)"),
        ("no, request id: req_a1", "no, request id: req_zz9"),
        ("chunk ab3f09c1 done", "chunk 7d21e0fa done"),
        ("id call_Xk29fQw81LmzP0aB", "id call_7HqzT4nn0pWc3Rve"),
        ('File "a.py", line 12, in f\n  x()', 'File "a.py", line 140, in f\n  x()'),
        ({"text": "a", "durationMs": 11, "pid": 4000}, {"text": "a", "durationMs": 180, "pid": 4013}),
        ({"result": {"text": "a", "timestamp": 1790000000}}, {"result": {"text": "a", "timestamp": 1790000009}}),
        ("10:00:00 start\n" * 900, "10:07:31 start\n" * 900),
    ],
    ids=lambda value: str(value)[:30],
)
def test_noise_is_masked_in_results(one: object, other: object) -> None:
    assert reduce_result(one).masked == reduce_result(other).masked
    assert reduce_result(one).exact != reduce_result(other).exact
    assert reduce_arguments(one).exact != reduce_arguments(other).exact


@given(st.uuids(version=4), st.uuids(version=4))
def test_a_uuid_is_noise(one: uuid.UUID, other: uuid.UUID) -> None:
    assert reduce_result(f"queued as {one}.").masked == reduce_result(f"queued as {other}.").masked


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("5 failed, 0 passed in 0.5s", "4 failed, 1 passed in 0.5s"),
        ("copied 12345678 bytes", "copied 22345678 bytes"),
        ("40%", "60%"),
        ("5 servers", "6 servers"),
        ("due 2026-09-21", "due 2026-09-22"),
        ("loss 0.5213", "loss 0.4107"),
        ({"id": 1}, {"id": 2}),
        ({"status": "running", "progress": 1}, {"status": "running", "progress": 2}),
        ("a" * 40_000 + "1" + "b" * 40_000, "a" * 40_000 + "2" + "b" * 40_000),
    ],
    ids=lambda value: str(value)[:30],
)
def test_counts_are_not_noise(one: object, other: object) -> None:
    assert reduce_result(one).masked != reduce_result(other).masked


def test_fingerprints_are_the_same_in_every_process() -> None:
    assert reduce_result('{"a": 1}').exact == 7129685396828596707


@given(st.dictionaries(st.text(max_size=5), st.integers(-9, 9) | st.text(max_size=9) | st.none(), max_size=5))
def test_key_order_and_spacing_do_not_matter(value: dict[str, object]) -> None:
    spellings = [value, json.dumps(value, indent=2), json.dumps(dict(reversed(value.items())), ensure_ascii=False)]
    for reduce in (reduce_arguments, reduce_result):
        assert len({reduce(spelling) for spelling in [*spellings, json.dumps(json.dumps(value))]}) == 1


@given(values)
def test_any_value_is_reduced_and_left_as_it_was(value: object) -> None:
    text = json.dumps(value)
    for reduce in (reduce_arguments, reduce_result):
        for content in (reduce(value), reduce(text), reduce(text[: len(text) // 2])):
            assert msgspec.json.decode(msgspec.json.encode(content), type=Content) == content
    assert json.dumps(value) == text


def odd_values() -> list[object]:
    deep: list[object] = []
    for _ in range(5000):
        deep = [deep]
    cycle: dict[str, object] = {}
    cycle["result"] = cycle
    texts = ["[" * 100_000, '{"result":' * 5000, '{"result":' * 900 + "1" + "}" * 900, "\ud800", '{"a": "\\ud800"}']
    long = ["0" * 2**20, "0a" * 2**19, "id " * 2**18, '"' * 2**20, "[ " * 2**19, "a:" * 2**19, "1s " * 2**18]
    texts += ["a" + "\n[Loop warning]" * 5000, '[{"type":"text","data":' * 400 + "1" + "}]" * 400]
    texts += ["[" + '{"meta":' * 900 + "1" + "}" * 900 + "]", '{"a":' * 900 + "1" + "}" * 900]
    numbers = ['{"a": ' + "9" * 9000 + "}", '{"a": 1e999}', 10**5000]
    return [*texts, *long, *numbers, deep, cycle, {1: 2, "a": 3}, {"a": "\udc80"}, b"\xff{", b'{"a": "\xff"}', object()]


def test_odd_values_do_not_raise() -> None:
    for value in odd_values():
        assert reduce_arguments(value).size > 0
        assert reduce_result(value).size > 0
        assert reduce_result(value, True, value).size > 0
