"""Turns a validation error into one line that names the key."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

Location = Sequence[int | str]

# TOML gives a key to the table above it, which catches whoever adds one of these at the end of the file.
_TOP_LEVEL = ("shadow", "load")


def suggestion(word: str, known: Collection[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def explain(
    error: ValidationError, model: type[BaseModel] | None = None, prefix: Location = (), words: Mapping[str, str] = {}
) -> str:
    """Values stay out of it, because some are secrets. `words` replaces pydantic's, by the type of the error."""
    problems = []
    for problem in error.errors()[:5]:
        location = problem["loc"]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] in words:
            message = words[problem["type"]].format_map(problem.get("ctx", {}))
        elif problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            message = "unknown key" + _advice(str(location[-1]), _keys(model, location[:-1]), problem["input"])
        elif model and problem["type"] == "list_type" and isinstance(problem["input"], dict):
            message = "must be a list; a list of tables has [[double brackets]]"
        elif model and problem["type"] in ("dict_type", "model_type", "dataclass_type"):
            message = "must be a table, of keys and their values"
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in (*prefix, *location))
        problems.append(f"{key.removeprefix('.')}: {message}" if key else message)
    return "; ".join(problems)


def _advice(key: str, known: list[str], value: object) -> str:
    if key in _TOP_LEVEL and known:
        return "; it belongs at the top of the file, above the first [table]"
    if key[:1].isdigit() and isinstance(value, dict):
        return '; a name with a dot in it needs quotes, as in "gpt-4.1"'
    return suggestion(key, known) or (f"; the keys here are {', '.join(known)}" if known else "")


def _keys(annotation: Any, location: Location) -> list[str]:
    """The keys that are allowed at `location` within a value of this type."""
    fields = _fields(annotation)
    if not fields:
        # A list, a table or a union: look in its members, both with and without the index that picks one.
        members = get_args(annotation)
        return [key for member in members for key in _keys(member, location) or _keys(member, location[1:])]
    return _keys(fields.get(str(location[0])), location[1:]) if location else list(fields)


def _fields(annotation: Any) -> dict[str, Any]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
    return {name: field.type for name, field in getattr(annotation, "__dataclass_fields__", {}).items()}
