"""The user's own prices, under `[prices]` in the settings."""

from datetime import date
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, StringConstraints, model_validator

from spanwatch.common.section import Section

Currency = Annotated[str, StringConstraints(to_upper=True, pattern="^[A-Za-z]{3}$")]


class Rate(Section):
    """For a million tokens. Cache, audio and image tokens cost as much as the others unless stated."""

    input: NonNegativeFloat  # for a million tokens of input
    output: NonNegativeFloat = 0.0  # for a million tokens of output
    cache_read: NonNegativeFloat | None = None  # for input from the cache; else as `input`
    cache_write: NonNegativeFloat | None = None  # for input written to the cache; else as `input`
    cache_write_1h: NonNegativeFloat | None = None  # for what is kept for an hour; else as `cache_write`
    input_audio: NonNegativeFloat | None = None  # else as `input`
    output_audio: NonNegativeFloat | None = None  # else as `output`
    input_image: NonNegativeFloat | None = None  # else as `input`
    output_image: NonNegativeFloat | None = None  # else as `output`
    web_search: NonNegativeFloat | None = None  # for one search that the provider makes

    @model_validator(mode="after")
    def _output_is_not_free_by_accident(self) -> Self:
        if self.input and "output" not in self.model_fields_set:
            raise ValueError("give `output` too: 0 for an embedding model")
        return self


class Tier(Rate):
    above: int = Field(ge=0)  # input tokens; the whole of a longer call is charged at this rate


class ModelPrice(Rate):
    currency: Currency = "USD"  # any other than dollars needs a rate in `per_usd`
    since: date | None = None  # the day from which this price holds
    tiers: list[Tier] = []


class ToolPrice(Section):
    price: NonNegativeFloat  # of one call
    currency: Currency = "USD"  # any other than dollars needs a rate in `per_usd`


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_table(value: object) -> object:
    return value if isinstance(value, dict | ToolPrice) else {"price": value}


class PriceSettings(Section):
    """Names may hold `*`. A model has one price, or a list of them with dates."""

    per_usd: dict[Currency, PositiveFloat] = {}  # what one US dollar buys of each other currency
    models: dict[str, Annotated[list[ModelPrice], BeforeValidator(_as_list)]] = {}
    tools: dict[str, Annotated[ToolPrice, BeforeValidator(_as_table)]] = {}

    @model_validator(mode="after")
    def _each_currency_has_a_rate(self) -> Self:
        used = {price.currency for prices in self.models.values() for price in prices}
        for currency in (used | {tool.currency for tool in self.tools.values()}) - {"USD", *self.per_usd}:
            raise ValueError(f"give the rate of {currency}: per_usd = {{ {currency} = WHAT ONE DOLLAR BUYS }}")
        if self.per_usd.get("CNY", 1) < 1:  # yuan would cost fifty times too much, and budgets would kill
            raise ValueError("per_usd is what one dollar buys, so CNY is about 7 and not 0.14")
        return self

    def dollar(self, currency: str) -> float:
        """One US dollar in this currency."""
        return 1.0 if currency == "USD" else self.per_usd[currency]
