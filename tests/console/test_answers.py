"""What the console says of an answer's details and of a run's ending, in a real browser."""

from playwright.sync_api import expect

from tests.recording.making import Chat
from tests.transcripts.making import send_and_wait


def test_only_the_same_detail_is_linked_and_what_is_worked_out_shows_its_working(shared, page) -> None:
    chat = Chat("I bought 3 kettles on 2026-12-14.")
    chat.turn("get_order", {}, {"price": 24.5}).turn("find_refund", {}, [])
    chat.answer("Your 3 kettles at $24.50 cost $73.50. You got $14 back on 2026-12-03.")
    send_and_wait(shared, chat.trace)

    page.goto(f"{shared.url}/runs/{chat.trace.trace_id}")
    expect(page.locator("a.cited")).to_have_text(["24.50"])
    expect(page.locator("mark.derived")).to_have_text(["73.50 worked out: 24.5 \u00d7 3"])
    expect(page.locator("mark.unsupported")).to_have_text(["14 no source", "2026-12-03 no source"])


def test_the_agents_page_counts_an_unfinished_run_as_failed_and_says_so(shared, page) -> None:
    send_and_wait(shared, Chat("Send it back.", agent="returns").answer("Now I'll create the label:").trace)

    page.goto(f"{shared.url}/agents?agent=returns")
    figure = page.locator(".figures > *").filter(has_text="Succeeded")
    expect(figure).to_contain_text("Succeeded 0%", use_inner_text=True, ignore_case=True)
    expect(figure).to_contain_text("or else by how they ended")
