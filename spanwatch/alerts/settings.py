"""The `[alerts]` table."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from spanwatch.alerts.destinations import Destination
from spanwatch.alerts.destinations.loading import build_destination
from spanwatch.alerts.matching import Labels, check_match
from spanwatch.alerts.secret import Headers, HookUrl, SecretUrl, SigningSecret, check_url
from spanwatch.common.errors import UserError
from spanwatch.common.problems import suggestion
from spanwatch.common.section import Section
from spanwatch.spans.patterns import fits

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Conditions = Annotated[dict[str, Names], AfterValidator(check_match)]
Destinations = dict[str, Annotated[Destination, BeforeValidator(build_destination)]]


class Route(Section):
    """Sends the findings that meet all of `match` to some destinations."""

    match: Conditions = {}  # labels, each with a pattern or a list of them
    to: Names  # the names of destinations
    go_on: bool = Field(False, alias="continue")  # whether later routes are tried after a match

    @field_validator("match", mode="before")
    @classmethod
    def _flatten(cls, match: Any) -> Any:
        # TOML reads the key `dimension.tenant` as a table inside a table.
        if isinstance(match, dict) and isinstance(dimensions := match.get("dimension"), dict):
            rest = {label: value for label, value in match.items() if label != "dimension"}
            return rest | {f"dimension.{name}": value for name, value in dimensions.items()}
        return match

    def takes(self, labels: Labels) -> bool:
        return all(
            label in labels and any(fits(labels[label], pattern) for pattern in patterns)
            for label, patterns in self.match.items()
        )


class Heartbeat(Section):
    url: SecretUrl  # of a monitor that alerts when the POSTs stop
    seconds: PositiveFloat = 60  # between two POSTs


class FindingSpans(Section):
    url: SecretUrl  # an OTLP/HTTP endpoint
    headers: Headers = {}  # sent with each request


def _check_template(template: str) -> str:
    names = set(re.findall(r"\{(\w+)\}", check_url(template)))
    if unknown := names - {"trace_id", "span_id"}:
        raise ValueError(f"may hold {{trace_id}} and {{span_id}}, not {{{min(unknown)}}}")
    if "trace_id" not in names:
        raise ValueError("must hold {trace_id}")
    return template


class AlertSettings(Section):
    slack: HookUrl | None = None  # the URL of an incoming webhook, as the destination named `slack`
    webhook: HookUrl | None = None  # a URL, as the destination named `webhook`
    webhook_secret: SigningSecret | None = None  # also signs for --webhook

    destinations: Destinations = Field(default={}, validate_default=True)  # by name; see the types
    routes: list[Route] = []

    trace_url: Annotated[str, AfterValidator(_check_template)] | None = None  # a trace viewer's URL, with {trace_id}
    mask: list[re.Pattern[str]] = []  # regular expressions for text that no alert may show

    update_seconds: PositiveFloat = 30  # the first gap between an incident's messages, from which the others grow
    resolve_seconds: PositiveFloat = 600  # how long an incident must be quiet before it resolves
    unheard_seconds: PositiveFloat = 30  # how long to wait for an agent to confirm a kill
    late_seconds: PositiveFloat = 300  # the age at which a finding belongs to a backlog
    retry_seconds: PositiveFloat = 86400  # how long a message is tried

    harm_usd: PositiveFloat = 10  # people hear at once of a loop or a cost spike that has passed this much
    harm_tokens: PositiveInt = 4_000_000  # the same, for a run with calls that have no price
    digest_hour: int = Field(default=9, ge=0, le=23)  # when the digest is sent, in UTC

    expected_agents: dict[str, PositiveFloat] = {}  # name: the longest silence that is normal, in seconds
    heartbeat: Heartbeat | None = None
    finding_spans: FindingSpans | None = None

    @field_validator("destinations")
    @classmethod
    def _add_short_forms(cls, named: Destinations, info: ValidationInfo) -> Destinations:
        """From here on, `destinations` is all of them."""
        urls = {kind: url for kind in ("slack", "webhook") if (url := info.data.get(kind))}
        for kind in urls.keys() & named:
            raise ValueError(f"{kind} and destinations.{kind} have the same name: rename the second")
        return {kind: _at_url(kind, url, info.data.get("webhook_secret")) for kind, url in urls.items()} | named

    @model_validator(mode="after")
    def _check_routes(self) -> Self:
        for number, route in enumerate(self.routes, 1):
            for name in route.to:
                if name not in self.destinations:
                    hint = suggestion(name, self.destinations)
                    raise ValueError(f"route {number} names no destination: {name[:60]!r}{hint}")
        return self

    def with_urls(self, webhooks: Sequence[str] | None, slacks: Sequence[str] | None) -> Self:
        """Add the destinations of `--webhook` and `--slack`, named webhook, webhook-2 and so on."""
        destinations = dict(self.destinations)
        for kind, urls in (("webhook", webhooks), ("slack", slacks)):
            for url in urls or ():
                try:
                    added = _at_url(kind, url, self.webhook_secret)
                except ValidationError as error:
                    raise UserError(f"--{kind} {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
                if added not in destinations.values():
                    names = [kind, *(f"{kind}-{number + 2}" for number in range(len(destinations)))]
                    destinations[next(name for name in names if name not in destinations)] = added
        return self.model_copy(update={"destinations": destinations})

    def route(self, labels: Labels) -> list[str]:
        """Where a finding goes: along the first route that takes it, and to each destination that no route names."""
        chosen = set(self.destinations).difference(*(route.to for route in self.routes))
        chosen.update(*(route.to for route in self._routes_taken(labels)))
        return [name for name in self.destinations if name in chosen]

    def asking_for(self, labels: Labels) -> set[str]:
        """The destinations that a finding reaches by a route that names its detector."""
        naming = (route for route in self._routes_taken(labels) if "*" not in route.match.get("detector", ["*"]))
        return {name for route in naming for name in route.to}

    def _routes_taken(self, labels: Labels) -> Iterator[Route]:
        for route in self.routes:
            if route.takes(labels):
                yield route
                if not route.go_on:
                    return


def _at_url(kind: str, url: object, secret: SecretStr | None) -> Destination:
    signed = {"secret": secret} if kind == "webhook" else {}
    return build_destination({"type": kind, "url": url} | signed)
