"""Recorded runs in a real browser."""

import re
import subprocess
import sys
import time
from urllib.request import Request, urlopen

from playwright.sync_api import Page, expect

from spanwatch.web.console.recorded import HELD_HEADER
from tests.console.steps import sign_in
from tests.frameworks.stopping import model_environment
from tests.recording.making import Chat
from tests.support.model import Model
from tests.support.server import SPANWATCH
from tests.support.waiting import until
from tests.transcripts.making import RECORDING, invented, looping, readers, send_and_wait

MARKUP = "</div><img src=x onerror=alert(1)> {{7*7}} **粗体**"
TOKENS = '[server.tokens]\nagent = "a-token"\nreader = "r-token"\ncontent = "c-token"\noperator = "o-token"\n'
LOOPING_AGENT = """
import sys
from pydantic_ai import Agent
from spanwatch.agent import RunKilled, connect

def search_orders(query: str) -> list[str]:
    return ["Order 17: red kettle", "Order 70: blue teapot"]

watch = connect(sys.argv[1], service="shop-agent", record=True)
Agent.instrument_all()
try:
    with watch.run("support") as run:
        Agent("openai-chat:gpt-4o-mini", tools=[search_orders]).run_sync("Where is my blue kettle? TASK-loop-1")
except RunKilled:
    print(run.trace_id)
"""


def fits_wide_and_narrow(page: Page) -> None:
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        boxes = page.locator("html, .talk, .talk .text").evaluate_all(
            "all => all.map(e => e.scrollWidth - e.clientWidth)"
        )
        assert max(boxes) == 0


def test_a_real_frameworks_killed_run_reads_as_a_conversation_and_is_reviewed(serve, page) -> None:
    server = serve()
    with Model() as model:
        command = [sys.executable, "-c", LOOPING_AGENT, server.url]
        done = subprocess.run(command, env=model_environment(model), capture_output=True, text=True, timeout=120)
    trace_id = done.stdout.strip()
    assert trace_id, done.stderr
    until(lambda: server.get(f"/api/runs/{trace_id}").status == 200)
    for path in (f"/runs/{trace_id}", "/review"):
        page.goto(server.url + path)
        expect(page.locator(".speech.user")).to_contain_text("Where is my blue kettle?")
        expect(page.locator(".fold")).to_contain_text("Nothing differed")
        expect(page.get_by_text("Order 70: blue teapot")).to_have_count(1)
        fits_wide_and_narrow(page)
    expect(page.get_by_role("listitem").filter(has=page.locator(".fold")).get_by_role("button")).to_have_text(
        ["Right", "Wrong"]
    )


def test_an_invented_answer_is_marked_and_an_open_page_reads_it_once(shared, page) -> None:
    earlier = len(readers(shared))
    chat = Chat(f"请问退款\u3000{MARKUP}\n{'x' * 300}", dimensions={"session": "s", "user": "ann"})
    chat.turn("find_refund", {"订单": MARKUP}, []).answer("退款单号为 TK-889021。")
    send_and_wait(shared, later := invented(dimensions={"session": "s"}, start=chat.trace.start + 5), chat.trace)

    page.goto(f"{shared.url}/sessions?id=s")
    assert page.locator(".speech.user .text").first.text_content() == f"请问退款\u3000{MARKUP}\n{'x' * 300}"
    expect(page.locator("mark.unsupported")).to_contain_text(["TK-889021", "14 March", "RF-20417"])
    expect(page.locator(".instructions")).to_have_count(1)
    expect(page.locator(".talk img")).to_have_count(0)
    fits_wide_and_narrow(page)
    page.get_by_role("link", name="129.50").click()
    expect(page.locator(".work.result mark:target")).to_have_text("129.5")

    before = len(readers(shared))
    for _ in range(2):
        with page.expect_response("**/sessions?id=s"):
            pass
    expect(page.locator("mark.unsupported")).to_have_count(3)
    assert len(readers(shared)) == before == earlier + 2
    shared.post("/api/erasures", {"dimension": "user", "value": "ann", "author": "dpo"})
    expect(page.locator("mark.unsupported")).to_have_count(2)

    citations = shared.get(f"/api/runs/{later.trace_id}/transcript").json()["citations"]
    assert [one["standing"] for one in citations] == ["quoted", "quoted", "unsupported", "unsupported"]


def test_no_page_shows_content_to_the_reader(serve) -> None:
    server, trace = serve(config=RECORDING + TOKENS), looping("CANARY", dimensions={"session": "s"})
    server.token = "o-token"
    send_and_wait(server, trace)
    pages = [f"/runs/{trace.trace_id}", "/sessions?id=s", "/review"]
    guarded = [f"/runs/{trace.trace_id}/conversation", f"/api/runs/{trace.trace_id}/otlp"]
    server.token = "r-token"
    assert [(b"CANARY" in body, b"sign in" in body) for _, body, _ in map(server.get, pages)] == [(False, True)] * 3
    assert [server.get(path).status for path in guarded] == [403, 403]
    assert readers(server) == []
    server.token = "c-token"
    assert [b"CANARY" in server.get(path).body for path in pages + guarded] == [True] * 5
    assert readers(server) == ["the content token"] * 5


