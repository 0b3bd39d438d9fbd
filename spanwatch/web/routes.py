"""A route is declared once, by its function. The annotations say what it is given and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from inspect import getdoc, isawaitable
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel, ValidationError

from spanwatch.common import authors
from spanwatch.common.errors import UserError
from spanwatch.common.problems import explain
from spanwatch.common.section import Section
from spanwatch.history.store.database import Database
from spanwatch.settings.tokens import Holder
from spanwatch.streams.host import Host
from spanwatch.streams.reading import read_history

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

HOST = web.AppKey("host", Host)
HOLDER = web.RequestKey[Holder | None]("holder")  # of the token or the session that a person or a command sent
OUT_OF_DATE = web.RequestKey("out of date", bool)  # it has read a history that is catching up

FOR_PROGRAMS = ("/api/", "/v1/", "/metrics", "/healthz", "/readyz")  # other paths are the console's
NO_CACHE = {"Cache-Control": "no-store"}
ROUTES: list["Route"] = []

# The console shows these to people, who should not have to read a validator's own words.
_PLAIN = {
    **dict.fromkeys(("int_parsing", "int_parsing_size", "int_type", "int_from_float"), "must be a whole number"),
    **dict.fromkeys(("float_parsing", "float_type", "finite_number"), "must be a number"),
    **dict.fromkeys(("bool_parsing", "bool_type"), "must be true or false"),
    "missing": "must be given",
    "string_type": "must be text",
    "string_too_short": "must not be empty",
    "string_too_long": "must be at most {max_length} characters long",
    "string_pattern_mismatch": "does not have the right form",
    "too_long": "takes at most {max_length} values",
    "literal_error": "must be {expected}",
    "greater_than": "must be more than {gt:,.0f}",
    "greater_than_equal": "must be at least {ge:,.0f}",
    "less_than": "must be less than {lt:,.0f}",
    "less_than_equal": "must be at most {le:,.0f}",
}


@dataclass
class Route:
    """Decorates the function that answers at a path. The fields are what the API's description says of it.

    A function that makes its own response is handed the request. Any other gets its arguments as `Callee` says,
    and fills in the fields by its annotations. What it returns is sent as JSON, and None is a 404.
    One that takes the `Database` runs off the event loop, on a snapshot of history.
    """

    name: str  # such as "GET /api/runs"
    summary: str = ""  # or else the function's docstring
    status: int = 200
    others: dict[int, str] = field(default_factory=dict)  # what each other status means
    parameters: dict[str, Any] = field(default_factory=dict)  # the JSON Schema of each
    query: type[BaseModel] | None = None
    body: Any = None
    also_takes: tuple[str, ...] = ()  # kinds of body, apart from JSON
    answer: Any = None
    media: str = "application/json"
    allow_head: bool = True

    def __call__(self, function: F) -> F:
        self.method, self.path = self.name.split()
        self.summary = self.summary or getdoc(function) or ""
        returned = get_type_hints(function)["return"]
        self.handler: Handler = function
        if returned not in (web.Response, web.StreamResponse):
            self._callee, self.handler = Callee(function), self._handle
            self.answer = get_args(returned)[0] if isinstance(returned, UnionType) else returned
            self.query, self.body = (self._callee.model, None) if self.method == "GET" else (None, self._callee.model)
        ROUTES.append(self)
        return function

    async def _handle(self, request: web.Request) -> web.Response:
        callee = self._callee
        strict = callee.model is not Section  # where there is no parameter, none can be misspelled
        given = await _body(request, self.body) if self.body else parameters(request, callee.model, strict)
        if Database in callee.kinds.values():
            return await read(request, lambda db: self._respond(callee.call(request, given, db)))
        answer = callee.call(request, given)
        return self._respond(await answer if isawaitable(answer) else answer)

    def _respond(self, answer: object) -> web.Response:
        if answer is None:
            raise web.HTTPNotFound(text="not found: it is not stored yet, has expired, or was erased")
        return answer if isinstance(answer, web.Response) else as_json(answer, self.status)


class Callee:
    """A function that names what it needs: the request, the host, history, the parts of its path, and one model."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.kinds = function, get_type_hints(function)
        del self.kinds["return"]
        models = (kind for kind in self.kinds.values() if isinstance(kind, type) and issubclass(kind, BaseModel))
        self.model: type[BaseModel] = next(models, Section)  # of its parameters, or of its body

    def call(self, request: web.Request, given: BaseModel, db: Database | None = None) -> Any:
        at_hand = {web.Request: request, Host: request.app[HOST], Database: db, self.model: given}
        arguments = {name: at_hand[kind] for name, kind in self.kinds.items() if kind in at_hand}
        return self._function(**arguments, **request.match_info)


def parameters(request: web.Request, model: type[BaseModel], strict: bool = True) -> BaseModel:
    """Forms send their blank fields too, so a blank parameter counts as absent unless it names a run."""
    given: dict[str, object] = {}
    for name in request.query:
        if values := [value for value in request.query.getall(name) if value or name == "run"]:
            if field := model.model_fields.get(name):
                given[name] = values if get_origin(field.annotation) is list else values[-1]
            elif strict:
                given[name] = values
    return _validated(model, given)


async def _body(request: web.Request, model: type[BaseModel]) -> BaseModel:
    """A named token's name takes the place of whatever `author` the body gives."""
    fields = msgspec.json.decode(await request.read() or b"{}", type=dict[str, object])
    if (holder := request[HOLDER]) and holder.name and "author" in model.model_fields:
        fields["author"] = authors.verified(holder.name)
    elif isinstance(claimed := fields.get("author"), str):
        fields["author"] = authors.unverified(claimed)
    return _validated(model, fields)


def _validated(model: type[BaseModel], fields: dict[str, object]) -> BaseModel:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise UserError(explain(error, model, words=_PLAIN)) from None


async def read(request: web.Request, view: Callable[[Database], T]) -> T:
    host = request.app[HOST]

    def noting(db: Database) -> T:
        if host.history.problem:
            request[OUT_OF_DATE] = True
        return view(db)

    return await read_history(host, noting)


def as_json(value: object, status: int = 200) -> web.Response:
    return web.json_response(body=msgspec.json.encode(value), status=status, headers=NO_CACHE)
