"""Live pages: nothing moves under the user, each press acts once, and a page says when it is behind."""

import re
import secrets

import pytest
from playwright.sync_api import expect

from tests.console.steps import QUICK, looping, order
from tests.support.server import Server
from tests.support.waiting import until


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("live"), config=QUICK)
    try:
        yield server.start()
    finally:
        server.kill()


@pytest.fixture
def server(running):
    """Each test leaves it with no silence, order or run."""
    yield running
    for one in running.get("/api/silences").json():
        running.post(f"/api/silences/{one['id']}/end", {})
    for one in running.get("/api/commands").json():
        running.post("/api/commands", {"verb": "resume", "order_id": one["id"], "author": "ann"})
    for one in running.get("/api/runs").json()["runs"]:
        erasure = {"dimension": "user", "value": one["dimensions"]["user"], "author": "ann"}
        assert running.post("/api/erasures", erasure).json()["done"]


def visitors_run(agent):
    return looping(1, agent, dimensions={"user": secrets.token_hex(4)})


def kill(server, agent):
    server.send((trace := visitors_run(agent)).protobuf())
    server.post("/api/commands", {"verb": "kill", "trace_id": trace.trace_id, "author": "ann", "reason": agent})
    until(lambda: agent in [one["agent"] for one in server.get("/api/review").json()["kills"]])


def silence(server, agent):
    server.post("/api/silences", {"author": "ann", "reason": agent, "seconds": 600, "match": {"agent": agent}})


def pause(server, agent):
    server.post("/api/commands", {"verb": "pause", "agent": agent, "author": "ann", "reason": "Deploy"})


def verdicts(server):
    return {one["agent"]: one["right"] for one in server.get("/api/verdicts").json()["verdicts"]}


def visit(page, server, path):
    page.add_init_script("localStorage.author = 'bob'")
    page.goto(server.url + path)


def next_refresh(page):
    """Skips the wait for it, and returns once the page has taken it in."""
    for _ in range(2):
        with page.expect_response(page.url) as answer:
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        answer.value.finished()


def row(page, text):
    return page.locator("main [data-key]").filter(has_text=text).first


def button(page, text, name):
    return row(page, text).get_by_role("button", name=name, exact=True)


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def press_again_and_again(page, target):
    """A double click, and a slow one after the page has caught up with the server."""
    place = middle(target)
    page.mouse.dblclick(*place)
    expect(page.locator("[data-gone][data-acted]").first).to_be_visible()
    page.mouse.click(*place)
    next_refresh(page)
    assert middle(page.locator("[aria-pressed=true]").first) == pytest.approx(place, abs=1)


def test_a_verdict_is_given_once_and_its_row_stays_with_an_undo(server, page):
    for agent in ("alpha", "beta", "gamma"):
        kill(server, agent)
    visit(page, server, "/review")
    press_again_and_again(page, button(page, "gamma", "Wrong"))
    assert verdicts(server) == {"gamma": False}
    button(page, "gamma", "Undo").click()
    expect(button(page, "gamma", "Undo")).to_be_hidden()
    assert verdicts(server) == {}
    assert len(server.get("/api/review").json()["kills"]) == 3

    button(page, "beta", "Right").focus()
    page.keyboard.press("Enter")
    expect(row(page, "beta")).to_have_attribute("data-gone", "")
    page.keyboard.press("Enter")
    next_refresh(page)
    expect(button(page, "beta", "Right")).to_be_focused()
    assert verdicts(server) == {"beta": True}
    assert server.cli("review", "--undo", row(page, "beta").get_attribute("data-key")).returncode == 0
    assert verdicts(server) == {}


def test_ending_a_silence_or_a_pause_acts_on_one_and_can_be_undone(server, page):
    for agent in ("alpha", "beta"):
        silence(server, agent)
    visit(page, server, "/silences")

    ends = {one["reason"]: one["until"] for one in server.get("/api/silences").json()}
    for _ in range(2):  # the row goes on to stand for the silence that the undo makes
        press_again_and_again(page, button(page, "alpha", "End"))
        assert [one["reason"] for one in server.get("/api/silences").json()] == ["beta"]
        button(page, "alpha", "Undo").click()
        expect(page.locator("[data-gone]")).to_have_count(0)
        assert {one["reason"]: one["until"] for one in server.get("/api/silences").json()} == pytest.approx(
            ends, abs=60
        )
    expect(page.locator("main [data-key]")).to_have_count(2)

    for agent in ("gamma", "delta"):
        pause(server, agent)
    page.goto(f"{server.url}/runs")
    press_again_and_again(page, button(page, "gamma", "Resume"))
    assert [one["agent"] for one in server.get("/api/commands").json()] == ["delta"]
    button(page, "gamma", "Undo").click()
    until(lambda: {one["agent"] for one in server.get("/api/commands").json()} == {"gamma", "delta"})


def test_a_double_click_resends_one_notification_once(serve, receiver, page):
    server, receiver.status = serve("--webhook", receiver.url), 400
    for agent in ("alpha", "beta"):
        server.send(looping(9, agent).protobuf())
    until(lambda: [one["status"] for one in server.get("/api/alerts/failed").json()].count("given up") >= 2)
    receiver.status = 200
    visit(page, server, "/silences")
    press_again_and_again(page, page.get_by_role("button", name="Resend", exact=True).first)
    expect(page.get_by_role("button", name="Resent")).to_have_count(1)
    resends = [one for one in server.get("/api/audit").json()["entries"] if one["event"] == "resend"]
    assert [one["by"] for one in resends] == ["bob"]


