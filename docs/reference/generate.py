"""Writes the pages of this folder from the code. `make reference` runs it."""

import ast
import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
import yaml
from pydantic import BaseModel, SecretStr
from typer.testing import CliRunner

from docs.reference import source
from spanwatch import agent, cli, detectors, testing
from spanwatch.alerts.destinations import Destination
from spanwatch.alerts.destinations.loading import BUILT_IN as DESTINATIONS
from spanwatch.common.plugins import import_plugin
from spanwatch.detectors.builtin import BUILT_IN as DETECTORS
from spanwatch.detectors.plugin import annotations
from spanwatch.settings import Settings
from spanwatch.web import app

FOLDER = Path(__file__).parent
Blocks = Iterator[str]


def table(headings: str, rows: Iterable[Iterable[object]]) -> str:
    lines = ["| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {headings} |", "|---" * len(headings.split("|")) + "|", *lines]) if lines else ""


def code(*texts: object) -> str:
    return ", ".join(f"`{text}`" for text in texts if text != "")


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:].removesuffix(".")


# Settings


def within(hint: Any) -> Iterator[Any]:
    """The type, and all that it is made of."""
    yield hint
    for part in get_args(hint):
        yield from within(part)


def is_table(hint: Any) -> bool:
    if not isinstance(hint, type) or hint is Destination:
        return False
    return hint.__module__.startswith("spanwatch.") and (issubclass(hint, BaseModel) or dataclasses.is_dataclass(hint))


def as_toml(value: object) -> str:
    if value is None or value in ([], {}, (), set(), "") or is_table(type(value)) or isinstance(value, SecretStr):
        return ""
    return code(json.dumps(value, default=str))


def keys_of(cls: Any) -> Iterator[tuple[str, Any, str, str]]:
    """Each key's name, type, default and meaning."""
    said = source.fields_of(cls)
    if issubclass(cls, BaseModel):
        for name, field in cls.model_fields.items():
            default = "required" if field.is_required() else as_toml(field.get_default(call_default_factory=True))
            yield field.alias or name, field.annotation, default, field.description or said[name].comment
    elif dataclasses.is_dataclass(cls):
        yield from ((each.name, each.type, "", said[each.name].comment) for each in dataclasses.fields(cls))
    else:
        for member in (cls, *getattr(cls, "companions", ())):
            said = source.fields_of(member)
            for name, hint in annotations(member).items():
                if name not in member.state_fields and not name.startswith("_"):
                    yield name, hint, as_toml(getattr(member, name)), said[name].comment


def settings_table(cls: Any, path: str, heading: str = "", seen: dict[Any, str] | None = None) -> Blocks:
    """The table's keys, and then the tables inside it."""
    seen = {} if seen is None else seen
    rows, inner = {}, []
    for name, hint, default, meaning in keys_of(cls):
        parts = list(within(hint))
        if child := next(filter(is_table, parts), None):
            outer = [get_origin(part) for part in parts[: parts.index(child)]]
            place = f"{path}.{name}".lstrip(".") + ".NAME" * outer.count(dict)
            title = f"`[[{place}]]`" if list in outer else f"`[{place}]`"
            if child not in seen:
                seen[child] = title
                inner.append((child, place, title))
            meaning = f"{sentence(meaning)}. See {seen[child]}" if meaning else f"See {seen[child]}"
        choices = [choice for part in parts if get_origin(part) is Literal for choice in get_args(part)]
        if meaning and choices:
            meaning = f"{sentence(meaning)}: {code(*choices)}"
        if name not in rows or meaning:
            rows[name] = code(name), default, sentence(meaning)
    if rows:
        yield heading
        yield table("Key | Default | Meaning", rows.values())
    for child, place, title in inner:
        yield from settings_table(child, place, f"{'###' if path else '##'} {title}", seen)


