"""The console in a real browser, as a person uses it."""

import re
import subprocess
import time
from urllib.parse import quote

from playwright.sync_api import expect

from spanwatch.testing import Trace
from tests.console.steps import QUICK, looping, order
from tests.support.server import SPANWATCH
from tests.support.waiting import until

MARKUP = "</title><img src=x onerror=alert(1)>\"'{{7*7}}"
CUT_OFF = "all => all.filter(one => one.scrollWidth > one.clientWidth).map(one => one.textContent.slice(0, 80))"


def test_from_an_alert_to_the_run_then_a_kill_a_verdict_and_a_silence(serve, receiver, page):
    server = serve("--webhook", receiver.url, config='[[policy]]\ndetector = "loop"\nmax_action = "notify"\n')
    page.goto(server.url)
    expect(page.get_by_text(f"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT={server.url}/v1/traces")).to_be_visible()

    trace = looping(9, dimensions={"session": "s/1"})
    server.send(trace.protobuf())
    expect(page.get_by_role("heading", name="Live runs")).to_be_visible()  # with no reload
    links = receiver.wait(detector="loop")[0]["links"]
    page.goto(links["run"])
    expect(page.locator(".tag.loop")).to_have_text(["new", *(f"stuck {count}" for count in range(1, 9))])
    expect(page.locator("tr.remark").first).to_contain_text("loop")

    assert server.signal(trace.trace_id) is None
    order(page, "Kill", reason="It is stuck", author="ann")
    signal = server.signal(trace.trace_id, 30, "kill")
    assert (signal["detector"], signal["author"]) == ("operator", "ann")
    server.post("/v1/receipts", {"signal_id": signal["id"], "trace_id": trace.trace_id, "status": "stopped"})
    expect(page.locator(".receipt")).to_contain_text("confirmed the stop")

    page.get_by_role("link", name="session s/1").click()
    expect(page.get_by_role("row").filter(has_text="shop")).to_contain_text("killed")
    page.get_by_role("link", name=re.compile("^Review")).click()
    page.get_by_role("button", name="Right").click()  # the name is remembered
    expect(page.get_by_text("Nothing to review.")).to_be_visible()
    [verdict] = server.get("/api/verdicts").json()["verdicts"]
    assert (verdict["finding_id"], verdict["right"], verdict["author"]) == (signal["id"], True, "ann")

    page.goto(links["incident"])
    expect(order(page, "Silence", reason="Known")).to_be_hidden()
    [silence] = until(lambda: server.get("/api/silences").json())
    assert silence["match"].items() >= {"agent": "shop", "detector": "loop"}.items()
    page.get_by_role("link", name="Silences").click()
    expect(order(page, "Add a silence", match="agnet=x", reason="Typo").get_by_role("alert")).to_contain_text(
        "did you mean 'agent'"
    )
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="End").click()
    expect(page.get_by_text("No alert is silenced.")).to_be_visible()
    page.get_by_role("link", name="Audit log").click()
    for event in ("order to kill", "kill", "silence", "end of silence"):
        expect(page.get_by_text(event, exact=True)).to_be_visible()

    server.kill()
    expect(page.get_by_text("Offline")).to_be_visible()


def test_span_text_stays_text_and_every_page_fits_a_phone(serve, page, tmp_path):
    server = serve(config=QUICK)
    text = MARKUP + "\x1b[31m\u202e" + "w" * 60
    trace = looping(9, text, text, dimensions={"session": text, "user": text, "odd<b>": text})
    trace.model(text).tool(text, failed=True, attributes={"error.type": text}).end()
    server.send(trace.protobuf())
    server.post("/api/silences", {"author": text, "reason": text, "seconds": 60, "match": {"tool": text}})
    server.post("/api/commands", {"verb": "spare", "author": text, "reason": text, "session": text})
    until(lambda: server.get("/api/costs").json()["rows"])
    incident = until(lambda: server.get("/api/incidents").json()["firing"])[0]["id"]
    (tmp_path / "spans.json").write_bytes(trace.json())
    subprocess.run([*SPANWATCH, "replay", "spans.json", "--html", "report.html"], cwd=tmp_path, check=True)

    paths = ["/", "/runs", f"/runs/{trace.trace_id}", f"/sessions?id={quote(text)}", "/silences", "/review", "/audit"]
    paths += ["/incidents", f"/incidents/{incident}", "/agents", "/tools", "/costs?by=tool", "/costs?by=odd<b>"]
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    for url in [*(server.url + path for path in paths), (tmp_path / "report.html").as_uri()]:
        assert page.goto(url).ok
        shown = page.get_by_role("main").text_content()
        assert MARKUP in shown, url
        assert not {"\x1b", "\u202e"} & set(page.content()), url
        assert page.locator("main img").count() == 0, url
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.locator("html, .scroll, .tag").evaluate_all(CUT_OFF) == [], (url, width)
        assert all(name.bounding_box()["width"] > 140 for name in page.locator(".runs .name").all()), url
    assert page.locator("details[open] .waterfall tr.tool").count() == 10
    assert [url for url in requested if not url.startswith((server.url, tmp_path.as_uri()))] == []


def test_from_advice_to_its_causes_and_a_runs_context(serve, page):
    server, trace = serve(config=QUICK), Trace("shop", start=time.time() - 10).turn(MARKUP, 1, "page")
    server.send(trace.model(input_tokens=21_050).answer(input_tokens=21_100).end().protobuf())
    page.goto(f"{server.url}/costs")
    advice = page.locator("#advice li").filter(has_text="Capping")
    expect(advice).to_contain_text(f"Capping {MARKUP} at 2,000 tokens would have saved $0.09")
    advice.get_by_text("Method").click()
    expect(advice.get_by_text("growth of the next call's input")).to_be_visible()
    advice.get_by_role("link", name="shop").click()
    expect(page.get_by_role("row").filter(has_text="(fixed prompt)")).to_contain_text("3k")
    page.goto(f"{server.url}/runs/{trace.trace_id}")
    expect(page.locator(".growth rect.tool-1")).to_have_count(2)
    expect(page.locator(".growth footer")).to_contain_text(f"{MARKUP} 92.7%")
