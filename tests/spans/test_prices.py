import json
import tomllib
from datetime import UTC, datetime

import pytest
from genai_prices import Usage
from genai_prices.data import providers
from pydantic import ValidationError

from spanwatch.prices import Prices, PriceSettings, china
from spanwatch.protocol.step import Step
from tests.spans.otlp import CHAT, step_of

NOON = datetime(2026, 9, 1, 12, tzinfo=UTC)
LISTED = Prices()


def call(name, sent=1_000_000, received=0, *, kind="model", when=NOON, **fields):
    time = when.timestamp()
    return Step("t", "s", "", "a", kind, name, time, time, time, input_tokens=sent, output_tokens=received, **fields)


def priced(text):
    return Prices(PriceSettings.model_validate(tomllib.loads(text)))


@pytest.mark.parametrize(
    "provider",
    [p for p in providers if p.id in ("openai", "anthropic", "google", "deepseek", "x-ai")],
    ids=lambda p: p.id,
)
def test_cached_rates_agree_with_the_catalogue_for_every_tier_and_date(provider):
    compared = 0
    for model in provider.models:
        for when in (NOON, NOON.replace(hour=2), NOON.replace(year=2025, month=1), NOON.replace(year=2027)):
            for sent in (3000, 200_000, 200_001, 900_000):
                step = call(model.id, sent, 500, when=when, provider=provider.id)
                step.cached_input_tokens, step.cache_write_tokens = 1000, 700
                if provider.find_model(model.id.lower()) is model and (cost := LISTED.cost(step)) is not None:
                    usage = Usage(input_tokens=sent, output_tokens=500, cache_read_tokens=1000, cache_write_tokens=700)
                    listed = model.calc_price(usage, provider, genai_request_timestamp=when)
                    assert cost == pytest.approx(float(listed.total_price)), model.id
                    compared += 1
    assert compared > 30


@pytest.mark.parametrize(
    ("provider", "model", "usd"),
    [
        ("", "gpt-4o-2024-08-06", 2.5),
        ("strands-agents", "GPT-4o", 2.5),
        ("gcp.vertex.agent", "openai/gpt-4o", 2.5),
        ("openai.chat", "gpt-4o", 2.5),
        ("az.ai.openai", "gpt-4o", 2.5),
        ("", "openai:gpt-4o", 2.5),
        ("gcp.gen_ai", "models/gemini-2.5-flash", 0.3),
        ("x_ai", "grok-3", 3),
        ("openai", "claude-3-haiku-20240307", 0.25),
        ("", "bedrock/us.anthropic.claude-3-haiku-20240307-v1:0", 0.25),
        ("ollama", "deepseek-r1", None),
        ("", "ollama_chat/deepseek-r1", None),
        ("vllm", "in-house-32b", None),
    ],
)
def test_names_as_frameworks_write_them(provider, model, usd):
    assert LISTED.cost(call(model, provider=provider)) == pytest.approx(usd)


def test_stated_costs():
    assert LISTED.cost(call("gpt-4o", cost_usd=7.0)) == LISTED.cost(call("mine", None, None, cost_usd=7.0)) == 7
    assert LISTED.cost(call("gpt-4o", cost_usd=0.0)) == pytest.approx(2.5)
    assert LISTED.cost(call("mine", cost_usd=0.0)) is None
    assert LISTED.cost(call("gpt-4o", None, None)) is None


def test_usage_on_an_agent_is_priced_by_the_model_that_it_names():
    assert LISTED.cost(call("support", kind="agent", model="gpt-4o")) == pytest.approx(2.5)


def test_own_prices_beat_the_span_and_the_catalogue():
    prices = priced("""
        [models]
        "gpt-4o" = {input = 1, output = 2, cache_read = 0}
        "llama*" = {input = 0}
        "llama-big*" = {input = 4, output = 0, tiers = [{above = 100, input = 8, output = 0}]}
        "gpt-4.1" = [{since = 2026-01-01, input = 5, output = 0}, {since = 2026-06-01, input = 6, output = 0}]
    """)
    assert prices.cost(
        call("openai/gpt-4o-2024-08-06", 10**6, 10**6, cached_input_tokens=500_000, cost_usd=9.0)
    ) == pytest.approx(2.5)
    assert prices.cost(call("llama3", provider="ollama")) == 0
    assert [prices.cost(call("llama-big", sent)) * 1e6 for sent in (100, 101)] == pytest.approx([400, 808])
    dates = [NOON.replace(year=2025), NOON.replace(month=2), NOON]
    assert [prices.cost(call("gpt-4.1", when=when)) for when in dates] == pytest.approx([2, 5, 6])


