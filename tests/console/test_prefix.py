"""The console behind a real reverse proxy, under a path prefix."""

import re
from urllib.parse import quote, urlsplit

import pytest
from playwright.sync_api import expect

from spanwatch.web.console.rendering import STATIC
from tests.console.steps import QUICK, TOKENS, looping, order
from tests.support.programs import free_port
from tests.support.proxy import nginx
from tests.support.waiting import until

PREFIX = "/ops/watch"
PROXIES = {
    "strips": "proxy_pass {server}/;",
    "keeps": "proxy_pass {server};",
    "announces": f"proxy_pass {{server}}/; proxy_set_header X-Forwarded-Prefix {PREFIX};",
}
UNKEYED_BUTTONS = ":is(li, tr, .banner):not([data-key]) button[data-post]"
ADDRESSES = """nodes => nodes.flatMap(node =>
    ["href", "src", "action", "data-post"].map(name => node.getAttribute(name)).filter(Boolean))"""


def test_no_template_writes_an_address_without_link():
    for template in (STATIC.parent / "templates").iterdir():
        assert not re.findall(r"""(?:href|src|action|data-post)=["']/.*""", template.read_text()), template.name


@pytest.mark.parametrize("kind", ["strips", "keeps", pytest.param("announces", marks=pytest.mark.slow)])
def test_every_address_stays_under_the_prefix(kind, serve, receiver, page, tmp_path):
    port = free_port()
    root = f"http://127.0.0.1:{port}{PREFIX}"
    public_url = "" if kind == "announces" else f'[server]\npublic_url = "{root}/"\n'
    server = serve("--webhook", receiver.url, config=QUICK + public_url)
    missing = []
    page.on("response", lambda response: response.status >= 400 and missing.append(response.url))
    with nginx(tmp_path / "nginx", port, f"location {PREFIX}/ {{ {PROXIES[kind].format(server=server.url)} }}"):
        server.url = root
        page.goto(root)
        expect(page.get_by_text(f"{PREFIX}/v1/traces")).to_be_visible()
        server.send((trace := looping(9, dimensions={"session": "s/1", "tenant": "acme"})).protobuf())
        server.send(looping(1).answer().end().protobuf())
        expect(page.get_by_role("heading", name="Live runs")).to_be_visible()  # with no reload
        until(lambda: server.get("/api/costs").json()["rows"])
        if public_url:
            assert receiver.wait(detector="loop")[0]["links"]["run"].startswith(f"{root}/runs/{trace.trace_id}")
        assert server.get("/api/openapi.json").json()["servers"] == [{"url": PREFIX}]

        if kind == "keeps":
            assert server.cli("spare", trace.trace_id, "--reason", "It polls").returncode == 0
            server.post("/api/silences", {"author": "a", "reason": "r", "seconds": 600, "match": {"agent": "*"}})
            assert {"runs", "incidents", "sessions", "costs", "audit"} <= crawl(page, f"http://127.0.0.1:{port}")
        page.goto(f"{root}/review")
        order(page, "Pause automatic kills", reason="Deploy", author="ann")
        expect(page.get_by_text("paused automatic kills")).to_be_visible()
    assert [url for url in missing if "favicon" not in url] == []


@pytest.mark.parametrize("prefix", ["/sign-in-here", "/北京"])
def test_a_prefix_changes_nothing_about_who_may_enter(prefix, serve):
    server = serve(config=f'[server]\npublic_url = "https://ops.example.com{prefix}"\n{TOKENS}')
    paths = [quote(prefix) + path for path in ("", "/", "/api/runs", "/healthz")]
    assert [server.get(path).status for path in paths] == [401, 401, 401, 200]
    server.token = "looker"
    assert [server.get(path).status for path in paths] == [200] * 4


def crawl(page, origin):
    """Opens one page of each shape that the overview leads to, and returns the sections that it saw."""
    waiting, seen = [f"{PREFIX}/"], set()
    while waiting:
        assert page.goto(origin + waiting.pop()).ok
        assert page.locator(UNKEYED_BUTTONS).count() == 0, page.url
        for address in page.locator("*").evaluate_all(ADDRESSES):
            assert address.startswith((f"{PREFIX}/", "#")), (page.url, address)
            shape = re.sub(r"[0-9a-f]{12,}", "ID", urlsplit(address).path.removeprefix(PREFIX))
            if shape and shape not in seen and not shape.startswith(("/api/", "/static/", "/sign-")):
                seen.add(shape)
                waiting.append(address)
    return {shape.split("/")[1] for shape in seen}
