"""What a call cost, from the user's own prices, the span itself, or the genai-prices catalogue, in that order."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Self

from msgspec import Struct
from pydantic import BeforeValidator, Field, NonNegativeFloat, model_validator

from spanwatch.section import Section
from spanwatch.spans.patterns import fits
from spanwatch.spans.step import Step
from spanwatch.spans.values import Memo

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# No price changes within such a period: they change by date, or at off-peak hours.
_PERIOD = 900
_MAX_TIME = 2**34
# A model that runs on the user's own machines does not cost what its maker's API does.
_SELF_HOSTED = {"ollama", "ollama_chat", "vllm", "hosted_vllm", "llamacpp", "llama.cpp", "lmstudio", "lm_studio", "tgi"}
_PROVIDERS = {"gcp": "google", "vertex_ai": "google", "gemini": "google", "az": "azure", "x_ai": "x-ai", "xai": "x-ai"}
_PROVIDERS |= {"bedrock": "aws", "amazon-bedrock": "aws", "amazon_bedrock": "aws", "mistral_ai": "mistral"}
_DATED = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")


class Rate(Section):
    """US dollars for a million tokens. Cache tokens cost as much as other input unless stated."""

    input: NonNegativeFloat
    output: NonNegativeFloat = 0.0
    cache_read: NonNegativeFloat | None = None
    cache_write: NonNegativeFloat | None = None

    @model_validator(mode="after")
    def _output_is_not_free_by_accident(self) -> Self:
        if self.input and "output" not in self.model_fields_set:
            raise ValueError("give `output` too: 0 for an embedding model")
        return self


class Tier(Rate):
    above: int = Field(ge=0)  # input tokens; the whole of a longer call is charged at this rate


class ModelPrice(Rate):
    since: date | None = None
    tiers: list[Tier] = []


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


class PriceSettings(Section):
    """Names may hold `*`. A model has one price, or a list of them with dates."""

    models: dict[str, Annotated[list[ModelPrice], BeforeValidator(_as_list)]] = {}
    tools: dict[str, NonNegativeFloat] = {}  # US dollars a call


class _Rates(Struct, order=True):
    """Dollars a token, for calls with more input than `above`."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    request: float


class _Tariff(Struct):
    tiers: list[_Rates]  # highest first
    own: bool


