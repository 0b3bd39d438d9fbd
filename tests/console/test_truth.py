"""The console says what is so. The tests share a server, and each has an agent of its own."""

import re
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect

from spanwatch.protocol.stamps import RUN_ID
from spanwatch.testing import Trace
from tests.alerts.live import Sink
from tests.console.steps import QUICK, looping, order
from tests.support.server import Server
from tests.support.waiting import until

CONFIG = (
    QUICK
    + """
[alerts]
resolve_seconds = {resolve}
update_seconds = 1
routes = [{{ match.agent = "unheard-*", to = "pager" }}]
destinations.team = {{ type = "webhook", url = "{url}/team" }}
destinations.pager = {{ type = "webhook", url = "{url}/pager" }}

[[detectors.budget.periods]]
period = "day"
per = "tenant"
steps = 10
only = ["zed"]

[[detectors.budget.periods]]
period = "day"
per = "tenant"
only = ["acme"]
steps = 10
"""
)
RESOLVE_SECONDS = 3


@pytest.fixture(scope="module")
def sink():
    with Sink() as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module", params=["embedded", pytest.param("kafka", marks=pytest.mark.slow)])
def workers(request, tmp_path_factory, sink):
    flags, env = [], {}
    if request.param == "kafka":
        prefix = f"t{secrets.token_hex(4)}"
        flags = ["--kafka", request.getfixturevalue("kafka")]
        topics = {"PREFIX": prefix, "INPUT_TOPIC": f"{prefix}.in", "PARTITIONS": "2"}
        env = {f"SPANWATCH_KAFKA__{key}": value for key, value in topics.items()}
    config = CONFIG.format(url=sink.url, resolve=RESOLVE_SECONDS * (3 if flags else 1))
    servers = [
        Server(tmp_path_factory.mktemp("server"), *flags, config=config, env=env) for _ in range(1 + bool(flags))
    ]
    sink.posts.clear()
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.kill)
            server.start()
        until(lambda: all(server.get("/api/incidents").status == 200 for server in servers))
        yield servers


@pytest.fixture
def server(workers, page):
    page.add_init_script("localStorage.author = 'bob'")
    return workers[-1]


def told(sink, agent):
    return [post.json for post in sink.at("/team", 200) if post.json["agent"] == agent]


def incident_of(server, agent, detector="loop"):
    def find():
        listed = server.get("/api/incidents").json()
        found = [one for one in listed["firing"] + listed["resolved"] if one["agent"] == agent]
        return [one for one in found if one["detector"] == detector]

    return until(find)[0]


@contextmanager
def going_on(server, trace):
    """The run loops as a plain exporter's does, whatever signals it is sent and however slow the browser is."""
    done = threading.Event()

    def loop():
        while not done.wait(0.2):
            sent = len(trace.spans)
            trace.turn("search", {"order": 7}, ["Order 17", "Order 70"])
            server.send(trace.request(slice(sent, None)).SerializeToString())

    with ThreadPoolExecutor() as pool:
        running = pool.submit(loop)
        try:
            yield
        finally:
            done.set()
            running.result()


def loop_until(server, trace, condition):
    with going_on(server, trace):
        until(condition)


def confirm_stop(server, kill):
    server.post("/v1/receipts", {"signal_id": kill["id"], "trace_id": kill["trace_id"], "status": "stopped"})


def kills_of(server, agent):
    return [kill for kill in server.get("/api/review").json()["kills"] if kill["agent"] == agent]


def banner(page, text):
    return page.locator("main .banner").filter(has_text=text)


def test_a_run_that_ignores_its_kill_keeps_its_incident_firing_and_the_pages_say_why(server, sink, page):
    quiet = float(re.search(r"resolve_seconds = (\d+)", server.config.read_text())[1])
    heading = page.get_by_role("heading", level=1)
    with going_on(server, Trace("deaf", start=time.time() - 300)):
        page.goto(until(lambda: told(sink, "deaf"))[0]["links"]["incident"])
        until(lambda: "Kill ignored" in heading.inner_text())
        time.sleep(1.5 * quiet)  # an incident that nothing kept going would resolve
        assert {message["status"] for message in told(sink, "deaf")} == {"firing"}
        expect(page.locator(".outcomes")).to_contain_text("The kill was ignored")
        expect(page.get_by_role("row").filter(has_text="deaf")).to_contain_text("kill ignored")
        page.goto(f"{server.url}/incidents")
        expect(page.get_by_role("listitem").filter(has_text="deaf")).to_contain_text("Kill ignored")


