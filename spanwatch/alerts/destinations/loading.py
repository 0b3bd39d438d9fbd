"""Turns a table of the settings into a destination."""

from spanwatch.alerts.destinations.base import Destination
from spanwatch.common.plugins import import_plugin
from spanwatch.common.problems import suggestion

BUILT_IN = {
    name.lower(): f"{__package__}.{name.lower()}:{name}"
    for name in ("Webhook", "Slack", "PagerDuty", "Alertmanager", "Kafka", "Apprise")
} | {name.lower(): f"{__package__}.bots:{name}" for name in ("Feishu", "DingTalk", "WeCom")}


def build_destination(table: object) -> Destination:
    if isinstance(table, Destination):
        return table
    if not isinstance(table, dict) or not isinstance(table.get("type"), str):
        raise ValueError(f"must be a table with a type: {', '.join(BUILT_IN)} or MODULE:CLASS")
    kind = _find(table["type"])
    options = {key: value for key, value in table.items() if key != "type"}
    if kind.model_config.get("extra") == "forbid":
        for key in options.keys() - {field.alias or name for name, field in kind.model_fields.items()}:
            raise ValueError(f"unknown key {key[:60]!r}{suggestion(key, kind.model_fields)}")
    return kind.model_validate(options)


def _find(name: str) -> type[Destination]:
    path = BUILT_IN.get(name, name)
    if not path.partition(":")[2].isidentifier():
        hint = suggestion(name, BUILT_IN) or f"; use {', '.join(BUILT_IN)} or MODULE:CLASS"
        raise ValueError(f"unknown type{hint}")
    cls = import_plugin(path)
    if not (isinstance(cls, type) and issubclass(cls, Destination)) or cls.__abstractmethods__:
        raise ValueError(f"{name} must extend spanwatch.alerts.destinations.Destination and define send()")
    return cls
