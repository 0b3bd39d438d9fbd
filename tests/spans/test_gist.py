"""What the loop detector rests on: the gist, and the kinds of results and failures."""

import json

import pytest

from spanwatch.content.results.reduction import reduce_arguments, reduce_result

WARNING = "\n\n[Loop warning: count={0}; this call has now failed {0} times. Try something else.]"


def short(value: object) -> str:
    return ascii(value)[:50]


def mcp(text: str) -> dict[str, object]:
    return {"content": [{"type": "text", "text": text}], "isError": False}


def scored(*pairs: tuple[str, float], key: str = "score") -> list[dict[str, object]]:
    return [{"text": text, key: score, "rank": rank} for rank, (text, score) in enumerate(pairs)]


FIRST, SECOND = (("Tea", 0.9), ("Milk", 0.8)), (("Milk", 0.71), ("Tea", 0.7))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (scored(*FIRST), scored(*SECOND)),
        (scored(*FIRST, key="_distance"), scored(*SECOND, key="_distance")),
        ({"data": {"chunks": scored(*FIRST)}, "took": 3}, {"data": {"chunks": scored(*SECOND)}, "took": 5}),
        ({"hits": scored(*FIRST), "max_score": 0.9}, {"hits": scored(*SECOND), "max_score": 0.71}),
        (mcp(json.dumps(scored(*FIRST))), mcp(json.dumps(scored(*SECOND)))),
        (str(scored(*FIRST)), str(scored(*SECOND))),
        (FIRST, SECOND),
        (str(list(FIRST)), str(list(SECOND))),
        ([{"text": "a", "metadata": {"score": 0.5}}], [{"text": "a", "metadata": {"score": 0.6}}]),
        (["a", "b"], ["b", "a"]),
        (
            {"documents": [["a", "b"]], "distances": [[0.1]]},
            {"documents": [["b", "a"]], "distances": [[0.3]]},
        ),
        (mcp("1. Tea (score: 0.9)\n2. Milk (score: 0.8)"), mcp("1. Milk (score: 0.7)\n2. Tea (score: 0.6)")),
        ("文档1: 茶\n相关度: 91%\n文档2: 奶\n相关度: 80%", "文档1: 奶\n相关度: 70%\n文档2: 茶\n相关度: 60%"),
        ("[0.91] Tea\n[0.8] Milk", "[0.7] Milk\n[0.6] Tea"),
        ("Green tea\nWhole milk", "Whole milk\nGreen tea"),
        ({"error": "no route", "retry_attempt": 3}, {"error": "no route", "retry_attempt": 4}),
        ("Error: no route (try 2)", "Error: no route (try 3)"),
        ("Found:\n1. Tea (score: 0.91)\n2. Milk (score: 0.8)", "Found:\n1. Milk (score: 0.7)\n2. Tea (score: 0.62)"),
        ("Tea is hot.\n\nMilk is white.", "Milk is white.\n\nTea is hot."),
        ("Error: no route (attempt 3 of 10)", "Error: no route (attempt 4 of 10)"),
        ("Error: no route, retry #2", "Error: no route, retry #13"),
        ("Error: 2nd attempt failed", "Error: 3rd attempt failed"),
        ({"error": "no route", "attempt": 3}, {"error": "no route", "attempt": 4}),
        ({"error": "no route", "retryCount": 3}, {"error": "no route", "retryCount": 4}),
        ('{"error": "no route"}', '{"error": "no route"}' + WARNING.format(2)),
        ("Error: no route" + WARNING.format(2), "Error: no route" + WARNING.format(11)),
        ("Error: no route (request id: 81ab)", "Error: no route (request id: 77cd)"),
    ],
    ids=short,
)
def test_results_with_one_gist(one: object, other: object) -> None:
    assert reduce_result(one).gist == reduce_result(other).gist
    assert reduce_result(one).exact != reduce_result(other).exact


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Error: 5 tests failed (attempt 1)", "Error: 4 tests failed (attempt 2)"),
        ("Error: expected 5 calls, but was called 3 times", "Error: expected 5 calls, but was called 4 times"),
        ("Error: no file attempt_1.txt", "Error: no file attempt_2.txt"),
        ("Error: job 6513270e-269e-4d37-b2a7-4de452e6b438", "Error: job d23f0824-128b-4f33-8c5c-7fd0a6a3a450"),
        ({"error": "too low", "score": 0.4}, {"error": "too low", "score": 0.5}),
        ({"error": "wrong order", "items": ["a", "b"]}, {"error": "wrong order", "items": ["b", "a"]}),
        ("Error: x\n[attempt 1: 5 failing]", "Error: x\n[attempt 2: 4 failing]"),
        ([{"item": "tea", "price": 3.5}], [{"item": "tea", "price": 3.6}]),
        ([{"player": "ann", "score": 10}], [{"player": "ann", "score": 20}]),
        ({"score": 0.4}, {"score": 0.5}),
        ("score: 0.4", "score: 0.5"),
        ({"results": ["a"], "total": 7}, {"results": ["a"], "total": 6}),
        ([1, 2], [2, 1]),
        ([[0, 1], [0, 0]], [[0, 0], [0, 1]]),
        ("1. Tea 3.50\n2. Milk 1.00", "1. Tea 1.00\n2. Milk 3.50"),
        ("40%", "60%"),
        ("..R\n...", "...\n..R"),
        ({"error": "too low", "max_retries": 3}, {"error": "too low", "max_retries": 4}),
    ],
    ids=short,
)
def test_progress_changes_the_gist(one: object, other: object) -> None:
    assert reduce_result(one).gist != reduce_result(other).gist