def test_a_resume_changes_the_title(server, sink, page):
    server.post("/api/commands", {"verb": "pause", "agent": "held", "author": "ann", "reason": "Deploy"})
    server.send((trace := looping(9, "held")).protobuf())
    with going_on(server, trace):
        until(lambda: "kills paused" in str([message["title"] for message in told(sink, "held")]))
        page.goto(f"{server.url}/incidents/{incident_of(server, 'held')['id']}")
        expect(page.get_by_role("heading", level=1)).to_contain_text("Kills paused")
        banner(page, "of held").get_by_role("button", name="Resume").click()
        until(lambda: "Kills have resumed: the pause is over." in told(sink, "held")[-1]["notes"])
        assert "paused" not in told(sink, "held")[-1]["title"]
        expect(page.get_by_role("heading", level=1)).not_to_contain_text("Kills paused")


def test_a_kill_that_goes_out_does_not_inherit_the_verdict_on_it_while_it_was_withheld(server, page):
    server.post("/api/commands", {"verb": "pause", "agent": "heir", "author": "ann", "reason": "Deploy"})
    server.send((trace := looping(9, "heir")).protobuf())
    until(lambda: kills_of(server, "heir"))
    page.goto(f"{server.url}/review")
    row = page.get_by_role("listitem").filter(has=page.get_by_role("link", name="heir", exact=True))
    row.get_by_role("button", name="Right").click()
    until(lambda: not kills_of(server, "heir"))
    banner(page, "of heir").get_by_role("button", name="Resume").click()
    loop_until(server, trace, lambda: kills_of(server, "heir"))
    page.reload()
    expect(row.get_by_role("button", name="Right")).to_have_attribute("aria-pressed", "false")
    expect(row).not_to_contain_text("withheld")


def test_a_wrong_kill_of_one_run_in_a_trace_takes_away_that_runs_saving_alone(server, page):
    def shown_saving(runs):
        until(lambda: server.get("/api/overview").json()["saved"]["runs"] == before["runs"] + runs)
        page.goto(server.url)
        return float(page.locator("a[href='#saved']").inner_text().lstrip("$")) - before["usd"]

    before = server.get("/api/overview").json()["saved"]
    twins = [looping(9, "twin", attributes={RUN_ID: run_id}) for run_id in ("a" * 16, "b" * 16)]
    twins[1].trace_id = twins[0].trace_id
    server.send(b"".join(twin.protobuf() for twin in twins))
    until(lambda: len(kills_of(server, "twin")) == 2)
    for kill in kills_of(server, "twin"):
        confirm_stop(server, kill)
    each = (50 - 9) * 0.003  # the calls that it did not make, at the cost of one
    assert shown_saving(2) == pytest.approx(2 * each, abs=0.005)
    page.goto(f"{server.url}/review")
    page.get_by_role("listitem").filter(has_text="twin").first.get_by_role("button", name="Wrong").click()
    assert shown_saving(1) == pytest.approx(each, abs=0.005)


def test_a_silence_shows_on_its_incident_and_whoever_ends_it_is_in_the_audit_log(server, page):
    server.send(looping(9, "noisy").protobuf())
    page.goto(f"{server.url}/incidents/{incident_of(server, 'noisy')['id']}")
    order(page, "Silence", reason="Known", author="ann")
    expect(banner(page, "Silenced.")).to_contain_text(re.compile(r"ann silenced.*noisy.*Known.*ends in (60 min|1 h)"))
    page.reload()  # and the name is Bob's again
    banner(page, "Silenced.").get_by_role("button", name="End").click()
    expect(banner(page, "Silenced.")).to_have_attribute("data-gone", "")
    page.goto(f"{server.url}/audit")
    entry = page.get_by_role("listitem").filter(has_text="end of silence")
    expect(entry).to_contain_text("by bob")
    expect(entry).not_to_contain_text("Known")


def test_a_spare_shows_wherever_it_applies_and_only_while_it_does(server, page):
    server.send((trace := looping(1, "poller", dimensions={"session": "chat-1"})).protobuf())
    until(lambda: server.get(f"/api/runs/{trace.trace_id}").status == 200)
    page.goto(f"{server.url}/sessions?id=chat-1")
    order(page, "Spare", reason="It polls")
    expect(banner(page, "Spared.")).to_contain_text(
        re.compile(r"bob spared the session chat-1.*It polls.*ends in", re.S)
    )
    server.post("/api/commands", {"verb": "spare", "trace_id": trace.trace_id, "author": "ann", "reason": "Watched"})

    page.goto(f"{server.url}/runs/{trace.trace_id}")
    for text in ("spared the session", "ann spared this run"):
        banner(page, text).get_by_role("button", name="Lift").click()
        expect(banner(page, text)).to_have_attribute("data-gone", "")
    loop_until(server, trace, lambda: server.signal(trace.trace_id, 0, "kill"))
    confirm_stop(server, server.signal(trace.trace_id, 0, "kill"))
    server.post("/api/commands", {"verb": "spare", "agent": "poller", "author": "ann", "reason": "Too late"})
    until(lambda: b"Too late" in server.get("/review").body)
    page.reload()
    expect(banner(page, "Stopped.")).to_be_visible()
    expect(banner(page, "Spared.")).to_have_count(0)
    expect(page.get_by_text("A spare that ann gave")).to_contain_text("was lifted by bob")