class Prices:
    def __init__(self, settings: PriceSettings | None = None) -> None:
        # Loading takes most of a second, which must not fall on the first span.
        from genai_prices.data_snapshot import get_snapshot

        self._settings = settings or PriceSettings()
        self._providers = get_snapshot().providers
        self._models: Memo[tuple[str, str], ModelInfo | None] = Memo(lambda key: self._find(*key))
        self._tariffs: Memo[tuple[str, str, float], _Tariff | None] = Memo(lambda key: self._tariff(*key))
        self._tools: Memo[str, float | None] = Memo(lambda name: _match(self._settings.tools, [name]))

    def cost(self, step: Step) -> float | None:
        """US dollars, or None if unknown. A stated zero means that the instrumentor had no price."""
        if step.kind == "tool" or step.kind == "retrieval":
            price = None if step.paused else self._tools[step.name]
            return (step.cost_usd or None) if price is None else price
        tariff = self._tariffs[step.provider, step.model or step.name, step.start // _PERIOD]
        sent, received = step.input_tokens, step.output_tokens
        if tariff is None or (sent is None and received is None) or (step.cost_usd and not tariff.own):
            return step.cost_usd or None
        sent = sent or 0
        for rates in tariff.tiers:
            if sent > rates.above:
                read, written = step.cached_input_tokens, step.cache_write_tokens
                return (
                    (sent - read - written) * rates.input
                    + (read * rates.cache_read + written * rates.cache_write)
                    + ((received or 0) * rates.output + rates.request)
                )
        return None

    def knows(self, step: Step) -> bool:
        """Whether there is a price for this step's model."""
        return self._tariffs[step.provider, step.model or step.name, step.start // _PERIOD] is not None

    def _tariff(self, provider: str, model: str, period: float) -> _Tariff | None:
        when = datetime.fromtimestamp(min(max(period * _PERIOD, 0), _MAX_TIME), UTC)
        names = [model, _DATED.sub("", model)]
        names = [*(f"{provider}/{name}" for name in names), *names, *(name.rpartition("/")[2] for name in names)]
        begun = [own for own in _match(self._settings.models, names) or () if (own.since or date.min) <= when.date()]
        if begun:
            own = max(begun, key=lambda own: own.since or date.min)
            tiers = [_own_rates(-1, own), *(_own_rates(tier.above, tier) for tier in own.tiers)]
            return _Tariff(sorted(tiers, reverse=True), own=True)
        listed = self._models[provider.lower(), model.lower()]
        tiers = _listed_rates(vars(listed.get_prices(when))) if listed else []
        return _Tariff(tiers, own=False) if tiers else None

    def _find(self, provider_name: str, model: str) -> "ModelInfo | None":
        from genai_prices.data_snapshot import find_provider_by_id

        for hint, name in _spellings(provider_name, model):
            if hint in _SELF_HOSTED:
                return None
            if hint:
                providers = [find_provider_by_id(self._providers, _PROVIDERS.get(hint, hint))]
            else:
                providers = [one for one in self._providers if one.model_match and one.model_match.is_match(name)]
            for provider in filter(None, providers):
                if found := provider.find_model(name, all_providers=self._providers):
                    return found
        return None


def _spellings(provider: str, model: str) -> Iterator[tuple[str, str]]:
    """Providers and names to try. Frameworks name themselves as the provider, and put the real one in the model."""
    prefix, _, rest = model.partition("/")
    if prefix in _SELF_HOSTED:
        yield prefix, rest
    for hint in filter(None, (provider, provider.partition(".")[0])):
        yield hint, model
    if rest:
        yield prefix, rest
    bare = model.rpartition("/")[2]
    if re.match(r"([a-z-]+\.)?(anthropic|amazon|meta|mistral|cohere|deepseek|openai|qwen)\.", bare):
        yield "aws", bare
    yield "", bare
    yield "", bare.partition(":")[2] if bare.startswith(("openai:", "anthropic:")) else _DATED.sub("", bare)


def _match(table: dict[str, Any], names: list[str]) -> Any:
    """The entry for the first of the names. An exact entry beats a pattern, and a longer pattern a shorter one."""
    entries = {pattern.lower(): value for pattern, value in table.items()}
    lowered = [name.lower() for name in names]
    patterns = sorted(entries, key=len, reverse=True)
    exact = (name for name in lowered if name in entries)
    loose = (pattern for pattern in patterns if any(fits(name, pattern) for name in lowered))
    return entries.get(next(exact, None) or next(loose, ""))


def _rates(above: int, rate: Callable[[str], float | None], request: float = 0.0) -> _Rates:
    base = rate("input") or 0.0
    read, write = (base if (price := rate(name)) is None else price for name in ("cache_read", "cache_write"))
    return _Rates(above, base / 1e6, (rate("output") or 0.0) / 1e6, read / 1e6, write / 1e6, request)


def _own_rates(above: int, rate: Rate) -> _Rates:
    return _rates(above, partial(getattr, rate))


def _listed_rates(prices: dict[str, Any]) -> list[_Rates]:
    def rate(above: int, name: str) -> float | None:
        price: Any = prices.get(f"{name}_mtok")
        if hasattr(price, "tiers"):
            price = next((tier.price for tier in reversed(price.tiers) if tier.start <= above), price.base)
        return None if price is None else float(price)

    if prices.get("input_mtok") is None and prices.get("output_mtok") is None:
        return []
    starts = {-1} | {tier.start for price in prices.values() for tier in getattr(price, "tiers", ())}
    request = float(prices.get("requests_kcount") or 0) / 1000
    return [_rates(above, partial(rate, above), request) for above in sorted(starts, reverse=True)]