@pytest.mark.parametrize(
    "template", ["No results found for '{}'", "Error: nothing is called {}", '{{"query": "{}", "results": []}}']
)
def test_a_miss_is_the_same_whatever_query_it_quotes(template: str) -> None:
    gists = {
        reduce_result(template.format(q), arguments={"q": q, "top": 5}).gist for q in ("red kettle", "tea", "水壶")
    }
    assert len(gists) == 1


def test_an_answer_keeps_the_query() -> None:
    assert len({reduce_result(f"Saved {name}", arguments={"name": name}).gist for name in ("ann", "bob")}) == 2


def test_two_failures_of_one_call_stay_apart_when_each_looks_like_an_argument() -> None:
    gists = {reduce_result(f"Error: {n} left", arguments={"a": 3, "b": 2}).gist for n in (3, 2, 32, 23)}
    assert len(gists) == 4


def test_the_query_gives_no_reason_for_a_failure() -> None:
    result = reduce_result("Error: no page called access denied", arguments={"title": "access denied"})
    assert not result.refused


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ({"command": "ls", "description": "Look"}, {"command": "ls", "description": "Look again"}, True),
        ({"query": "tea", "reason": "first"}, {"query": "tea"}, True),
        ({"order": 7, "thought": "Hm"}, {"order": 7, "thought": "Once more"}, True),
        ({"order": 7, "attempt": 1}, {"order": 7, "attempt": 2}, True),
        ({"task": "sync (attempt 1)"}, {"task": "sync (attempt 2)"}, True),
        ({"project": "web", "description": "A bug"}, {"project": "web", "description": "Another"}, False),
        ({"thought": "One"}, {"thought": "Two"}, False),
        ({"attempt": 1}, {"attempt": 2}, False),
        ({"query": "tea", "page": 1}, {"query": "tea", "page": 2}, False),
        ({"command": "cat attempt 1.txt"}, {"command": "cat attempt 2.txt"}, False),
        ({"job": "a", "max_retries": 1}, {"job": "a", "max_retries": 2}, False),
    ],
    ids=short,
)
def test_the_gist_of_arguments(one: object, other: object, same: bool) -> None:
    assert (reduce_arguments(one).gist == reduce_arguments(other).gist) is same


@pytest.mark.parametrize(
    "value",
    [
        {"status": "success"},
        {"code": 0, "data": {"job": [{"taskState": 1}]}},
        {"progress_pct": 4},
        {"log": "line\n" * 20_000, "job": {"log": "line\n" * 2000, "phase": "x"}, "more": "line\n" * 2000},
        mcp('{"job_status": "x"}'),
        mcp("Job 7\nStatus: busy"),
        "{'when': datetime.date(2026, 1, 1), 'stage': 2}",
        "Job(id=7, state='x')",
        *("Status: whatever", "**Status**: x", "job=7 state=R", "<job><status>3</status></job>"),
        *("| id | status |\n|--|--|\n| 1 | x |", "NAME   READY   STATUS    AGE\nweb    0/1     Init      3s"),
        "id,status\n1,x",
        "2026-01-01T10:00:00 start\n2026-01-01T10:00:05 status=busy",
        "Import job 7\nReturn code: none\nState: busy",
        "任务说明:导出本月的全部订单。\n" * 9 + "状态:未知\n" + "一行日志\n" * 200,
        "line\n" * 900 + "Phase: two",
    ],
    ids=short,
)
def test_a_status(value: object) -> None:
    assert reduce_result(value).status


