"""Reads the settings: a TOML file, overridden by SPANWATCH_* variables, overridden by flags."""

import logging
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from spanwatch.common.errors import UserError
from spanwatch.common.problems import explain
from spanwatch.settings.sections import Settings

log = logging.getLogger(__name__)


def load_settings(config: Path | None = None, **overrides: Any) -> Settings:
    """`overrides` are nested as the file is. None among them means not given, and lists add to the file's."""
    values = _merged(_merged(_read(config) if config else {}, _environment()), overrides, extend=True)
    _warn_of_single_underscores(values)
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        variable = "SPANWATCH_" + "__".join(map(str, error.errors()[0]["loc"])).upper()
        source = variable if variable in os.environ else config or "settings"
        raise UserError(f"{source}: {explain(error, Settings)}") from None


def _warn_of_single_underscores(values: dict[str, Any]) -> None:
    """Other unknown variables pass: Kubernetes makes some, and a secret's `{ env = "NAME" }` may name any."""
    for name in os.environ:
        if found := re.fullmatch(rf"SPANWATCH_({'|'.join(Settings.model_fields).upper()})_([A-Z]\w*)", name):
            table, key = found.groups()
            if not re.search("(^|_)(PORT|SERVICE)(_|$)", key) and name not in repr(values):
                log.warning("%s is ignored: two underscores follow a table, as in SPANWATCH_%s__KEY", name, table)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML: {error}") from None


def _environment() -> dict[str, Any]:
    """SPANWATCH_RUNS__IDLE_SECONDS is `runs.idle_seconds`. Lists and tables are written as JSON."""
    if not any(name.upper().startswith("SPANWATCH_") for name in os.environ):
        return {}
    from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsError

    fields = {name: field.annotation for name, field in Settings.model_fields.items()}
    source = EnvSettingsSource(
        type("Environment", (BaseSettings,), {"__annotations__": fields}),
        env_prefix="SPANWATCH_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
    )
    # SPANWATCH_KAFKA is the --kafka flag, and not the whole of [kafka] as JSON.
    source.env_vars = {name: value for name, value in source.env_vars.items() if name != "spanwatch_kafka"}
    try:
        return source()
    except SettingsError as error:
        cause = str(error).partition(" from source")[0]
        raise UserError(f'SPANWATCH_* variables hold lists and tables as JSON, such as ["a", "b"]: {cause}') from None


def _merged(base: dict[str, Any], over: dict[str, Any], extend: bool = False) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        before = merged.get(key)
        if isinstance(value, dict):
            inner = _merged(before if isinstance(before, dict) else {}, value, extend)
            if inner:
                merged[key] = inner
        elif extend and isinstance(value, list) and before:
            merged[key] = [*([before] if isinstance(before, str) else before), *value]
        elif value is not None:
            merged[key] = value
    return merged