def test_paid_tools():
    prices = priced('tools = {"web_*" = 0.01}')
    assert prices.cost(call("web_search", kind="tool")) == 0.01
    assert prices.cost(call("web_search", kind="tool", paused=True)) is None
    assert prices.cost(call("gpt-4o", kind="tool")) is None
    assert prices.cost(call("ocr", kind="tool", cost_usd=0.2)) == 0.2


@pytest.mark.parametrize("price", ["{input = -1}", "{input = nan}", "{imput = 1}", "{output = 1}", "{input = 1}", "3"])
def test_bad_prices_are_refused(price):
    with pytest.raises(ValidationError):
        priced(f"models.x = {price}")


@pytest.mark.parametrize(
    ("server", "provider", "model", "seller", "listed_as"),
    [
        ("dashscope.aliyuncs.com", "openai", "qwen-plus", "alibaba-cn", "qwen-plus"),
        ("dashscope-intl.aliyuncs.com", "openai", "qwen-plus-latest", "alibaba", "qwen-plus"),
        ("", "dashscope", "qwen3-32b", "alibaba-cn", "qwen3-32b"),
        ("", "", "dashscope/qwen-max-2025-01-25", "alibaba-cn", "qwen-max"),
        ("", "openai", "qwen-turbo", "alibaba-cn", "qwen-turbo"),
        ("ark.cn-beijing.volces.com", "openai", "doubao-seed-1-6-250615", "volcengine", "doubao-seed-1-6-251015"),
        ("", "", "Doubao-1.5-pro-32k-250115", "volcengine", "doubao-1-5-pro-32k"),
        ("qianfan.baidubce.com", "openai", "ernie-4.5-turbo-128k", "baidu", "ernie-4-5-turbo-128k"),
        ("api.hunyuan.cloud.tencent.com", "openai", "hunyuan-turbos-latest", "tencent-tokenhub", "hunyuan-turbos"),
        ("open.bigmodel.cn", "openai", "glm-4.6", "zhipuai", "glm-4-6"),
        ("api.siliconflow.cn", "openai", "deepseek-ai/DeepSeek-V3", "siliconflow-cn", "deepseek-v3"),
        ("", "siliconflow", "Pro/deepseek-ai/DeepSeek-R1", "siliconflow-cn", "pro/deepseek-r1"),
    ],
)
def test_chinese_sellers_have_their_own_prices(server, provider, model, seller, listed_as):
    listed = china._catalogue()[seller][listed_as]
    cost = LISTED.cost(call(model, 1000, 1000, server=server, provider=provider))
    assert cost == pytest.approx((listed["input"] + listed["output"]) / 1000)


@pytest.mark.parametrize(
    ("server", "provider", "model"),
    [
        ("", "openai", "Qwen/Qwen3-32B"),
        ("self-hosted", "openai", "qwen-plus"),
        ("", "ollama", "glm-4.6"),
        ("ark.cn-beijing.volces.com", "openai", "ep-20260101-abcde"),
    ],
)
def test_the_second_catalogue_leaves_ones_own_models_unpriced(server, provider, model):
    assert LISTED.cost(call(model, server=server, provider=provider)) is None


def test_every_entry_of_the_second_catalogue_is_a_price():
    assert all(china.price(seller, name).input for seller, listed in china._catalogue().items() for name in listed)


def test_own_prices_may_be_in_yuan():
    prices = priced("""
        per_usd = { CNY = 8 }
        tools = { search = { price = 0.04, currency = "CNY" }, fetch = 0.5 }
        [models.qwen-plus]
        currency = "cny"
        input = 0.8
        output = 2
        tiers = [{ above = 128000, input = 2.4, output = 20 }]
    """)
    assert prices.cost(call("qwen-plus", 100_000, 1_000_000)) == pytest.approx(0.26)
    assert prices.cost(call("qwen-plus")) == pytest.approx(0.3)
    assert [prices.cost(call(name, kind="tool")) for name in ("search", "fetch")] == [0.005, 0.5]


