"""Gives a request its parameters and its view of history."""

from collections.abc import Callable
from typing import TypeVar, get_origin

from aiohttp import web
from pydantic import BaseModel, ValidationError

from spanwatch.common.errors import UserError
from spanwatch.history.store.database import Database
from spanwatch.streams.reading import read_history
from spanwatch.web.bodies import in_plain_words
from spanwatch.web.keys import HOST

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

_OUT_OF_DATE = "history is out of date"


async def read(request: web.Request, view: Callable[[Database], T]) -> T:
    host = request.app[HOST]

    def noting(db: Database) -> T:
        if host.history.problem:
            request[_OUT_OF_DATE] = True
        return view(db)

    return await read_history(host, noting)


async def say_if_out_of_date(request: web.Request, response: web.StreamResponse) -> None:
    if request.get(_OUT_OF_DATE):
        response.headers["Spanwatch-History"] = "catching up"


def parameters(request: web.Request, model: type[M], strict: bool = True) -> M:
    """Forms send their blank fields too, so a blank parameter counts as absent unless it names a run."""
    given: dict[str, object] = {}
    for name in request.query:
        if values := [value for value in request.query.getall(name) if value or name == "run"]:
            if field := model.model_fields.get(name):
                given[name] = values if get_origin(field.annotation) is list else values[-1]
            elif strict:
                given[name] = values
    try:
        return model.model_validate(given)
    except ValidationError as error:
        raise UserError(in_plain_words(error, model)) from None
