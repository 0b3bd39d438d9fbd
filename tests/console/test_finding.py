"""Finding a run, and reading long tables, in a real browser."""

import json
import re
import shlex
import time
from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import Page, expect

from spanwatch.testing import Trace
from tests.console.steps import output
from tests.docs import blocks
from tests.support.server import Server
from tests.support.waiting import until

RUNS = 230
FIRST = (time.time() - 86400) // 60 * 60  # when the first run began; one began each minute from then on
ZONE = "Asia/Shanghai"
LONG_NAME = "mcp__company_internal_knowledge_base__search_documents_by_"
MOST_EXPENSIVE, LONGEST, MOST_STEPS = 17, 101, 150


def make(number: int) -> Trace:
    dimensions = {"user": f"user-{number}", "tenant": "北京分公司" if number % 10 == 0 else "acme", "plan": "free"}
    trace = Trace("shop", seed=number, start=FIRST + 60 * number, dimensions=dimensions)
    for turn in range(4 if number == MOST_STEPS else 1):
        trace.turn(f"{LONG_NAME}{number}", {"page": turn}, f"hit {turn}", seconds=50 if number == LONGEST else 1)
    return trace.answer(input_tokens=90_000 if number == MOST_EXPENSIVE else 1000).end()


TRACES = [make(number) for number in range(RUNS)]


@pytest.fixture(scope="module")
def server(tmp_path_factory) -> Iterator[Server]:
    server = Server(tmp_path_factory.mktemp("finding"), config="[runs]\ngrace_seconds = 0.2\n")
    try:
        server.start().send(b"".join(trace.protobuf() for trace in TRACES))
        until(lambda: server.get("/api/runs?only=closed").json()["total"] == RUNS)
        yield server
    finally:
        server.stop()


def rows(page: Page):
    return page.locator("main tbody tr")


def short_id(number: int) -> str:
    return TRACES[number].trace_id[:8]


def click(page: Page, name: str) -> None:
    page.locator("main a:visible", has_text=name).first.click()  # by role it is slow, among so many rows


def test_the_search_box_on_any_page_finds_a_run(server, page):
    trace_id = TRACES[7].trace_id
    pasted = [f" {trace_id[:6].upper()} ", f"00-{trace_id}-00f067aa0ba902b7-01", "user-7", "user=user-7"]
    for path, text in zip(("/", "/audit", "/runs/unknown", "/runs?only=killed"), pasted, strict=True):
        page.goto(server.url + path)
        page.get_by_role("searchbox").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(".count")).to_have_text("1 run")
        expect(rows(page)).to_contain_text(short_id(7))
    page.get_by_role("searchbox").fill("北京分公司")
    page.keyboard.press("Enter")
    expect(page.locator(".count")).to_have_text("23 runs")
    click(page, "user-220")
    expect(rows(page)).to_contain_text([short_id(220)])
    click(page, "free")
    expect(page.locator(".count")).to_have_text("1 to 50 of 230 runs")


def test_runs_are_paged_both_ways_and_sorted(server, page):
    page.goto(f"{server.url}/runs")
    for link, count, first in [
        *(("Last", "181 to 230", 49), ("Previous", "131 to 180", 99), ("Next", "181 to 230", 49)),
        *(("Cost", "1 to 50", MOST_EXPENSIVE), ("Took", "1 to 50", LONGEST), ("Steps", "1 to 50", MOST_STEPS)),
        *(("Began", "1 to 50", 229), ("Began", "1 to 50", 0), ("Next", "51 to 100", 50), ("First", "1 to 50", 0)),
    ]:
        click(page, link)
        expect(page.locator(".count")).to_have_text(f"{count} of 230 runs")
        expect(rows(page).first).to_contain_text(short_id(first))
    page.get_by_label("Order").select_option("most_expensive")
    expect(rows(page).first).to_contain_text(short_id(MOST_EXPENSIVE))
    page.get_by_label("Rows").get_by_text("1,000").click()
    expect(rows(page)).to_have_count(RUNS)


def test_times_are_shown_and_typed_in_the_readers_zone(server, browser):
    def local(number: int, form: str = "%Y-%m-%dT%H:%M") -> str:
        return datetime.fromtimestamp(FIRST + 60 * number, ZoneInfo(ZONE)).strftime(form)

    with browser.new_context(timezone_id=ZONE) as context:
        page = context.new_page()
        page.goto(f"{server.url}/runs?order=oldest")
        page.get_by_label("Began from").fill(local(20))
        page.get_by_label("until").fill(local(30))
        page.get_by_role("button", name="Apply").click()
        expect(page.locator(".count")).to_have_text("10 runs")
        expect(page.get_by_label("Began from")).to_have_value(local(20))
        expect(page.get_by_text(ZONE)).to_be_visible()
        with page.expect_response(lambda response: response.request.resource_type == "fetch") as refreshed:
            pass
        refreshed.value.finished()
        expect(rows(page).first.locator("time")).to_have_text(local(20, "%Y-%m-%d %H:%M:%S"))

        spare = {"verb": "spare", "trace_id": TRACES[0].trace_id, "author": "ann", "reason": "Watched"}
        given = datetime.fromtimestamp(server.post("/api/commands", spare).json()["time"], ZoneInfo(ZONE))
        page.goto(f"{server.url}/audit")
        entry = page.get_by_role("listitem").filter(has_text=TRACES[0].trace_id[:8])
        expect(entry.locator("time")).to_contain_text(given.strftime("%Y-%m-%d %H:%M"))


