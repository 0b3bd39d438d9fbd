"""The `[judge]` table of the settings file."""

from typing import Any, Self

from pydantic import Field, model_validator

from spanwatch.alerts.secret import Headers, Secret, SecretUrl
from spanwatch.common.section import Section


class JudgeSettings(Section):
    url: SecretUrl | None = Field(default=None, description="The API's base, such as https://api.openai.com/v1.")
    model: str = Field(default="", max_length=200)  # with `url`, it turns the judge on
    api_key: Secret | None = None  # sent as a bearer token
    headers: Headers = {}  # sent with each request
    parameters: dict[str, Any] = Field(default={}, description="More fields for each request, such as temperature.")
    daily_usd: float = Field(default=1.0, ge=0, description="The most that it may spend in a UTC day.")
    daily_tokens: int = Field(default=2_000_000, ge=0, description="Likewise. It also limits a model with no price.")
    prompt_characters: int = Field(default=40_000, ge=2000, description="A longer conversation is shortened.")
    reply_tokens: int = Field(default=2000, ge=50, description="The most for one reply, reasoning included.")
    timeout_seconds: float = Field(default=60, gt=0)  # how long to wait for a reply

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("set both url and model")
        if self.api_key and not self.api_key.get_secret_value().isprintable():
            raise ValueError("api_key must be one line of text")
        if fixed := self.parameters.keys() & {
            "model",
            "messages",
            "stream",
            "n",
            "max_tokens",
            "max_completion_tokens",
        }:
            raise ValueError(f"parameters cannot set {', '.join(sorted(fixed))}")
        return self
