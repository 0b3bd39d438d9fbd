"""What a call cost, from the user's own prices, the span itself, or the catalogues, in that order."""

import re
from collections.abc import Iterator
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from spanwatch.content.values import Memo
from spanwatch.prices import china
from spanwatch.prices.settings import ModelPrice, PriceSettings, Rate
from spanwatch.protocol.step import SELF_HOSTED, Step
from spanwatch.spans.patterns import fits, has_open_weights

__all__ = ["PriceRatios", "PriceSettings", "Prices"]

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

# No price changes within such a period: they change by date, or at off-peak hours.
_PERIOD = 900
_LATEST = datetime.fromtimestamp(2**34, UTC)
# A model that runs on the user's own machines does not cost what its maker's API does.
_SELF_HOSTED = {"ollama", "ollama_chat", "vllm", "hosted_vllm", "llamacpp", "llama.cpp", "lmstudio", "lm_studio", "tgi"}
_SELF_HOSTED |= {SELF_HOSTED}
# As multiples of the usual price, by which Claude Code charges them.
_UNLISTED_TIERS = {("claude-opus-4-6", "fast"): 6, ("claude-opus-4-7", "fast"): 6}
_ON_HUBS = ("qwen", "baidu", "tencent", "stepfun-ai", "xiaomimimo")
_PROVIDERS = {"gcp": "google", "vertex_ai": "google", "gemini": "google", "az": "azure", "x_ai": "x-ai", "xai": "x-ai"}
_PROVIDERS |= {"bedrock": "aws", "amazon-bedrock": "aws", "amazon_bedrock": "aws", "mistral_ai": "mistral"}
_PROVIDERS |= {"bedrock_converse": "aws", "amazon": "aws"}
_BEDROCK_VENDORS = (
    *("anthropic", "amazon", "meta", "mistral", "cohere", "deepseek", "openai", "qwen"),
    *("google", "minimax", "moonshotai", "nvidia", "writer", "xai", "zai"),
)
_BEDROCK_NAME = re.compile(rf"([a-z-]+\.)?({'|'.join(_BEDROCK_VENDORS)})\.").match
_BEDROCK_VERSION = re.compile(r"-v?\d+:\d+$").search
_DATED = re.compile(r"[-@]\d{4}-?\d\d-?\d\d$")


class PriceRatios(Struct, array_like=True, frozen=True, gc=False):
    """What a model's other tokens cost, as multiples of a plain input token."""

    output: float
    cache_read: float
    cache_write: float


class _Rates(Struct):
    """Dollars a token, for calls with more input than `above`."""

    above: int
    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float
    request: float
    surcharges: dict[str, float]  # for each of a Step's `units`, beyond what it has cost as a plain token


class _Tariff(Struct):
    tiers: list[_Rates]  # highest first
    own: bool


