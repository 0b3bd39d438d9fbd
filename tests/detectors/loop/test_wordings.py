"""The rule holds however a tool words its misses, failures and lists."""

# ruff: noqa: RUF001 (full-width punctuation is meant)
import pytest

from spanwatch.detectors.builtin.loop.detector import Loop
from spanwatch.testing import Trace, detect
from tests.detectors.loop.making import PAGE, UUIDS, WORDS, actions, conversation, each, killed_at, run

HTTP_REQUEST = {"gen_ai.operation.name": None, "http.request.method": "POST"}
NO_HIT = [
    ["未找到相关结果"],
    ["No results found."],
    {"matches": [], "lists_checked": ["OFAC", "EU"], "note": PAGE},
    {"code": 0, "data": {"hits": [], "sources": [{"name": "OFAC"}, {"name": "EU"}]}},
    {"total": 0, "facets": [{"name": "city"}, {"name": "year"}]},
    "未找到匹配记录。已核查：\n1. 失信名单\n2. 制裁名单",
    "No results found. Suggestions:\n- Check the spelling\n- Try other words",
    "未命中任何名单。已核查：\n1. 失信名单\n2. 制裁名单",
    [{"match": False}],
    ["Geen resultaten gevonden"],
    "[(0,)]",
    "[TextContent(type='text', text='No results found', annotations=None)]",
    "检索结果：[]",
    "Search results: []",
]


@pytest.mark.parametrize("result", NO_HIT)
def test_screening_names_notifies_and_is_not_killed(result):
    assert actions(run(*each(lambda name: [("search_watchlist", {"name": name}, result)]))) == ["notify", "steer"]


@pytest.mark.parametrize(
    ("tool", "result"),
    [
        ("搜索", '检索结果：["差旅办法", "报销流程"]'),
        ("查找订单", {"code": 0, "data": {"list": [{"id": 1}, {"id": 2}]}}),
        ("buscar_pedidos", ["pedido 4"]),
    ],
)
def test_the_same_search_is_stuck(tool, result):
    assert killed_at(run(*[(tool, {"q": "x"}, result)] * 20)) == 16


@pytest.mark.parametrize(
    ("tool", "result"),
    [
        ("查询进度", ["第一步", "第二步"]),
        ("fetch", {"success": False, "status": "PROCESSING"}),
        ("fetch", {"success": False, "message": "订单处理中，请勿重复提交"}),
        ("fetch", {"success": False, "msg": "等待用户扫码"}),
        ("fetch", {"error": "authorization_pending"}),
        ("fetch", {"error": "Index rebuilding", "retryable": True}),
        ("fetch", "Error: the resource is being provisioned"),
        ("fetch", "错误：模型正在加载"),
        ("fetch", "错误：用户支付中，需要输入密码"),
    ],
)
def test_watching_a_job_is_not_killed(tool, result):
    assert killed_at(run(*[(tool, {"id": 7}, result)] * 25)) is None


@pytest.mark.parametrize(
    "failure",
    [
        "提交失败（第{n}次尝试）：格式不正确",
        "错误：地址无效，耗时{n}毫秒",
        "错误：地址无效（2027年1月4日 20时{n}分05秒）",
        "错误：地址无效，已用时{n}分30秒",
        "Error: 주소가 잘못되었습니다 (20시 {n}분 5초)",
        "下单失败：地址无效（请求ID：{id}）",
        "Error: invalid address. Reference: {id}",
        "Error: invalid address (req_{id})",
        "{{'ok': False, 'error': 'invalid_channel', 'req': '{id}'}}",
        '{{"code": 400, "msg": "地址无效", "log_id": {n}}}',
        '{{"code": 400, "msg": "地址无效", "流水号": "{id}", "时间": "10:{n}"}}',
        '{{"error": {{"message": "invalid address"}}, "x-request-id": "{id}"}}',
        'Traceback (most recent call last):\n  File "/tmp/tmp{id:.8}.py", line 9\nNameError: x',
        "Traceback (most recent call last):\n  Cell In[{n}], line 9\nNameError: x",
    ],
)
def test_one_failure_is_stuck_whatever_marks_each_time(failure):
    turns = [("order", {"item": 1}, failure.format(n=n + 1, id=UUIDS[n])) for n in range(20)]
    assert killed_at(run(*turns)) == 16


def test_a_failure_with_a_new_id_each_time_notifies_and_says_what_differed():
    findings = detect(Loop, run(*[("work", {}, f"Error: job {id_} is corrupt") for id_ in UUIDS[:200]]))
    assert [finding.action for finding in findings] == ["notify", "steer"]
    assert "only ids, times or the like changed" in findings[0].summary


def test_an_error_code_that_says_not_yet_is_a_wait():
    assert actions(run(*[("download", {"id": 7}, {"code": 40901, "msg": "报表尚未生成完毕"})] * 25)) == []


@pytest.mark.parametrize(
    ("turns", "request_number"),
    [
        ([("read", {"path": name}, name + PAGE) for name in "ab"] * 10, 19),
        ([("read", {"path": name}, name + PAGE) for name in "abc"] * 7, 21),
    ],
)
def test_a_loop_shows_when_each_request_is_a_trace_under_an_http_span(turns, request_number):
    killed = []
    for number, model in enumerate(conversation(turns).spans, 1):
        request = Trace().model(attributes=model.attributes).end(attributes=HTTP_REQUEST)
        killed += [number] * ("kill" in actions(request))
    assert killed[0] == request_number


def test_a_retrieval_that_stays_empty_is_stuck():
    trace = Trace()
    attributes = {"gen_ai.operation.name": "retrieval", "gen_ai.retrieval.query.text": "kettle"}
    for _ in range(20):
        trace.model().span("retrieve", attributes | {"gen_ai.retrieval.documents": "[]"})
    assert killed_at(trace, "retrieve") == 16


def test_a_circle_of_handoffs_notifies_though_each_has_a_new_note():
    pairs = zip(["billing", "shipping"] * 6, WORDS, strict=True)
    turns = [(f"transfer_to_{to}", {"reason": word}, f"Successfully transferred to {to}") for to, word in pairs]
    assert actions(run(*turns)) == ["notify", "steer"]


def test_refusals_are_counted_across_tools():
    turns = [(("read", "list", "stat")[n % 3], {"path": word}, "Permission denied") for n, word in enumerate(WORDS)]
    assert actions(run(*turns[:4])) == ["notify", "steer"]
