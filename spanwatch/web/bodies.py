"""What the API's requests and answers have in common."""

import secrets
from hashlib import sha256
from typing import Annotated

import msgspec
from aiohttp import web
from pydantic import BaseModel, StringConstraints, ValidationError

from spanwatch.common.problems import explain

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=500)]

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


def in_plain_words(error: ValidationError, model: type[BaseModel] | None = None) -> str:
    return explain(error, model, words=_PLAIN)


def new_id(request: web.Request, digits: int) -> str:
    """A request that is sent again with the same Idempotency-Key gets the same id."""
    key = request.headers.get("Idempotency-Key") or secrets.token_hex()
    return sha256(key.encode(errors="replace")).hexdigest()[:digits]


def as_json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(
        body=body, status=status, content_type="application/json", headers={"Cache-Control": "no-store"}
    )