def test_tables_show_more_rows_on_request_and_long_names_whole(server, page):
    for path, before in (("/costs?by=user", 51), ("/costs/changes?by=user&since=1h", 51), ("/tools", 201)):
        page.goto(server.url + path)
        expect(rows(page)).to_have_count(before)
        click(page, "Show up to")
        expect(page.locator("main tbody .name", has_text=re.compile("^(user-|mcp__)"))).to_have_count(RUNS)
    for path in ("/tools", "/costs?by=tool", f"/runs/{TRACES[0].trace_id}"):
        page.goto(server.url + path)
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 700})
            names = page.locator("main .name", has_text=LONG_NAME)
            assert names.count()
            assert not names.evaluate_all("names => names.some(name => name.scrollWidth > name.clientWidth)")


def test_the_whole_navigation_fits_a_phone(server, page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{server.url}/runs?order=longest")
    for control in [*page.locator("aside").get_by_role("link").all(), page.get_by_role("searchbox")]:
        expect(control).to_be_in_viewport(ratio=1)
    expect(rows(page).first.get_by_text("52 s", exact=True)).to_be_visible()  # what the list is sorted by
    assert page.evaluate("document.documentElement.scrollWidth") <= 320


def test_the_api_gives_more_tools_on_request(server):
    counts = [len(server.get(f"/api/tools{limit}").json()["calls"]) for limit in ("", "?limit=1000")]
    assert counts == [200 + 1, RUNS + 1]  # and the one model
    assert len(server.get("/api/agents?limit=1").json()["agents"]) == 1


def test_the_audit_log_shows_more_rows_on_request(server, page):
    for agent in ("one", "two"):
        server.post("/api/silences", {"author": "ann", "reason": "Known", "seconds": 60, "match": {"agent": agent}})
    page.goto(f"{server.url}/audit?limit=1")
    click(page, "Show up to 500 rows")
    expect(page.get_by_text("Known")).to_have_count(2)


@pytest.mark.parametrize(
    ("query", "status"),
    [
        *((f"q={text}", 200) for text in ("%00", "%ED%A0%80", "%7Blow%7D", "...", "a" * 2000, "%3Cb%3E='")),
        *((query, 200) for query in ("began_since=0001-01-01", "began_until=9999-12-31", "order=stored&last=true")),
        *((query, 400) for query in ("q=" + "a" * 2001, "began_since=soon", "order=best", "before=1&after=2")),
    ],
    ids=lambda value: str(value)[:30],
)
def test_odd_addresses_are_answered_or_refused(server, query, status):
    assert [server.get(f"{path}?{query}").status for path in ("/runs", "/api/runs")] == [status, status]


def test_grouping_by_two_names_is_refused(server, page):
    assert server.get("/api/costs/changes?by=model,user").status == 400
    page.goto(f"{server.url}/costs/changes?by=model,user")
    expect(page.get_by_role("main")).to_contain_text("give one grouping")


def test_a_page_whose_cursor_is_gone_says_so(server):
    for path in ("/runs", "/api/runs"):
        answer = server.get(f"{path}?before=999999")
        assert (answer.status, b"no longer stored" in answer.body) == (400, True)


def test_the_command_searches_sorts_and_pages(server):
    first = server.cli("runs", "北京分公司", "--order", "oldest", "--limit", "20", "--began-since", "2d")
    assert TRACES[0].trace_id in first.stdout.splitlines()[1]
    assert first.stderr.startswith("Runs 1 to 20 of 23. Next page: --before ")
    cursor = first.stderr.split()[-1].rstrip(".")
    rest = json.loads(output(server, "runs", "北京分公司", "--order", "oldest", "--before", cursor, "--format", "json"))
    assert [run["trace_id"] for run in rest["runs"]] == [TRACES[number].trace_id for number in (200, 210, 220)]


def test_why_a_detector_is_limited_or_blind_needs_no_hover(shared, page):
    server = shared
    for number in range(10):
        content = ({"q": 1}, "a hit") if number == 0 else ()
        server.send(Trace("sparse", seed=f"sparse {number}").turn("search", *content).answer().end().protobuf())
    page.goto(f"{server.url}/agents?agent=sparse")
    expect(page.locator(".sight", has_text="loop: limited")).to_contain_text("9 of 10 traces lack tool arguments")
    expect(page.locator(".sight", has_text="quality: blind")).to_contain_text("No span has an evaluation score")
    assert "limited  loop, struggle, empty_result: 9 of 10 traces" in output(server, "doctor")


def test_the_examples_in_the_manual_find_runs(server):
    for line in "".join(blocks("guides/reports.md#search", "sh")).replace("alice", "user-7").splitlines():
        program, *words = shlex.split(line)
        if program == "curl":
            found = server.get(words[0].removeprefix("http://127.0.0.1:4318")).body.decode()
        else:
            found = output(server, *words)
        assert TRACES[7].trace_id in found, line


def test_the_command_reads_a_file(server, tmp_path):
    (spans := tmp_path / "spans.jsonl").write_bytes(b"\n".join(trace.json() for trace in TRACES[:3]))
    done = server.cli("runs", "USER-1", "--file", str(spans))
    assert (TRACES[1].trace_id in done.stdout, done.stderr) == (True, "Runs 1 to 1 of 1.\n")
