"""Turns what went wrong into an answer: a line of text for a program, and a page for a person."""

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from spanwatch.common.errors import UserError
from spanwatch.streams.archive import Unreadable
from spanwatch.streams.host import Unavailable
from spanwatch.web.access import TokenNeeded
from spanwatch.web.agents import otlp
from spanwatch.web.bodies import in_plain_words
from spanwatch.web.console.responses import plain_page, wants_page
from spanwatch.web.console.sign_in import to_sign_in


@web.middleware
async def errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPError as error:
        if not wants_page(request):
            raise
        if isinstance(error, TokenNeeded):
            return to_sign_in(request, error.needed)
        return _refuse(request, error.status, error.text or "")
    except (UserError, msgspec.DecodeError) as error:
        return _refuse(request, 400, str(error))
    except ValidationError as error:
        return _refuse(request, 400, in_plain_words(error))
    except (UnicodeError, RecursionError, web.RequestPayloadError):
        return _refuse(request, 400, "the body cannot be read as JSON")
    except (Unavailable, Unreadable) as error:
        response = _refuse(request, 503, str(error))
        response.headers.update(otlp.RETRY)
        return response


def _refuse(request: web.Request, status: int, problem: str) -> web.Response:
    if wants_page(request):
        return plain_page(request, "error.html", status, problem=problem)
    return web.Response(status=status, text=problem)
