"""An on-call engineer's main flows, set up as the manual says: with named tokens, behind nginx, under a prefix."""

import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.console.steps import looping, order, sign_in
from tests.docs import blocks
from tests.support.programs import free_port
from tests.support.proxy import nginx
from tests.support.waiting import until

SECRETS = {"AGENT_TOKEN": "sender", "READER_TOKEN": "looker", "ANN_TOKEN": "anns-own", "LI_TOKEN": "lis-own"}


def forwarding_worker(workers):
    """The one that is not the control process: it alone refuses a request that has been forwarded already."""

    def statuses():
        return [worker.request("GET", "/api/silences", None, {"Spanwatch-Forwarded": "1"}).status for worker in workers]

    until(lambda: sorted(statuses()) == [200, 503] and all(worker.get("/").status == 200 for worker in workers), 120)
    return workers[statuses().index(503)]


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def server(request, serve, tmp_path):
    """Its `url` leads through the proxy, and on Kafka through the worker that has to ask the other."""
    port = free_port()
    _, tokens, public_url = blocks("operate/server.md", "toml")
    config = public_url.replace("https://ops.example.com", f"http://127.0.0.1:{port}") + tokens
    flags = ["--kafka", request.getfixturevalue("kafka")] if request.param == "kafka" else []
    workers = [serve(*flags, config=config, env=SECRETS) for _ in range(2 if flags else 1)]
    for worker in workers:
        worker.token = "lis-own"
    server = forwarding_worker(workers) if flags else workers[0]
    (location,) = blocks("operate/server.md", "nginx")
    with nginx(tmp_path / "nginx", port, location.replace("127.0.0.1:4318", server.http)) as proxy:
        server.url = f"{proxy}/spanwatch"
        yield server


def go_to(page, section):
    page.get_by_role("navigation", name="Sections").get_by_role("link", name=re.compile(f"^{section}")).click()
    expect(page.get_by_role("heading", name=section, exact=True)).to_be_visible()


def find_and_open(page, text, agent):
    page.get_by_role("searchbox").fill(text)
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"q={text}"))
    page.get_by_role("main").get_by_role("link", name=agent, exact=True).click()


def test_sign_in_find_kill_spare_judge_silence_and_audit(server, page):
    for agent, user in [("stuck", "u-1"), ("patient", "u-2")]:
        server.send(looping(1, agent, dimensions={"user": user}).protobuf())
    until(lambda: len(server.get("/api/runs").json()["runs"]) == 2)
    page.goto(f"{server.url}/runs")
    sign_in(page, "looker")
    assert [cookie["path"] for cookie in page.context.cookies()] == [urlsplit(server.url).path]

    find_and_open(page, "u-1", "stuck")
    order(page, "Kill", reason="It is stuck", token="anns-own")
    expect(page.locator(".receipt")).to_contain_text("ann (verified) sent a kill")
    find_and_open(page, "u-2", "patient")
    expect(order(page, "Spare", reason="It polls")).to_be_hidden()
    expect(page.get_by_role("button", name="Lift")).to_be_visible()

    go_to(page, "Review")
    for press, verdicts in [("Wrong", [False]), ("Undo", []), ("Right", [True])]:
        page.get_by_role("button", name=press).dblclick()
        until(lambda: [one["right"] for one in server.get("/api/verdicts").json()["verdicts"]] == verdicts)  # noqa: B023
        expect(page.locator("[aria-busy]")).to_have_count(0)

    go_to(page, "Silences")
    expect(order(page, "Add a silence", match="agent=stuck", reason="Known")).to_be_hidden()
    page.get_by_role("button", name="End", exact=True).dblclick()
    expect(page.get_by_role("button", name="Ended")).to_be_visible()
    until(lambda: server.get("/api/audit").json()["entries"][0]["event"] == "end of silence")

    go_to(page, "Audit log")
    for event in ("order to kill", "order to spare", "silence", "end of silence"):
        entry = page.get_by_role("listitem").filter(has=page.get_by_text(event, exact=True))
        expect(entry).to_contain_text("by ann verified")
    assert server.cli("pause", "--reason", "Deploy").returncode == 0
    expect(page.get_by_text("李明 (verified) paused")).to_be_visible()

    page.get_by_role("button", name="Sign out").click()
    expect(page).to_have_url(f"{server.url}/sign-in")
    assert page.context.cookies() == []