def test_a_currency_needs_its_rate():
    with pytest.raises(ValidationError, match="give the rate of CNY"):
        priced('models.a = { input = 1, output = 1, currency = "CNY" }')
    with pytest.raises(ValidationError, match="what one dollar buys"):
        priced("per_usd = { CNY = 0.14 }")


def cost_of(model: str, sent: int, received: int, more: dict) -> float | None:
    counts = {"gen_ai.usage.input_tokens": sent, "gen_ai.usage.output_tokens": received}
    return LISTED.cost(step_of(CHAT | {"gen_ai.request.model": model} | counts | more))


@pytest.mark.parametrize(
    "names",
    [
        ("gen_ai.usage.audio.input_tokens", "gen_ai.usage.audio.output_tokens"),
        ("gen_ai.usage.input_audio_tokens", "gen_ai.usage.output_audio_tokens"),
        ("gen_ai.usage.details.input_audio_tokens", "gen_ai.usage.details.output_audio_tokens"),
        ("llm.token_count.prompt_details.audio", "llm.token_count.completion_details.audio"),
    ],
)
def test_audio_has_its_own_rate(names):
    assert cost_of("gpt-realtime", 2400, 1050, dict(zip(names, (2000, 900), strict=True))) == pytest.approx(0.1256)


@pytest.mark.parametrize(
    "usage",
    [
        {"input": 400, "input_audio": 2000, "output": 150, "output_audio": 900},
        {"prompt_tokens": 2400, "prompt_tokens_details": {"audio_tokens": 2000}}
        | {"completion_tokens": 1050, "completion_tokens_details": {"audio_tokens": 900}},
    ],
)
def test_audio_is_found_in_a_usage_object(usage):
    attributes = {"gen_ai.request.model": "gpt-realtime", "langfuse.observation.usage_details": json.dumps(usage)}
    assert LISTED.cost(step_of(CHAT | attributes)) == pytest.approx(0.1256)


@pytest.mark.parametrize("cached_audio", [{}, {"gen_ai.usage.audio.cache_read.input_tokens": 1100}])
def test_cached_audio_is_cheap_whether_or_not_the_span_tells_it_apart(cached_audio):
    more = {"gen_ai.usage.audio.input_tokens": 2000, "gen_ai.usage.cache_read.input_tokens": 1500} | cached_audio
    assert cost_of("gpt-realtime", 2400, 0, more) == pytest.approx((1500 * 0.4 + 900 * 32) / 1e6)


def test_images_have_their_own_rate_and_no_part_exceeds_its_whole():
    for stated in (1290, 99_999):
        cost = cost_of("gemini-2.5-flash-image", 0, 1290, {"gen_ai.usage.image.output_tokens": stated})
        assert cost == pytest.approx(0.0387)


@pytest.mark.parametrize(
    ("model", "more", "times"),
    [
        ("gpt-5", {"openai.response.service_tier": "priority"}, 2),
        ("gpt-5", {"openai.response.service_tier": "default", "openai.request.service_tier": "priority"}, 1),
        ("gpt-5", {"output.value": '{"object": "response", "service_tier": "flex"}'}, 0.5),
        ("gpt-5", {"service_tier": "unheard-of"}, 1),
        ("claude-opus-5", {"speed": "fast"}, 2),
    ],
)
def test_a_service_tier_changes_the_rates(model, more, times):
    assert cost_of(model, 1000, 100, more) == pytest.approx(times * cost_of(model, 1000, 100, {}))


@pytest.mark.parametrize(
    "searches",
    [
        {"gen_ai.usage.server_tool_use.web_search_requests": 3},
        {"output.value": json.dumps({"usage": {"server_tool_use": {"web_search_requests": 3}}})},
        {"output.value": json.dumps({"output": [{"type": "web_search_call"}] * 3}), "llm.finish_reason": "stop"},
    ],
)
def test_the_providers_searches_are_charged(searches):
    assert cost_of("claude-opus-5", 1000, 0, searches) == pytest.approx(0.035)


def test_every_listed_model_can_be_priced_at_any_tier():
    for provider in providers:
        for model in (model for model in provider.models if model.price_variants):
            step = call(model.id, provider=provider.id, service_tier="priority", units={"web_searches": 1})
            assert (LISTED.cost(step) or 0) >= 0
