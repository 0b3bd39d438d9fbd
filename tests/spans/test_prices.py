import tomllib
from datetime import UTC, datetime

import pytest
from genai_prices import Usage
from genai_prices.data import providers
from pydantic import ValidationError

from spanwatch.prices import Prices, PriceSettings
from spanwatch.spans.step import Step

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
