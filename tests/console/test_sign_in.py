"""Signing in and out, sessions, and who the audit log says did what."""

import http.client
import json
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect

from spanwatch.common import authors, clock
from spanwatch.settings.tokens import Tokens
from spanwatch.web.access import SESSION_SECONDS, new_session, session_holder
from tests.console.steps import TOKENS, looping, order, sign_in
from tests.support.server import Server
from tests.support.waiting import until

PAUSE = {"verb": "pause", "reason": "Deploy"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("server"), config=TOKENS).start()
    server.token = "doer"
    yield server
    server.kill()


def ask(server, method, path, body=None, **headers):
    """With no token, and without following a redirect."""
    connection = http.client.HTTPConnection(server.http)
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    answer = connection.getresponse()
    answer.read()
    connection.close()
    return answer


def post_token(server, token, query="", **headers):
    form = {"Content_Type": "application/x-www-form-urlencoded"}
    return ask(server, "POST", f"/sign-in?{query}", urlencode({"token": token}), **form | headers)


def test_a_link_leads_through_sign_in_to_its_page_and_sign_out_ends_it(server, page):
    address = f"{server.url}/runs?where=tenant%3D%E5%8C%97%26"
    page.goto(address)
    for token, problem in [("lookr", "That token is not known"), ("sender", "has the agent role")]:
        sign_in(page, token)
        expect(page.get_by_role("alert")).to_contain_text(problem)
    sign_in(page, " looker ")
    expect(page.get_by_text("tenant=北&")).to_be_visible()
    [cookie] = page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"], "looker" in cookie["value"]) == (True, "Lax", False)

    other = page.context.new_page()
    other.goto(f"{server.url}/audit")
    other.get_by_role("button", name="Sign out").click()
    expect(other.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(page.get_by_text("You are signed out")).to_be_visible()
    page.get_by_role("link", name="Sign in").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()


def test_a_mistyped_operator_token_leaves_the_reader_signed_in(server, page):
    server.send((trace := looping(1)).protobuf())
    page.goto(f"{server.url}/runs/{trace.trace_id}")
    sign_in(page, "looker")
    expect(order(page, "Spare", reason="It polls", token="dooer")).to_contain_text("That token is not known")
    page.reload()
    dialog = order(page, "Spare", reason="It polls", token="doer")
    dialog.get_by_label("Your name").fill("Bob")  # the token is shared, so it cannot say who this is
    dialog.get_by_role("button", name="Spare").click()
    expect(page.get_by_text("Bob spared this run")).to_be_visible()


def test_a_refused_settings_file_shows_on_every_page_and_its_cause_to_operators(server, page, monkeypatch):
    page.goto(server.url)
    sign_in(page, "doer")
    good = server.config.read_text()
    server.config.write_text(f"{good}\n[detectors.budget]\nwarn_att = 1\n")
    expect(page.locator(".banner.bad")).to_contain_text("warn_att")
    monkeypatch.setattr(server, "token", "looker")
    for path in ("/", "/runs", "/budgets", "/audit"):
        body = server.get(path).body
        assert (b"settings file was refused" in body, b"warn_att" in body) == (True, False)
    server.config.write_text(f"{good}\n[detectors.budget]\nwarn_at = 1\n")
    expect(page.locator(".banner.bad")).to_have_count(0)


def test_the_next_person_is_asked_for_their_own_name(server, page):
    page.goto(server.url + "/review")
    sign_in(page, "doer")
    expect(order(page, "Pause automatic kills", reason="Deploy", author="bob")).to_be_hidden()
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, "doer")
    page.get_by_role("button", name="Resume").click()
    expect(page.get_by_role("dialog").get_by_label("Your name")).to_be_visible()
    expect(page.get_by_role("dialog").get_by_label("Your name")).to_have_value("")