def settings_page() -> Blocks:
    yield "# Settings"
    yield "[The server's page](../operate/server.md#settings) says how to give settings, and which need a restart."
    yield from settings_table(Settings, "")
    yield "## `[phrases]`"
    [phrases] = source.fields_named("Phrases")
    yield table("Key | Meaning", ((code(each.name), sentence(each.comment)) for each in phrases.values()))
    yield "## `[detectors.NAME]`"
    yield "Each detector also takes `enabled` and `max_action`."
    for cls in sorted(map(import_plugin, DETECTORS), key=lambda cls: cls.name):
        yield from settings_table(cls, f"detectors.{cls.name}", f"### `[detectors.{cls.name}]`")
    yield "## Types of destination"
    yield "These are the keys of `[alerts.destinations.NAME]` beside `type`."
    for name, path in DESTINATIONS.items():
        yield from settings_table(import_plugin(path), name, f'### `type = "{name}"`')


# Commands


def command_section(command: Any, name: str) -> Blocks:
    if not hasattr(command, "commands"):
        context = command.context_class(command, info_name=name)
        yield f"## {name}"
        yield f"```\n{name} {' '.join(command.collect_usage_pieces(context))}\n```"
        yield inspect.cleandoc(command.help or "")
        records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
        yield table(
            "Argument | Meaning",
            ((code(re.sub(r" <(str|list\[str\])>$", "", usage)), meaning) for usage, meaning in records),
        )
    for word, child in sorted(getattr(command, "commands", {}).items()):
        yield from command_section(child, f"{name} {word}")


def commands_page() -> Blocks:
    yield "# Commands"
    yield from command_section(typer.main.get_command(cli.app), "spanwatch")


# The API


