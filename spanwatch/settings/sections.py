"""The tables of the settings, and what each may hold."""

import os
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FilePath,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from spanwatch.alerts.secret import Secret, check_url
from spanwatch.alerts.settings import AlertSettings, Names
from spanwatch.common.section import Section
from spanwatch.control.policy import Rule
from spanwatch.history.settings import HistorySettings
from spanwatch.prices import PriceSettings
from spanwatch.settings.judge import JudgeSettings
from spanwatch.settings.recording import RecordingSettings
from spanwatch.settings.tokens import Tokens
from spanwatch.spans.mapping import Mapping
from spanwatch.spans.own_phrases import as_phrases


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("must be HOST:PORT, such as 127.0.0.1:4318")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _address(address: str) -> str:
    split_address(address)
    return address


def _brokers(brokers: str) -> str:
    return ",".join(_address(one.strip()) for one in brokers.removeprefix("kafka://").split(","))


def _dotted(table: object) -> object:
    """Kafka's names and values are text. In TOML, `segment.ms = 5` is a table with a number in it."""
    if not isinstance(table, dict):
        return table
    flat: dict[str, object] = {}
    for key, value in table.items():
        if isinstance(inner := _dotted(value), dict):
            flat |= {f"{key}.{rest}": each for rest, each in inner.items()}
        else:
            flat[key] = str(value).lower() if isinstance(value, int | float) else value
    return flat


def _keeping_policy(config: dict[str, str]) -> dict[str, str]:
    if "cleanup.policy" in config:
        raise ValueError("cleanup.policy cannot be changed: Kafka would delete what we keep")
    return config


_HOME = BeforeValidator(lambda path: os.path.expanduser(path) if isinstance(path, str | Path) else path)  # noqa: PTH111
File = Annotated[FilePath, _HOME]
Url = Annotated[str, AfterValidator(lambda url: check_url(url).rstrip("/"))]
TopicConfig = Annotated[dict[str, str], BeforeValidator(_dotted), AfterValidator(_keeping_policy)]
TopicName = Annotated[str, Field(pattern=r"^[\w.-]{1,200}$")]


