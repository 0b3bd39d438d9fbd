"""The console's addresses."""

from contextvars import ContextVar
from typing import Any, Protocol
from urllib.parse import quote, urlencode

from pydantic import BaseModel

from spanwatch.history.views.changes import iso
from spanwatch.history.views.costs import BUILT_IN, PREFIX

ROOT = ContextVar("root", default="")  # the path prefix of the request that is being answered


class NamedRow(Protocol):
    name: str
    rest: bool


def link(path: str, **query: Any) -> str:
    """Every address in a page comes from here, so that it works behind a proxy's path prefix."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "", [])}, doseq=True)
    return ROOT.get() + (f"{path}?{given}" if given else path)


def unpaged(query: BaseModel) -> dict[str, Any]:
    """What a link from a page carries along. Another filter or order starts at its first page."""
    return query.model_dump(exclude_defaults=True, exclude={"before", "after", "last"})


def run_link(trace_id: str, run_id: str | None = None, **query: Any) -> str:
    return link(f"/runs/{quote(trace_id, safe='')}", run=run_id, **query)


def counted_runs(by: str, row: NamedRow, agent: str | None, since: float, until: float | None) -> str | None:
    """The runs that a row of a cost table counted, most expensive first. None if no filter picks just those."""
    dimension = by.removeprefix(PREFIX)
    if by in ("agent", "model", "tool") and row.name and not row.rest:
        chosen = {by: row.name}
    elif by in BUILT_IN or not row.name:
        return None
    elif not row.rest:
        chosen = {"where": f"{dimension}={row.name}"}
    elif row.name == "(none)":
        chosen = {"without": dimension}
    else:
        return None
    period = {"since": iso(since) if since > 0 else None, "until": until and iso(until)}
    return link("/runs", **{"agent": agent} | chosen | period, only="closed", order="most_expensive")