def type_of(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return f"[{name}](#{name.lower()})" if "components" in schema["$ref"] else name
    if "anyOf" in schema:
        return " or ".join(dict.fromkeys(map(type_of, schema["anyOf"])))
    if choices := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return code(*(json.dumps(choice) for choice in choices))
    if schema.get("items"):
        return f"list of {type_of(schema['items'])}"
    if isinstance(schema.get("additionalProperties"), dict) and schema["additionalProperties"]:
        return f"map of {type_of(schema['additionalProperties'])}"
    kind = schema.get("type", "any")
    return kind if isinstance(kind, str) else " or ".join(kind)


def schema_table(heading: str, properties: dict[str, Any], class_name: str = "") -> str:
    namesakes = source.fields_named(class_name) if class_name else []
    said = max(namesakes, key=lambda fields: len(fields.keys() & properties.keys()), default={})
    rows = []
    for name, schema in properties.items():
        meaning = schema.get("description") or (said[name].comment if name in said else "")
        rows.append((code(name), type_of(schema), as_toml(schema.get("default")), sentence(meaning)))
    return table(f"{heading} | Type | Default | Meaning", rows)


def route_section(method: str, path: str, operation: Any) -> Blocks:
    yield f"### {method.upper()} {path}"
    yield inspect.cleandoc(operation["summary"])
    yield schema_table("Query", {one["name"]: one["schema"] for one in operation["parameters"] if one["in"] == "query"})
    if body := operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema"):
        yield schema_table("Body", body.get("properties", {}), body.get("title", "")) or f"Body: {type_of(body)}."
    answers = []
    for status, answer in operation["responses"].items():
        if status != "default":
            kinds = [type_of(media["schema"]) for media in answer.get("content", {}).values()]
            answers.append(f"- {status}: {kinds[0] if kinds else answer['description']}")
    yield "\n".join(answers)


def api_page() -> Blocks:
    description = app.description()
    yield "# The API"
    yield "[Reports](../guides/reports.md#the-api) has its conventions. `/api/openapi.json` says the same for programs."
    yield "## Routes"
    for path, operations in sorted(description["paths"].items()):
        for method, operation in sorted(operations.items()):
            yield from route_section(method, path, operation)
    yield "## The stream's messages"
    yield "[The protocol](../guides/connect/protocol.md#the-stream) explains their order."
    for name in ("AgentMessage", "ServerMessage"):
        [fields] = source.fields_named(name)
        yield f"### {name}"
        yield table("Field | Meaning", ((code(each.name), sentence(each.comment)) for each in fields.values()))
    yield "## The webhook's body"
    schema = json.loads(CliRunner().invoke(cli.app, ["alerts", "schema"]).stdout)
    yield schema_table("Field", schema["properties"])
    yield "## Objects"
    for name, schema in sorted(description["components"]["schemas"].items()):
        yield f"### {name}"
        yield inspect.cleandoc(schema.get("description", ""))
        yield schema_table("Field", schema.get("properties", {}), schema.get("title", ""))


# Metrics


def metrics_page() -> Blocks:
    yield "# Metrics"
    yield "[The server's page](../operate/server.md#monitoring) says how to collect them."
    rows = ((code(one.name), one.kind, ", ".join(one.labels), sentence(one.meaning)) for one in source.metrics())
    yield table("Metric | Type | Labels | Meaning", rows)
    yield "## Prometheus's alerting rules"
    [group] = yaml.safe_load((source.ROOT / "deploy/prometheus/rules.yml").read_text())["groups"]
    rules = []
    for rule in group["rules"]:
        summary = re.sub(
            r"\{\{ \$(?:labels\.)?(\w+).*?\}\}", lambda name: name[1].upper(), rule["annotations"]["summary"]
        )
        rules.append(
            (code(rule["alert"]), rule["labels"]["severity"], code(rule["expr"]), rule.get("for", ""), summary)
        )
    yield table("Rule | Severity | Condition | For | It says", rules)


# Python


def signature(function: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(function.args))
    if any(ast.unparse(each).endswith("property") for each in function.decorator_list):
        return function.name
    return f"{function.name}({arguments})" + (f" -> {ast.unparse(function.returns)}" if function.returns else "")


def fields_table(fields: Iterable[source.Field]) -> str:
    rows = ((code(each.name), code(each.annotation), code(each.default), sentence(each.comment)) for each in fields)
    return table("Field | Type | Default | Meaning", rows)


def name_section(thing: Any) -> Blocks:
    yield f"### {thing.__name__}"
    if inspect.isfunction(thing):
        [function] = ast.parse(inspect.getsource(thing)).body
        yield f"```\n{signature(function)}\n```"
    yield inspect.cleandoc(thing.__doc__ or "")
    if inspect.isclass(thing):
        yield fields_table(source.fields_of(thing).values())
        methods = {
            each.name: (code(signature(each)), ast.get_docstring(each))
            for _, cls in source.definitions(thing)
            for each in cls.body
            if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) and not each.name.startswith("_")
        }
        # The library's classes but Watch also have methods that only the library calls.
        if not thing.__module__.startswith("spanwatch.agent") or thing is agent.Watch:
            yield table("Member | Meaning", ((usage, meaning or "") for usage, meaning in methods.values()))


def python_page() -> Blocks:
    yield "# Python"
    for package in (agent, detectors, testing):
        yield f"## {package.__name__}"
        for thing in (getattr(package, name) for name in package.__all__):
            if inspect.isclass(thing) or inspect.isfunction(thing):
                yield from name_section(thing)
    yield "## Inside a Step"
    for name in ("Dialogue", "Exchange", "AnswerCheck"):
        yield from name_section(getattr(inspect.getmodule(detectors.Step), name))


PAGES = {
    "settings.md": settings_page,
    "commands.md": commands_page,
    "api.md": api_page,
    "metrics.md": metrics_page,
    "python.md": python_page,
}


def page(name: str) -> str:
    blocks = ["<!-- Generated from the code by `make reference`. Do not edit. -->", *filter(None, PAGES[name]())]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (FOLDER / name).write_text(page(name), "utf-8")