def test_the_audit_log_tells_a_named_token_from_a_name_that_was_typed(server, page):
    server.send((trace := looping(1)).protobuf())
    assert server.post("/api/commands", PAUSE | {"author": "Ann (verified)", "reason": "Posing"}).status == 201
    page.goto(f"{server.url}/runs/{trace.trace_id}")
    sign_in(page, "anns-own")
    order(page, "Kill", reason="Her own")  # no name is asked for
    page.get_by_role("link", name="Audit log").click()
    own, posing = (page.locator("main :is(li, tr)", has_text=reason).last for reason in ("Her own", "Posing"))
    expect(own.get_by_text("verified", exact=True)).to_be_visible()
    expect(posing.get_by_text("unverified", exact=True)).to_be_visible()
    entries = {
        entry["reason"]: (entry["by"], entry["verified"]) for entry in server.get("/api/audit").json()["entries"]
    }
    assert (entries["Her own"], entries["Posing"][1]) == (("Ann", True), False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/commands", PAUSE),
        ("/api/commands", PAUSE | {"author": "Bob"}),
        ("/api/silences", {"author": "Bob", "reason": "Known", "seconds": 60, "match": {"agent": "a"}}),
    ],
)
def test_a_named_token_signs_whatever_the_body_says(server, path, body):
    answer = server.request("POST", path, json.dumps(body).encode(), {"Authorization": "Bearer anns-own"})
    assert answer.json()["author"] == "Ann (verified)"


@pytest.mark.parametrize("target", ["//other.example", "/\\other.example", "https://other.example", "/\t/x", "x", ""])
def test_signing_in_leads_only_to_our_own_pages(server, target):
    assert post_token(server, "looker", urlencode({"next": target})).headers["Location"] == "/"
    assert post_token(server, "looker", X_Forwarded_Prefix=f"/{target}//x").headers["Location"] == "/"


def test_the_cookie_is_secure_over_https_and_serves_only_our_own_pages(server):
    https = post_token(server, "doer", Origin="https://watch.example", Sec_Fetch_Site="same-origin")
    assert "Secure" in https.headers["Set-Cookie"]
    cookie, _, flags = post_token(server, "doer").headers["Set-Cookie"].partition(";")
    assert "Secure" not in flags
    assert ask(server, "GET", "/api/runs", Cookie=cookie).status == 200
    assert ask(server, "POST", "/v1/traces", b"", Cookie=cookie).status == 401
    for foreign in ({"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}, {"Sec_Fetch_Site": "same-site"}):
        for path in ("/api/commands", "/sign-out"):
            assert ask(server, "POST", path, b"{}", Cookie=cookie, **foreign).status == 403
        assert post_token(server, "doer", **foreign).status == 403


def test_a_reader_who_opens_a_recording_is_asked_for_a_token_that_may_read_it(server):
    cookie = "other={a b; " + post_token(server, "looker").headers["Set-Cookie"].partition(";")[0]
    assert ask(server, "GET", "/audit", Cookie=cookie).status == 200
    path = f"/runs/{'a' * 32}/conversation"
    query = ask(server, "GET", path, Cookie=cookie, Accept="text/html").headers["Location"].partition("?")[2]
    assert post_token(server, "looker", query).status == 401
    assert post_token(server, "doer", query).headers["Location"] == path


def test_programs_get_a_401_that_brings_up_no_prompt(server):
    for path in ("/api/runs", "/metrics"):
        answer = ask(server, "GET", path, Accept="text/html, */*")
        assert (answer.status, answer.headers["WWW-Authenticate"].split()[0]) == (401, "Bearer")


@pytest.mark.slow
def test_a_session_outlasts_a_restart_and_ends_with_its_token(serve):
    server = serve(config=TOKENS)
    ann, reader = (
        post_token(server, token).headers["Set-Cookie"].partition(";")[0] for token in ("anns-own", "looker")
    )
    server.stop()
    server.start()
    assert ask(server, "GET", "/audit", Cookie=ann).status == 200
    server.config.write_text(TOKENS.replace("anns-own", "another"))
    until(lambda: ask(server, "GET", "/audit", Cookie=ann).status == 401)
    assert ask(server, "GET", "/audit", Cookie=reader).status == 200


def test_a_session_expires(monkeypatch):
    tokens = Tokens(reader="looker")
    cookie, later = new_session(tokens.holders[0]), clock.now() + SESSION_SECONDS + 1
    assert session_holder(cookie, tokens).role == "reader"
    monkeypatch.setattr(clock, "now", lambda: later)
    assert session_holder(cookie, tokens) is None


@given(st.integers(0, 74), st.text(max_size=3))
def test_a_changed_cookie_is_no_session(at, text):
    tokens = Tokens(reader="looker", operator="doer")
    cookie = new_session(tokens.holders[0])
    changed = cookie[:at] + text + cookie[at + 1 :]
    assert (session_holder(changed, tokens) is None) == (changed != cookie)


@given(st.lists(st.sampled_from(["Ann", " ", " (verified)", " (", "verified)", "\n"])).map("".join))
def test_no_typed_name_passes_for_verified(name):
    assert not authors.name_and_proof(authors.unverified(name).strip())[1]