@pytest.mark.parametrize("device", ["mouse", "keyboard", "touch"])
def test_neither_a_new_kill_nor_a_warning_moves_a_row_under_the_user(server, browser, device):
    kill(server, "alpha")
    phone = {"has_touch": True, "is_mobile": True, "viewport": {"width": 390, "height": 800}}
    with browser.new_context(**phone if device == "touch" else {}) as context:
        visit(page := context.new_page(), server, "/review")
        target = button(page, "alpha", "Wrong")
        if device == "mouse":
            target.hover()
        elif device == "keyboard":
            target.focus()
        place = middle(target)
        kill(server, "beta")
        pause(server, "gamma")
        next_refresh(page)
        expect(page.get_by_text("There are changes")).to_be_visible()
        assert middle(target) == pytest.approx(place, abs=1)
        expect(row(page, "beta")).to_have_count(0)
        page.get_by_role("button", name="Show changes").click()
        expect(row(page, "beta")).to_be_visible()
        expect(page.get_by_text("paused automatic kills")).to_be_in_viewport()
        expect(page.get_by_text("There are changes")).to_be_hidden()


def test_a_list_waits_under_the_pointer_and_goes_on_when_it_leaves(server, page):
    server.send(visitors_run("alpha").protobuf())
    pause(server, "gamma")
    visit(page, server, "/runs")
    (link := page.get_by_role("link", name="alpha")).hover()
    place = middle(link)
    server.send(visitors_run("beta").protobuf())
    server.post("/api/commands", {"verb": "resume", "agent": "gamma", "author": "ann", "reason": "Done"})
    expect(page.get_by_text("paused automatic kills")).to_be_hidden()
    expect(page.get_by_text("There are changes")).to_be_visible()
    assert middle(link) == pytest.approx(place, abs=1)
    page.mouse.move(5, 5)
    expect(page.get_by_role("link", name="beta")).to_be_visible()
    expect(page.get_by_text("Live", exact=True).first).to_be_visible()


def test_selected_text_pauses_the_page_and_back_restores_the_agent_picker(server, page):
    server.send(visitors_run("alpha").answer().end().protobuf())
    until(lambda: server.get("/api/costs").json()["rows"])
    visit(page, server, "/costs")
    page.get_by_label("Agent", exact=True).select_option("alpha")
    expect(page).to_have_url(re.compile("agent=alpha"))
    page.go_back()
    expect(page.get_by_label("Agent", exact=True)).to_have_value("")

    page.get_by_role("heading", name="Cost", exact=True).select_text()
    expect(page.get_by_text("Paused", exact=True)).to_be_visible()
    expect(page.get_by_text("Live", exact=True)).to_be_hidden()
    pause(server, "gamma")
    page.get_by_role("button", name="Update now").click()
    expect(page.get_by_text("paused automatic kills")).to_be_visible()


def test_failures_are_put_into_words_and_a_retry_acts_once(server, page):
    visit(page, server, "/silences")
    dialog = order(page, "Add a silence", match="agent=north\nagent=south", reason="  ")
    expect(dialog.get_by_role("alert")).to_have_text("Reason: must not be empty.")
    expect(dialog).to_contain_text("It matches no incident")
    dialog.get_by_label("Reason").fill("Known")

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    for failure, words in [
        (lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>nginx</h1>"), "Try again"),
        (lose_the_answer, "spanwatch did not answer"),
    ]:
        page.route("**/api/silences", failure, times=1)
        dialog.get_by_role("button", name="Add a silence").click()
        expect(dialog.get_by_role("alert")).to_contain_text(words)
    dialog.get_by_role("button", name="Add a silence").click()
    expect(dialog).to_be_hidden()
    assert [one["match"] for one in server.get("/api/silences").json()] == [{"agent": ["north", "south"]}]

    for path, words in [("/audit?limit=x", "must be a whole number"), ("/nowhere", "There is no such page")]:
        page.goto(server.url + path)
        expect(page.get_by_text(words)).to_be_visible()


def test_a_page_says_that_it_is_behind_and_goes_on_at_once_after_one_slow_answer(server, browser, request):
    page = browser.new_page()  # with the real pause between updates
    request.addfinalizer(page.close)
    page.clock.install()
    visit(page, server, "/silences")
    waiting = []
    page.route("**/silences", lambda route: waiting.append(route), times=1)
    with page.expect_request("**/silences"):
        page.clock.run_for(2000)
    page.clock.fast_forward(10_000)
    expect(page.get_by_text("Behind", exact=True)).to_be_visible()
    expect(page.get_by_text("Live", exact=True)).to_be_hidden()
    waiting[0].continue_()
    expect(page.get_by_text("Live", exact=True)).to_be_visible()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 1)
    silence(server, "later")
    page.clock.run_for(2000)
    expect(row(page, "later")).to_be_visible()


def test_a_reviewer_is_told_of_anothers_verdict_before_overruling_it(server, page):
    kill(server, "shop")
    visit(page, server, "/review")
    button(page, "shop", "Wrong").hover()
    [judged] = server.get("/api/review").json()["kills"]
    server.post("/api/verdicts", {"finding_id": judged["id"], "right": True, "author": "ann"})
    button(page, "shop", "Wrong").click()
    expect(page.get_by_role("alert")).to_contain_text("Meanwhile, ann has marked this right")
    assert verdicts(server) == {"shop": True}
    page.get_by_role("dialog").get_by_role("button", name="Wrong").click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert verdicts(server) == {"shop": False}
    page.goto(f"{server.url}/runs/{judged['trace_id']}")
    expect(page.locator(".actions small")).to_have_text("bob")