def test_a_report_with_content_needs_no_server(page, tmp_path) -> None:
    (tmp_path / "spans.jsonl").write_bytes(invented(MARKUP).json())
    subprocess.run(
        [*SPANWATCH, "replay", "spans.jsonl", "--html", "report.html", "--content"], cwd=tmp_path, check=True
    )
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator(".speech.user .text")).to_have_text(MARKUP)
    page.get_by_role("link", name="A-48213").click()
    expect(page.locator("mark:target")).to_be_in_viewport()
    fits_wide_and_narrow(page)


def long_chat(question: str, start: float, turns: int = 200) -> Chat:
    """Its prompts hold no history, and no two of its turns are alike."""
    chat = Chat(question, dimensions={"session": "long"}, start=start)
    chat.trace.score("rating", 1)
    for turn in range(turns):
        chat.turn(f"tool_{turn}", {"n": turn}, f"result {turn}")
        del chat.messages[2:]
    return chat


def test_a_long_run_keeps_its_heading_and_its_request_and_offers_the_rest(shared, page) -> None:
    start = time.time() - 3000
    chats = long_chat("Task one", start, turns=30), long_chat("Task two", start + 500)
    traces = [chat.answer("Done.").trace for chat in chats]
    send_and_wait(shared, *traces)
    page.goto(f"{shared.url}/sessions?id=long")
    expect(page.locator(".divider.run, .speech.user .text")).to_contain_text(
        [f"Run {traces[0].trace_id[:8]}", "Task one", f"Run {traces[1].trace_id[:8]}", "Task two"]
    )
    expect(page.get_by_text("result 100", exact=True)).to_have_count(0)
    page.get_by_role("link", name="Show everything").last.click()
    expect(page.get_by_text("result 100", exact=True)).to_have_count(1)


def test_a_session_has_each_finding_at_its_turn_live_links_and_one_placeholder_an_address(shared, page) -> None:
    start = time.time() - 100
    first = Chat("Refund A-48213 to ann@example.com", dimensions={"session": "refund"}, start=start)
    first.turn("refund", {"order": "A-48213"}, {"usd": 129.5}).answer("I sent $129.50, as RF-20417.")
    unrecorded = first.follow_up("Thanks", start=start + 20).answer("You are welcome.")
    second = unrecorded.follow_up("Which reference?", start=start + 40).answer("RF-20417, for A-48213.")
    afresh = Chat("Write to ann@example.com", dimensions={"session": "refund"}, start=start + 60).answer("Sent.")
    for chat in first, second, afresh:
        chat.trace.score("rating", 1)
    send_and_wait(shared, first.trace, second.trace, afresh.trace)

    page.goto(f"{shared.url}/sessions?id=refund")
    expect(page.locator(".divider.run")).to_have_count(3)
    before_findings = page.locator(".turn:has(+ .banner) .text")
    expect(before_findings).to_contain_text(["I sent", "RF-20417, for", "Sent."])
    links = page.locator("a.cited").evaluate_all("all => all.map(a => !!document.getElementById(a.hash.slice(1)))")
    assert links == [True] * 3
    addresses = re.findall(r"\[email \w+\]", page.locator(".talk").inner_text())
    assert (len(addresses), len(set(addresses))) == (2, 1)


def test_review_shows_the_exchange_before_a_mere_yes(shared, page) -> None:
    offer = Chat("Hello").answer("Hi.").follow_up("My kettle leaks").answer("Shall I look for its order?")
    chat = offer.follow_up("Yes", start=time.time() - 30)
    for _ in range(8):
        chat.turn("search_orders", {"query": "kettle"}, ["Order 17"])
    chat.trace.end()
    send_and_wait(shared, chat.trace)
    page.goto(shared.url + "/review")
    expect(page.locator(".speech .text")).to_have_text(["My kettle leaks", "Shall I look for its order?", "Yes"])
    page.get_by_role("link", name="Show everything").click()
    expect(page.locator(".speech .text").first).to_have_text("Hello")


def test_watching_a_live_run_is_one_read_and_signing_out_clears_other_tabs(serve, page) -> None:
    server, chat = serve(config=RECORDING + TOKENS), long_chat("CANARY", time.time() - 30, turns=1)
    server.token = "o-token"
    server.send(chat.trace.protobuf())
    server.post("/api/commands", {"verb": "kill", "trace_id": chat.trace.trace_id, "reason": "look", "author": "ann"})
    until(lambda: server.get("/api/recordings").json()["recordings"])
    address = f"{server.url}/runs/{chat.trace.trace_id}/conversation"
    page.goto(address)
    sign_in(page, "c-token")
    for word in ("two", "three"):
        server.send(chat.turn(word, {}, f"result {word}").trace.protobuf(slice(-2, None)))
        expect(page.get_by_text(f"result {word}")).to_be_visible()
    assert readers(server) == ["the content token"]

    # A program cannot keep its first read out of the log by posing as an open page.
    assert "CANARY" in page.request.get(address, headers={HELD_HEADER: "x"}).text()
    posing = Request(address, headers={HELD_HEADER: "x", "Authorization": "Bearer o-token"})
    assert b"CANARY" in urlopen(posing).read()
    until(lambda: readers(server) == ["the operator token", "the content token"])

    page.get_by_text("CANARY").select_text()  # which stops its updates
    other = page.context.new_page()
    other.goto(server.url)
    other.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You are signed out")).to_be_visible()
    assert "CANARY" not in page.content()
