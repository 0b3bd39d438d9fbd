"""The templates, and the functions that they format and link with."""

from contextvars import ContextVar
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic import BaseModel

from spanwatch.common import clock, figures
from spanwatch.common.terminal import plain
from spanwatch.detectors.builtin.budget.balances import used_and_left
from spanwatch.detectors.wording import amount
from spanwatch.history.views.changes import Change, iso
from spanwatch.history.views.costs import BUILT_IN, PREFIX, CostRow
from spanwatch.history.views.query import moment
from spanwatch.web.console.plot import ceiling, plot

STATIC = Path(__file__).parent / "static"
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
ROOT = ContextVar("root", default="")  # the path prefix of the request that is being answered


def link(path: str, **query: Any) -> str:
    """Every address in a page comes from here, so that it works behind a proxy's path prefix."""
    given = urlencode({name: value for name, value in query.items() if value not in (None, "", [])}, doseq=True)
    return ROOT.get() + (f"{path}?{given}" if given else path)


def unpaged(query: BaseModel) -> dict[str, Any]:
    """What a link from a page carries along. Another filter or order starts at its first page."""
    return query.model_dump(exclude_defaults=True, exclude={"before", "after", "last"})


def run_link(trace_id: str, run_id: str | None = None, **query: Any) -> str:
    return link(f"/runs/{quote(trace_id, safe='')}", run=run_id, **query)


def counted_runs(by: str, row: CostRow | Change, agent: str | None, since: float, until: float | None) -> str | None:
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


def _relative(moment: float) -> str:
    seconds = clock.now() - moment
    if abs(seconds) < 60:
        return "just now" if seconds > -5 else "in under a minute"
    unit, size = next(pair for pair in (("d", 86400), ("h", 3600), ("min", 60)) if abs(seconds) >= pair[1])
    return f"{seconds / size:.0f} {unit} ago" if seconds > 0 else f"in {-seconds / size:.0f} {unit}"


def _part(value: float | None, whole: float | None) -> str:
    """A length within an SVG. Attributes may hold these, where the content policy would refuse a style."""
    return f"{min(max(100 * value / whole, 0), 100):.2f}%" if value and whole else "0"


def _visible(value: object) -> object:
    """Escaping keeps markup inert. This does the same for control characters and direction marks."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals |= {"link": link, "run_link": run_link, "counted_runs": counted_runs, "part": _part}
templates.globals |= {"unpaged": unpaged, "used_and_left": used_and_left, "plot": plot}
templates.globals["modules"] = sorted(file.name for file in STATIC.glob("*.js") if file.name != "door.js")
templates.filters |= {"moment": moment, "relative": _relative, "ceiling": ceiling, "amount": amount}
templates.filters |= {
    name: getattr(figures, name)
    for name in ("money", "money_change", "cost", "number", "short", "percent", "duration", "measure", "utc")
}
