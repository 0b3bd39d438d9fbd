"""Describes the API from the router itself, so that no route is left out."""

from functools import cache
from importlib.metadata import version
from typing import Any, NamedTuple, get_args

import msgspec
from aiohttp import web
from pydantic import BaseModel

from spanwatch.control.records import Command, Incident, Silence, Verdict
from spanwatch.control.signals import Acknowledgement, Offer
from spanwatch.history.store.recordings import RecordingList
from spanwatch.history.views.query import TranscriptQuery
from spanwatch.protocol import flag, refusals
from spanwatch.recording.parts import RecordingPart
from spanwatch.streams.host import DeadLetter
from spanwatch.transcripts.conversation import ConversationView
from spanwatch.web import api
from spanwatch.web.api import alerts
from spanwatch.web.api import orders as commands
from spanwatch.web.api import verdicts as accepting
from spanwatch.web.bodies import as_json
from spanwatch.web.prefix import prefix_of

Schema = dict[str, Any]

routes = web.RouteTableDef()

_PREFIXES = ("/api/", "/v1/", "/healthz", "/readyz", "/metrics")
_TEXT = {"type": "string"}
_SECONDS = {"type": "number", "minimum": 0}
_WHICH_RUN = TranscriptQuery.model_json_schema()["properties"]
_TEXTS = {"type": "array", "items": _TEXT}


class Endpoint(NamedTuple):
    answer: Any = None  # a type that msgspec can describe
    status: int = 200
    body: Any = None
    parameters: Schema = {}
    media: str = "application/json"
    others: dict[int, str] = {}


_OTLP_PATHS = ("/v1/traces", "/v1/logs", "/v1/metrics")
_OTLP = Endpoint(dict[str, Any], body=dict[str, Any], others={413: "Too large.", 503: "Try again later."})
ENDPOINTS = {
    **{f"POST {path}": _OTLP for path in _OTLP_PATHS},
    "GET /v1/signals/{trace_id}": Endpoint(
        Offer,
        parameters={"wait": _SECONDS, "run": _TEXT, "action": {"enum": ["kill"]}},
        others={204: "There is no signal."},
    ),
    "GET /v1/signals": Endpoint(
        str,
        parameters={
            "service": _TEXTS,
            "trace": _TEXTS,
            "refusals": {"enum": [refusals.VERSION]},
            "flags": {"enum": [flag.VERSION]},
        },
        media="text/event-stream",
    ),
    "GET /v1/stream": Endpoint(
        status=101, parameters={"refusals": {"enum": [refusals.VERSION]}, "flags": {"enum": [flag.VERSION]}}
    ),
    "GET /v1/refusals": Endpoint(dict[str, refusals.Entry], parameters={"digest": _TEXTS}),
    "POST /v1/receipts": Endpoint(status=204, body=Acknowledgement),
    "GET /v1/flags/{trace_id}": Endpoint(
        flag.Flag, parameters={"wait": _SECONDS, "run": _TEXT}, others={204: "The run is not flagged."}
    ),
    "POST /v1/recordings": Endpoint(status=204, body=RecordingPart),
    "GET /api/runs/{trace_id}/transcript": Endpoint(ConversationView, parameters=_WHICH_RUN),
    "GET /api/runs/{trace_id}/otlp": Endpoint(dict[str, Any], parameters=_WHICH_RUN),
    "GET /api/recordings": Endpoint(RecordingList),
    "GET /healthz": Endpoint(str, media="text/plain"),
    "GET /readyz": Endpoint(str, media="text/plain"),
    "GET /metrics": Endpoint(str, media="text/plain"),
    "POST /api/commands": Endpoint(Command, 201, commands.Order, others={204: "That order is not in force."}),
    "GET /api/commands": Endpoint(list[Command]),
    "GET /api/dead-letters": Endpoint(list[DeadLetter]),
    "GET /api/silences": Endpoint(list[Silence]),
    "POST /api/silences": Endpoint(Silence, 201, alerts.NewSilence),
    "POST /api/silences/preview": Endpoint(alerts.Preview, body=alerts.SilenceMatch),
    "POST /api/silences/{id}/end": Endpoint(Silence, body=alerts.Ending),
    "GET /api/alerts/failed": Endpoint(list[alerts.UndeliveredLine]),
    "POST /api/alerts/resend": Endpoint(alerts.Resent, 202, alerts.ResendRequest),
    "POST /api/alerts/dismiss": Endpoint(alerts.Dismissed, 202, alerts.ResendRequest),
    "POST /api/incidents/{id}/accept": Endpoint(
        Incident, body=accepting.Acceptance, others={202: "Accepted, and the incident has not ended yet."}
    ),
    "POST /api/verdicts": Endpoint(Verdict, 201, api.NewVerdict),
    "POST /api/erasures": Endpoint(api.Erased, body=api.NewErasure, others={202: "Saved, and not yet carried out."}),
    "GET /api/openapi.json": Endpoint(dict[str, Any]),
} | {
    f"GET {path}": Endpoint(
        # A view's None is a 404.
        (get_args(view.__annotations__["return"]) or [view.__annotations__["return"]])[0],
        parameters=view.__annotations__["query"].model_json_schema()["properties"],
    )
    for path, view in api.VIEWS.items()
}


@routes.get("/api/openapi.json")
async def get_description(request: web.Request) -> web.Response:
    """This description."""
    return as_json(_description(*request.app.router.routes()) | {"servers": [{"url": prefix_of(request) or "/"}]})


@cache
def _description(*served: web.AbstractRoute) -> Schema:
    components: Schema = {}
    paths: dict[str, Schema] = {}
    for route in served:
        path = route.resource.canonical if route.resource else ""
        if path.startswith(_PREFIXES) and route.method != "HEAD":
            operation = _operation(route.method, path, route.handler.__doc__ or "", components)
            paths.setdefault(path, {})[route.method.lower()] = operation
    schemes = {"token": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "spanwatch", "version": version("spanwatch"), "description": "Times are Unix seconds."},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
        "security": [{"token": []}, {}],
    }


def _operation(method: str, path: str, summary: str, components: Schema) -> Schema:
    endpoint = ENDPOINTS.get(f"{method} {path}", Endpoint())
    named = [part.strip("{}") for part in path.split("/") if part.startswith("{")]
    answer: Schema = {"description": "Done."}
    if endpoint.answer:
        answer["content"] = {endpoint.media: {"schema": _schema(endpoint.answer, components)}}
    operation: Schema = {
        "summary": summary,
        "parameters": [{"name": name, "in": "path", "required": True, "schema": _TEXT} for name in named]
        + [{"name": name, "in": "query", "schema": schema} for name, schema in endpoint.parameters.items()],
        "responses": {str(endpoint.status): answer}
        | {str(status): {"description": text} for status, text in endpoint.others.items()}
        | {"default": {"description": "An error, whose body says why.", "content": {"text/plain": {"schema": _TEXT}}}},
    }
    if endpoint.body:
        content = {"application/json": {"schema": _schema(endpoint.body, components)}}
        if path in _OTLP_PATHS:
            content["application/x-protobuf"] = {}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _schema(kind: Any, components: Schema) -> Schema:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind.model_json_schema()
    (schema,), own = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    components |= own
    return schema