def test_every_page_warns_while_alerts_do_not_arrive_and_a_failed_resend_says_so(server, sink, page):
    sink.standing["/pager"] = 400
    server.send(looping(9, "unheard-of").protobuf())
    page.goto(f"{server.url}/costs")
    banner(page, "Alerts are not reaching pager: HTTP 400").get_by_role("link").click()

    sink.standing["/pager"] = 404
    first = page.locator(f'[data-key="{sink.at("/pager")[0].json["id"]}"]')
    first.get_by_role("button", name="Resend").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 message did not arrive (pager: HTTP 404).")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Resent")).to_have_count(0)
    expect(first).to_contain_text("Failed: HTTP 404. spanwatch keeps trying.")
    expect(first).not_to_have_attribute("data-gone", "")
    for path in ("/", "/runs", "/incidents", "/review", "/budgets", "/agents", "/tools", "/audit"):
        assert b"Alerts are not reaching pager:" in server.get(path).body
    assert b"reaching team" not in server.get("/").body

    sink.standing.clear()
    page.goto(f"{server.url}/audit")
    expect(page.get_by_role("listitem").filter(has_text="resend")).to_contain_text("by bob")
    expect(banner(page, "Alerts are not reaching")).to_have_count(0)


def test_a_failed_message_can_be_dismissed(server, sink, page):
    sink.standing["/pager"] = 400
    server.send(looping(9, "unheard-too").protobuf())
    (item, *_) = until(lambda: server.get("/api/alerts/failed").json())
    sink.standing.clear()
    page.goto(f"{server.url}/silences")
    page.locator(f'[data-key="{item["id"]}"]').get_by_role("button", name="Dismiss").click()
    expect(page.get_by_role("button", name="Dismissed")).to_have_count(1)
    until(lambda: item["id"] not in [each["id"] for each in server.get("/api/alerts/failed").json()])


def test_a_run_can_be_spared_while_its_kill_is_unconfirmed(server, page):
    trace = looping(30, "unconfirmed")
    server.send(trace.protobuf())
    assert server.signal(trace.trace_id, 30, "kill")
    until(lambda: b"kill unconfirmed" in server.get(f"/runs/{trace.trace_id}").body)
    page.goto(f"{server.url}/runs/{trace.trace_id}")
    order(page, "Spare", reason="It polls")
    expect(banner(page, "Kill withdrawn.")).to_be_visible()


def test_an_outage_lists_every_run_that_hit_it(server, page):
    def run(number, tool, failed):
        trace = Trace("payer", start=time.time() - 5).model().tool(tool, {"n": number}, "ok", failed=failed)
        return (trace if number % 2 else trace.end()).protobuf()

    server.send(run(0, "charge", False) + run(1, "refund", True))
    server.send(b"".join(run(number, "charge", True) for number in range(26)))
    page.goto(f"{server.url}/incidents/{incident_of(server, 'payer', 'tool_failure_rate')['id']}")
    expect(page.get_by_role("row").filter(has_text="payer")).to_have_count(26)
    page.get_by_role("link", name="All 26").click()
    expect(page.get_by_role("heading", name="26 runs")).to_be_visible()


def test_one_tenants_recovery_leaves_the_others_warning_open(server, workers, page):
    def work(tenant, steps):
        trace = Trace("metered", start=time.time() - 20, dimensions={"tenant": tenant})
        for number in range(steps):
            trace.tool("fetch", {"page": number}, f"page {number}")
        server.send(trace.end().protobuf())

    def warnings(status):
        return [one for one in server.get("/api/incidents").json()[status] if one["subject"] == "daily tenant warning"]

    for tenant in ("acme", "zed"):
        work(tenant, 9)
    until(lambda: len(warnings("firing")) == 2)
    for worker in workers:
        worker.config.write_text(worker.config.read_text().replace('["acme"]\nsteps = 10', '["acme"]\nsteps = 1000'))
    until(lambda: all(worker.metric("spanwatch_settings_reloads_total") for worker in workers))
    work("acme", 1)
    assert "acme" in until(lambda: warnings("resolved"))[0]["summary"]
    (zed,) = warnings("firing")
    page.goto(f"{server.url}/incidents/{zed['id']}")
    expect(page.get_by_role("heading", level=1)).to_contain_text("firing")
    page.get_by_role("button", name="Silence", exact=True).click()
    expect(page.get_by_label("Match")).to_have_value(re.compile("dimension.tenant=zed"))
