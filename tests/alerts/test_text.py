import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spanwatch.alerts.text import _clean, clean
from tests.alerts.bench import Bench

TAIL = "Ab3dEf6hIj9lMn2pQr5tUv8x"


@pytest.mark.parametrize(
    "text",
    [
        *(prefix + TAIL for prefix in ("sk-", "sk-proj-", "sk-ant-api03-", "sk_live_", "ghp_", "github_pat_", "hf_")),
        *(prefix + TAIL for prefix in ("xoxb-1-", "AIza", "whsec_", "Bearer ", "api_key=", "PASSWORD: ", "token='")),
        f"lookup_sk-{TAIL}",
        f"sk-{TAIL.lower().translate(str.maketrans('369258', 'cgkosw'))}",
        f"sk-\x00{TAIL}",
        f'{{"secret": "{TAIL}"}}',
        f"eyJhbGciOiJIUzI1NiJ9.{TAIL}.{TAIL}",
        f"postgres://app:{TAIL}@db/orders",
        f"https://hooks.slack.com/services/T0/B0/{TAIL}",
        f"-----BEGIN RSA PRIVATE KEY-----\n{TAIL}",
        f"{TAIL}@mail.example.com",
        f"{TAIL}%40example.com",
        f"{TAIL}@müller.рф",
        "AKIAAB3DEF6HIJ9LMN2P",
    ],
)
def test_keys_and_addresses_are_masked_even_where_the_text_is_cut(text):
    for before in ("", "call to ", "x " * 92):
        assert not re.search("ab.def", clean(f"{before}{text} failed"), re.IGNORECASE)


@pytest.mark.parametrize(
    "text",
    [
        "task-management-assistant-v2 and risk-assessment-agent-2024",
        "sk-planner-agent-for-support",
        "claude-3-5-sonnet@20240620 hit max_tokens=128000",
        "hf_summarize_long_documents ran out of tokens: 1200000",
        "get_token: returned nothing, in 4bf92f3577b34da6a3ce929d0e0e4736",
        "größe 検索 👩‍💻",
    ],
)
def test_ordinary_names_are_left_alone(text):
    assert clean(text) == text


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=())), st.integers(1, 50))
def test_any_text_becomes_one_short_line_without_controls(text, limit):
    result = clean(text, limit)
    assert len(result.encode().decode()) <= limit
    assert not re.search("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]", result)


def test_masks_reach_messages_and_history():
    bench = Bench(mask=[r"CUST-\d+", "x*"])
    text = f"CUST-42 ann@example.com sk-{TAIL}"
    fields = dict.fromkeys(("agent", "subject", "summary", "advice", "tool"), text)
    bench.kill(id="a", **fields, evidence={text: text}, dimensions={text: text})
    assert not re.search(f"CUST|ann@|ample|{TAIL}", repr([bench.messages, bench.incidents, bench.disk]))
    assert Bench(mask=[r"CUST-\d+"]).alerts.clean(text) == "[masked] [email] [secret]"


def test_the_words_that_the_kills_of_one_order_share_are_masked_once():
    bench, before = Bench(), _clean.cache_info().misses
    for run in range(500):
        bench.kill(run, detector="operator", summary="Stopped by ann: a bad release.", dimensions={"user": f"u{run}"})
    assert 500 <= _clean.cache_info().misses - before < 520
