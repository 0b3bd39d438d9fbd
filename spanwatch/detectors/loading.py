"""Finds detectors by import path or entry point, and checks their settings."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, get_args

from pydantic import PydanticUserError, ValidationError, create_model

from spanwatch.common.errors import UserError
from spanwatch.common.plugins import import_plugin
from spanwatch.common.problems import explain, suggestion
from spanwatch.common.section import Section
from spanwatch.detectors.base import BaseDetector, Detector, FleetDetector
from spanwatch.detectors.builtin import BUILT_IN
from spanwatch.detectors.finding import Action
from spanwatch.detectors.plugin import Plugin, annotations, once_a_class
from spanwatch.protocol.step import Kind

ENTRY_POINTS = "spanwatch.detectors"

Tables = Mapping[str, Mapping[str, Any]]


def load_detectors(extra: Iterable[str | type[BaseDetector]], tables: Tables) -> list[Plugin]:
    """The built-in detectors, the installed ones and `extra`, each under its table of settings."""
    built_in = [find_class(path) for path in BUILT_IN]
    folders = tuple((folder, folder.stat().st_mtime_ns) for folder in map(Path, sys.path) if folder.exists())
    wanted = [*_installed(folders), *extra]
    classes: dict[str, type[BaseDetector]] = {}
    for cls in built_in + [find_class(item) if isinstance(item, str) else item for item in wanted]:
        if classes.setdefault(cls.name, cls) is not cls:
            raise UserError(f"two detectors are named {cls.name!r}; give {cls.__qualname__} another `name`")
    for name in tables.keys() - classes.keys():
        raise UserError(f"detectors.{name}: no detector of that name is loaded{suggestion(name, classes)}")
    plugins = [
        plugin for name, cls in classes.items() for plugin in _configure(cls, tables.get(name, {}), cls in built_in)
    ]
    keys = [plugin.key for plugin in plugins]
    for key in {key for key in keys if keys.count(key) > 1}:
        raise UserError(f"two detectors or companions are named {key!r}")
    return plugins


@lru_cache(1)
def _installed(folders: object) -> list[str]:
    """The search is slow, so it is repeated only when the folders that packages are in have changed."""
    return [entry.value for entry in entry_points(group=ENTRY_POINTS)]


def extractors_of(plugins: Iterable[Plugin]) -> list[Any]:
    return list(dict.fromkeys(extractor for plugin in plugins for extractor in plugin.cls.extractors))


def find_class(path: str) -> type[BaseDetector]:
    if ":" not in path:
        raise UserError(f"detector {path!r} should have the form MODULE:CLASS, such as my_detectors:RefundSpree")
    try:
        cls = import_plugin(path)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not (isinstance(cls, type) and issubclass(cls, Detector | FleetDetector)):
        raise UserError(f"{path} is not a subclass of spanwatch.detectors.Detector or FleetDetector")
    return cls


def _configure(cls: type[BaseDetector], table: Mapping[str, Any], built_in: bool) -> Iterator[Plugin]:
    try:
        model = _settings_model(cls, "kill" if built_in else "notify")
        values: Any = model.model_validate(table)
        for member in _family(cls) if values.enabled else ():
            settings = {name: getattr(values, name) for name in _settings(member)}
            plugin = Plugin(member, cls.name, settings, values.max_action, timed=not built_in)
            plugin.cls.check_settings()
            yield plugin
    except ValidationError as error:
        raise UserError(explain(error, model, ("detectors", cls.name))) from None
    except (ValueError, TypeError, NameError, PydanticUserError) as error:
        raise UserError(f"detectors.{cls.name}: {str(error).splitlines()[0]}") from None


def _family(cls: type[BaseDetector]) -> list[type[BaseDetector]]:
    return [cls, *getattr(cls, "companions", ())]


@once_a_class
def _settings_model(cls: type[BaseDetector], max_action: Action) -> type[Section]:
    fields: dict[str, Any] = {"enabled": (bool, True), "max_action": (Action, max_action)}
    for member in reversed(_family(cls)):
        _check_hooks(member)
        fields |= {name: (hint, getattr(member, name, ...)) for name, hint in _settings(member).items()}
    return create_model(cls.__name__, __base__=Section, **fields)


def _check_hooks(cls: type[BaseDetector]) -> None:
    """These mistakes would leave a detector loaded and silent."""
    base = Detector if issubclass(cls, Detector) else FleetDetector
    hooks = [name for name in vars(base) if name.startswith("on_")]
    own = [name for name in dir(cls) if name.startswith("on_") and getattr(cls, name) != getattr(base, name, None)]
    if not set(own) & set(hooks) and not (issubclass(cls, Detector) and cls.companions):
        raise ValueError(f"it has none of the hooks {', '.join(hooks)}{suggestion(own[0], hooks) if own else ''}")
    for name in set(own) & set(hooks):
        wanted = inspect.signature(getattr(base, name)).parameters
        if inspect.iscoroutinefunction(getattr(cls, name)):
            raise ValueError(f"{name} must not be async: the engine does no I/O")
        try:
            inspect.signature(getattr(cls, name)).bind(*wanted)
        except TypeError:
            raise ValueError(f"{name} must take ({', '.join(wanted)})") from None
    if isinstance(cls.kinds, str):
        raise ValueError(f"kinds must be a set, such as {{{cls.kinds!r}}}")
    for kind in set(cls.kinds or ()) - set(get_args(Kind)):
        raise ValueError(f"kinds has {kind!r}, which no step has{suggestion(kind, get_args(Kind))}")


@once_a_class
def _settings(cls: type[BaseDetector]) -> dict[str, Any]:
    reserved = {*cls.state_fields, *dir(Detector if issubclass(cls, Detector) else FleetDetector)}
    return {name: hint for name, hint in annotations(cls).items() if name not in reserved and name[0] != "_"}