@pytest.mark.parametrize(
    "value",
    [
        {"statement": "x", "text": "The state of the art"},
        "The status of the bill is unclear, and progress is slow.",
        "def run(job):\n    status = job.poll()\n    return Response(status=200)",
        "line\n" * 900 + "Status: draft\n" + "line\n" * 900,
        {"content": "line\n" * 900 + "Status: draft\n" + "line\n" * 900},
    ],
    ids=short,
)
def test_no_status(value: object) -> None:
    assert not reduce_result(value).status


def test_listings() -> None:
    lists = [["a"], [1], {"hits": {"hits": [{"a": 1}]}}, {"orders": [7], "total": 1}, mcp('["a"]'), "1. a\n2. b"]
    lists += ["[Document(page_content='a')]", [{"text": "a" * 900}] * 90, {"data": {"items": ["a" * 900] * 90}}]
    others = [[], {"results": []}, {"name": "Ann", "tags": ["a"]}, mcp("ok"), "ok", "[INFO] started", {"error": ["a"]}]
    assert [short(each) for each in lists + others if reduce_result(each).listing] == list(map(short, lists))


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Permission denied (publickey).", "refused"),
        ("403 Forbidden", "refused"),
        ('{"error": {"type": "invalid_api_key"}}', "refused"),
        ("An error occurred (AccessDeniedException) when calling GetObject", "refused"),
        ("The command was blocked by policy", "refused"),
        ("The user rejected this call.", "refused"),
        ("Error: customer not found", "missing"),
        ("cat: a.txt: No such file or directory", "missing"),
        ("Repository not found or access denied", "missing"),
        ("403 Forbidden: rate limit exceeded", "pending"),
        ("database is locked", "pending"),
        ("The export is not ready yet", "pending"),
        ("Traceback (most recent call last):\n" + "  a line\n" * 90 + "httpx.ReadTimeout", "pending"),
        ("card declined", ""),
        ("Invalid key 'colour' in the settings", ""),
        ("FAILED test_access_denied - assert 403 == 200", ""),
        ('{"exit_code": 2, "timed_out": false}', ""),
    ],
    ids=short,
)
def test_kinds_of_failure(text: str, kind: str) -> None:
    result = reduce_result(text, failed=True)
    assert " ".join(name for name in ("refused", "missing", "pending") if getattr(result, name)) == kind


def test_a_result_that_was_seen_before_is_read_with_its_own_arguments() -> None:
    text = "No results for tea"
    assert reduce_result(text, arguments={"q": "tea"}).gist != reduce_result(text, arguments={"q": "milk"}).gist
    assert not reduce_result("timeout is 3").pending
    assert reduce_result("timeout is 3", failed=True).pending


def test_huge_values_keep_their_differences() -> None:
    one, other = ({"command": "a", "reason": "\\u00e9", "rows": [letter * 2**20]} for letter in "xy")
    assert reduce_arguments(one).gist != reduce_arguments(other).gist
    assert reduce_result(one).gist != reduce_result(other).gist
    assert reduce_result(one, True).gist != reduce_result(other, True).gist


@pytest.mark.parametrize(
    "occurrence",
    [
        *(f"{label}: kq{{}}-zmwpx" for label in ("REQ", "rid", "Ref", "Reference", "Ray ID", "incident_id")),
        *(f"{label}\uff1akq{{}}-zmwpx" for label in ("请求ID", "日志编号", "追蹤編號", "流水号", "流水號")),
        *("/tmp/tmpkq{}zmwpx.py", "Cell In[{}]", "<ipython-input-{}-zmwpx>"),
    ],
)
def test_a_failure_is_the_same_under_each_kind_of_reference(occurrence):
    one, other = (reduce_result(f"It broke at {occurrence.format(n)}", failed=True) for n in (1, 2))
    assert one.exact != other.exact
    assert one.gist == other.gist


@pytest.mark.parametrize("spell", [str, lambda name: {"table": name}])
def test_a_result_that_comes_again_is_read_with_its_own_call(spell):
    text = "The table cars is locked"
    assert not reduce_result(text, False, spell("cars")).failed
    quoted, unquoted, again = (reduce_result(text, True, spell(name)) for name in ("cars", "pets", "cars"))
    assert quoted == again
    assert quoted.gist != unquoted.gist
    assert quoted.gist == reduce_result("The table pets is locked", True, spell("pets")).gist
