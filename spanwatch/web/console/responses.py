"""What every page is sent with, and the pages that stand outside the console's frame."""

from aiohttp import web

from spanwatch.web.console.links import ROOT
from spanwatch.web.console.rendering import templates
from spanwatch.web.prefix import own_path, prefix_of

HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_FOR_PROGRAMS = ("/api/", "/v1/", "/metrics", "/healthz", "/readyz")


def html_response(text: str, status: int) -> web.Response:
    return web.Response(text=text, status=status, content_type="text/html", headers=HEADERS)


def wants_page(request: web.Request) -> bool:
    """Whether a person will read the answer. Some HTTP clients ask for HTML by default, so the path counts too."""
    return "text/html" in request.headers.get("Accept", "") and not own_path(request).startswith(_FOR_PROGRAMS)


def plain_page(request: web.Request, template: str, status: int, **context: object) -> web.Response:
    """A page that needs neither a token nor history."""
    ROOT.set(prefix_of(request))
    return html_response(templates.get_template(template).render(context, status=status), status)
