"""Turns a table of the settings into a destination."""

import importlib
import sys
from pathlib import Path

from spanwatch.alerts.destinations.base import Destination
from spanwatch.problems import suggestion

BUILT_IN = {
    name.lower(): f"{__package__}.{name.lower()}:{name}"
    for name in ("Webhook", "Slack", "PagerDuty", "Alertmanager", "Kafka", "Apprise")
}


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
    module, _, attribute = BUILT_IN.get(name, name).partition(":")
    if not attribute.isidentifier():
        hint = suggestion(name, BUILT_IN) or f"; use {', '.join(BUILT_IN)} or MODULE:CLASS"
        raise ValueError(f"unknown type{hint}")
    if name not in BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise ValueError(f"cannot load {name}: {type(error).__name__}: {error}") from None
    if not (isinstance(found, type) and issubclass(found, Destination)) or found.__abstractmethods__:
        raise ValueError(f"{name} must extend spanwatch.alerts.destinations.Destination and define send()")
    return found