class ServerSettings(Section):
    http: Annotated[str, AfterValidator(_address)] = "127.0.0.1:4318"  # for OTLP, signals and the console
    # For OTLP over gRPC, or "off".
    grpc: Annotated[str, AfterValidator(lambda value: value if value == "off" else _address(value))] = "127.0.0.1:4317"
    data_dir: Annotated[Path, _HOME] = Path("spanwatch-data")  # the data folder
    public_url: Url | None = None  # where people reach the console, with any path prefix
    advertise: Url | None = None  # how other workers reach this one
    allowed_hosts: Names = []  # names besides loopback that a server without tokens accepts in the Host header
    tokens: Tokens = Tokens()
    tls_cert: File | None = None  # a PEM certificate, for TLS on both ports
    tls_key: File | None = None  # its private key
    tls_ca: File | None = None  # to trust other workers' certificates

    @model_validator(mode="after")
    def _safe(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("set both tls_cert and tls_key")
        for address in (self.http, self.grpc):
            if address != "off" and not is_loopback(split_address(address)[0]) and not self.tokens.holders:
                raise ValueError(
                    f"listening on {address} needs tokens: set SPANWATCH_SERVER__TOKENS__AGENT, __READER and __OPERATOR"
                )
        return self


class KafkaSettings(Section):
    bootstrap: Annotated[str, AfterValidator(_brokers)] | None = None  # brokers, with commas between them
    input_topic: TopicName = "otlp_spans"  # holds OTLP as protobuf or JSON, with any keys and compression
    prefix: TopicName = "spanwatch"  # begins the names of spanwatch's own topics
    group: TopicName | None = None  # the consumer groups are GROUP.intake and GROUP.stages; by default the prefix
    partitions: PositiveInt = 8  # the most workers that can share detection; it cannot change later
    replication: PositiveInt | None = None  # new topics' replicas; by default 3, or as many brokers as there are
    retention_hours: PositiveFloat = 72  # how long new topics keep records; it does not limit history
    feed: bool = False  # write closed runs and findings as JSON, for a warehouse
    create_topics: bool = True  # whether the server creates the topics that are missing
    wait_seconds: PositiveFloat = 60  # how long a starting server waits for the broker
    tls: bool = False  # connect by TLS, as any of the three files below also does
    tls_ca: File | None = None  # the authority that signs the brokers' certificates
    tls_cert: File | None = None  # a client certificate
    tls_key: File | None = None  # its private key
    sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER", "AWS_MSK_IAM"] | None = None  # the login
    username: str | None = None  # for the login; with OAUTHBEARER, the client id
    password: Secret | None = None  # for the login; with OAUTHBEARER, the client secret
    token_file: File | None = None  # holds an OAuth token, and is read again for each connection
    token_url: Url | None = None  # an OAuth endpoint that takes client credentials
    token_scope: str | None = None  # the scope to ask `token_url` for
    sasl_extensions: dict[str, str] = {}  # sent with an OAuth token
    aws_region: str | None = None  # the cluster's region, for AWS_MSK_IAM
    topic_config: TopicConfig = {}  # Kafka's settings for each new topic; an empty value leaves one of ours out
    compacted_topic_config: TopicConfig = {}  # the same, for the compacted topics alone

    @property
    def by_token(self) -> bool:
        return self.sasl in ("OAUTHBEARER", "AWS_MSK_IAM")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.sasl_extensions and self.sasl != "OAUTHBEARER":
            raise ValueError("sasl_extensions are for OAUTHBEARER")
        if (self.sasl == "AWS_MSK_IAM") != bool(self.aws_region):
            raise ValueError("AWS_MSK_IAM and aws_region need each other")
        if self.sasl == "OAUTHBEARER" and not (self.token_file or self.token_url):
            raise ValueError("OAUTHBEARER needs token_file or token_url")
        if self.sasl and not (self.token_file or self.aws_region) and not (self.username and self.password):
            raise ValueError(f"{self.sasl} needs a username and a password")
        if not self.sasl and (self.username or self.password):
            raise ValueError("a username and a password need `sasl`, the mechanism")
        return self


class RunSettings(Section):
    grace_seconds: PositiveFloat = 5  # a run closes this long after its root span, or after any later span
    idle_seconds: PositiveFloat = 600  # a run with no root span closes after this long without a span


class FuseSettings(Section):
    enabled: bool = True  # whether the fuse can blow
    share: float = Field(default=0.5, gt=0, lt=1)  # it blows when more of an agent's runs would be killed
    min_runs: PositiveInt = 20  # the fewest recent runs that it judges by
    max_runs: int = Field(default=100, gt=0, le=10_000)  # the most recent runs that it judges by

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_runs > self.max_runs:
            raise ValueError("min_runs is above max_runs")
        return self


class Limits(Section):
    request_bytes: int = Field(default=64 * 2**20, gt=0, lt=2**31)  # a larger request, decompressed, gets 413
    pending_bytes: PositiveInt = 256 * 2**20  # with more in progress, requests get 503, and large ones first
    pending_spans: PositiveInt = 100_000  # with more that wait for a checkpoint, requests get 503 after 2 s
    journal_bytes: int = Field(default=2**30, ge=2**16)  # if more wait for history, the oldest are lost to it
    spans_per_run: int = Field(default=1_000_000, ge=2048)  # a run's further spans are dropped
    open_runs: PositiveInt = 200_000  # past it the oldest is closed early, until its next span
    closed_spans: PositiveInt = 100_000  # if closed runs hold more, the oldest go, and their late spans are dropped
    names: PositiveInt = 50_000  # a fleet detector with more agents and subjects forgets the oldest
    listeners: PositiveInt = 10_000  # further clients that wait for signals get 503
    watchdog_seconds: float = Field(default=30, ge=1)  # with no progress for so long, it exits with code 70


def _bootstrap(value: object) -> object:
    return {"bootstrap": value} if isinstance(value, str) else value


def _check_phrases(given: Any) -> dict[str, list[str]]:
    phrases = as_phrases(given)
    return {kind: list(getattr(phrases, kind)) for kind in given or ()}


class Settings(Section):
    load: Names = []  # detectors, as MODULE:CLASS
    shadow: bool = False  # find trouble and alert, but send no detector's hint or kill
    server: ServerSettings = ServerSettings()
    kafka: Annotated[KafkaSettings, BeforeValidator(_bootstrap)] = KafkaSettings()
    runs: RunSettings = RunSettings()
    limits: Limits = Limits()
    fuse: FuseSettings = FuseSettings()
    detectors: dict[str, dict[str, Any]] = {}  # a table for each detector, by its name
    policy: list[Rule] = []
    mapping: Mapping = Field(default_factory=Mapping)
    phrases: Annotated[dict[str, list[str]], BeforeValidator(_check_phrases)] = {}  # your wordings
    prices: PriceSettings = Field(default_factory=PriceSettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    history: HistorySettings = Field(default_factory=HistorySettings)
    recording: RecordingSettings = Field(default_factory=RecordingSettings)
    judge: JudgeSettings = Field(default_factory=JudgeSettings)