class Prices:
    def __init__(self, settings: PriceSettings | None = None) -> None:
        # Loading takes most of a second, which must not fall on the first span.
        from genai_prices.data_snapshot import get_snapshot

        self._settings = settings or PriceSettings()
        self._providers = get_snapshot().providers
        self._models: Memo[tuple[str, str, str], ModelInfo | None] = Memo(lambda key: self._find(*key))
        self._tariffs: Memo[tuple[str, str, str, str, float], _Tariff | None] = Memo(lambda key: self._tariff(*key))
        self._tools: Memo[str, float | None] = Memo(self._tool)

    def cost(self, step: Step) -> float | None:
        """US dollars, or None if unknown. A stated zero means that the instrumentor had no price."""
        if step.kind == "tool" or step.kind == "retrieval":
            price = None if step.paused else self._tools[step.name]
            return (step.cost_usd or None) if price is None else price
        model = step.model or step.name
        tariff = self._tariffs[step.server, step.provider, model, step.service_tier, step.start // _PERIOD]
        sent, received = step.input_tokens, step.output_tokens
        if tariff is None or (step.cost_usd and not tariff.own):
            return step.cost_usd or None
        if sent is None and received is None:
            return step.cost_usd or (0.0 if step.paused else None)  # a call that was cut short has no counts to miss
        sent = sent or 0
        # A running sum may hold several short calls.
        for rates in tariff.tiers[-1:] if step.running_sum else tariff.tiers:
            if sent > rates.above:
                read, written = step.cached_input_tokens, step.cache_write_tokens
                more = sum(rates.surcharges.get(unit, 0) * n for unit, n in step.units.items()) if step.units else 0.0
                return (
                    (sent - read - written) * rates.input
                    + (read * rates.cache_read + written * rates.cache_write)
                    + step.cache_write_1h_tokens * (rates.cache_write_1h - rates.cache_write)
                    + ((received or 0) * rates.output + rates.request + more)
                )
        return None

    def ratios(self, step: Step) -> PriceRatios | None:
        """Those of this step's model, if its input has a price."""
        model = step.model or step.name
        tariff = self._tariffs[step.server, step.provider, model, step.service_tier, step.start // _PERIOD]
        if tariff is None or not (rates := tariff.tiers[-1]).input:
            return None
        return PriceRatios(rates.output / rates.input, rates.cache_read / rates.input, rates.cache_write / rates.input)

    def _tool(self, name: str) -> float | None:
        own = _match(self._settings.tools, [name])
        return own.price / self._settings.dollar(own.currency) if own else None

    def _tariff(self, server: str, provider: str, model: str, service_tier: str, period: float) -> _Tariff | None:
        when = datetime.fromtimestamp(min(max(period * _PERIOD, 0), _LATEST.timestamp()), UTC)
        names = [model, _DATED.sub("", model)]
        seller = self._seller(server)
        qualified = [f"{prefix}/{name}" for prefix in (seller, provider) if prefix for name in names]
        names = [*qualified, *names, *(name.rpartition("/")[2] for name in names)]
        begun = [own for own in _match(self._settings.models, names) or () if (own.since or date.min) <= when.date()]
        if begun:
            own = max(begun, key=lambda own: own.since or date.min)
            return _Tariff(_stated_rates(own, self._settings.dollar(own.currency)), own=True)
        if model.endswith(":free"):  # OpenRouter's mark
            return _Tariff(_listed_rates({}), own=False)
        provider, model = provider.lower(), model.lower()
        prefix = model.rpartition("/")[0].partition("/")[0]
        if not _SELF_HOSTED.isdisjoint((seller or provider, prefix)):
            return None
        # "Qwen/Qwen3-32B" names its maker, where "dashscope/qwen3-32b" names a seller.
        in_china = "" if seller else china.seller_of(server, provider, "" if prefix in _ON_HUBS else prefix)
        second = china.price(in_china, model)
        if not second and (listed := self._models[seller, provider, model]):
            tiers = _listed_rates(_prices_of(listed, when, service_tier))
            return _Tariff(tiers, own=False) if tiers else None
        if not second and (in_china or not has_open_weights(model)):
            second = china.price(china.maker_of(model), model)
        return _Tariff(_stated_rates(second), own=False) if second else None

    def _seller(self, server: str) -> str:
        """The provider that a server belongs to, or ""."""
        if server in ("", SELF_HOSTED):
            return server
        return next((one.id for one in self._providers if re.match(one.api_pattern, f"https://{server}/")), "")

    def _find(self, seller: str, provider_name: str, model: str) -> "ModelInfo | None":
        from genai_prices.data_snapshot import find_provider_by_id

        for hint, name in _spellings(seller or provider_name, model):
            if hint:
                providers = [find_provider_by_id(self._providers, _PROVIDERS.get(hint, hint))]
            else:
                providers = [one for one in self._providers if one.model_match and one.model_match.is_match(name)]
            for provider in filter(None, providers):
                found = provider.find_model(name, all_providers=self._providers)
                # What its maker gives away, and so lists with no price of any kind, may cost money elsewhere.
                if found and (hint or any(price is not None for price in vars(found.get_prices(_LATEST)).values())):
                    return found
        return None


def _spellings(provider: str, model: str) -> Iterator[tuple[str, str]]:
    """Providers and names to try. Frameworks name themselves as the provider, and put the real one in the model."""
    prefix, _, rest = model.partition("/")
    hints = list(filter(None, (provider, provider.partition(".")[0])))
    if _BEDROCK_VERSION(model) or any(_PROVIDERS.get(hint, hint) == "aws" for hint in hints):
        yield "aws", model
        # Some instrumentors take the vendor off the name.
        yield from (("aws", f"{vendor}.{model}") for vendor in _BEDROCK_VENDORS)
    for hint in hints:
        yield hint, model
    if rest:
        yield prefix, rest
    bare = model.rpartition("/")[2]
    if _BEDROCK_NAME(bare):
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


def _rates(above: int, prices: dict[str, float], request: float, search: float) -> _Rates:
    """`prices` has the dollars for a million tokens of each kind that has a price of its own."""
    each = {name: price / 1e6 for name, price in prices.items()}.get
    base, output = each("input", 0.0), each("output", 0.0)
    read, write = each("cache_read", base), each("cache_write", base)
    surcharges = {"web_searches": search}
    for medium in ("audio", "image"):
        sent = each(f"input_{medium}", base)
        cached = each(f"cache_{medium}_read", sent * read / base if base else sent)
        surcharges[f"input_{medium}_tokens"] = sent - base
        surcharges[f"cached_{medium}_tokens"] = (cached - read) - (sent - base)  # they are also among the input's
        surcharges[f"output_{medium}_tokens"] = each(f"output_{medium}", output) - output
    return _Rates(above, base, output, read, write, each("cache_write_1h", write), request, surcharges)


def _stated_rates(price: ModelPrice, dollar: float = 1.0) -> list[_Rates]:
    tiers, rates = {-1: price, **{tier.above: tier for tier in price.tiers}}, []
    for above in sorted(tiers, reverse=True):
        stated = tiers[above].model_dump(include=set(Rate.model_fields), exclude_none=True)
        in_dollars = {name: value / dollar for name, value in stated.items()}
        rates.append(_rates(above, in_dollars, 0.0, (price.web_search or 0.0) / dollar))
    return rates


def _prices_of(model: "ModelInfo", when: datetime, service_tier: str) -> dict[str, Any]:
    """The catalogue dates a service tier from the day that it was first looked up, so it holds for earlier calls."""
    context = dict.fromkeys(("service_tier", "speed", "processing"), service_tier)
    variants = [variant for variant in model.price_variants or () if variant.when.items() <= context.items()]
    listed_on = min((getattr(variant.constraint, "start_date", date.min) for variant in variants), default=date.min)
    prices = vars(model.get_prices(max(when, datetime.combine(listed_on, when.timetz())), context))
    if not variants and (times := _UNLISTED_TIERS.get((model.id, service_tier))):
        plain = {name: price for name, price in prices.items() if isinstance(price, Decimal) and "mtok" in name}
        return prices | {name: price * times for name, price in plain.items()}
    return prices


def _listed_rates(prices: dict[str, Any]) -> list[_Rates]:
    def at(above: int, price: Any) -> float:
        reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= above]
        return float(reached[-1] if reached else getattr(price, "base", price))

    known = {name: price for name, price in prices.items() if price is not None}
    if known and not known.keys() & {"input_mtok", "output_mtok"}:
        return []  # it is sold by the second or by the page
    tokens = {name.removesuffix("_mtok"): price for name, price in known.items() if name.endswith("_mtok")}
    starts = {-1} | {tier.start for price in known.values() for tier in getattr(price, "tiers", ())}
    request, search = (float(known.get(f"{name}_kcount", 0)) / 1000 for name in ("requests", "web_searches"))
    tiers = {above: {name: at(above, price) for name, price in tokens.items()} for above in sorted(starts)[::-1]}
    return [_rates(above, tier, request, search) for above, tier in tiers.items()]
