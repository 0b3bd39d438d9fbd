"""Describes the API from its routes, so that none is left out."""

from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import msgspec
from pydantic import BaseModel

from spanwatch.web.routes import FOR_PROGRAMS, Route

Schema = dict[str, Any]

_TEXT = {"type": "string"}


def describe(routes: Iterable[Route]) -> Schema:
    components: Schema = {}
    paths: dict[str, Schema] = {}
    for route in sorted(routes, key=lambda route: route.path):
        if route.path.startswith(FOR_PROGRAMS):
            paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, components)
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "spanwatch", "version": version("spanwatch"), "description": "Times are Unix seconds."},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
        "security": [{"token": []}, {}],
    }


def _operation(route: Route, components: Schema) -> Schema:
    in_path = [part.strip("{}") for part in route.path.split("/") if part.startswith("{")]
    in_query = route.query.model_json_schema()["properties"] if route.query else route.parameters
    answer: Schema = {"description": "Done."}
    if route.answer:
        answer["content"] = {route.media: {"schema": _schema(route.answer, components)}}
    operation: Schema = {
        "summary": route.summary,
        "parameters": [{"name": name, "in": "path", "required": True, "schema": _TEXT} for name in in_path]
        + [{"name": name, "in": "query", "schema": schema} for name, schema in in_query.items()],
        "responses": {str(route.status): answer}
        | {str(status): {"description": text} for status, text in route.others.items()}
        | {"default": {"description": "An error, whose body says why.", "content": {"text/plain": {"schema": _TEXT}}}},
    }
    if route.body:
        content = {"application/json": {"schema": _schema(route.body, components)}}
        operation["requestBody"] = {"required": True, "content": content | {media: {} for media in route.also_takes}}
    return operation


def _schema(kind: Any, components: Schema) -> Schema:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind.model_json_schema()
    (schema,), own = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    components |= own
    return schema
