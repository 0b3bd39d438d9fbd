"""What budgets have left: in the API, the command and a real browser."""

import csv
import subprocess
import sys
import time

from playwright.sync_api import expect

from spanwatch.testing import Trace
from tests.console.steps import output
from tests.docs import blocks
from tests.support.waiting import until

MARKUP = "=<img src=x onerror=alert(1)>{{7*7}}"
USED = {"acme": 0.6, "北京分公司": 0.2, MARKUP: 0.1}
TRIALS = '[[detectors.budget.periods]]\nperiod = "month"\nper = "tenant"\nonly = ["trial-*", "tiny"]\nusd = 0.5\n'
REFUSED_TWICE = """
import contextlib, sys
from spanwatch.agent import RunKilled, connect

watch = connect(sys.argv[1], service="shop", wait=30)
for _ in range(2):
    with contextlib.suppress(RunKilled), watch.run("refund", tenant="trial-1"):
        sys.exit("not refused")
"""


def test_what_each_budget_has_left(serve, page):
    server = serve(config="# nothing yet")
    assert "No daily, monthly or session budget is set" in output(server, "budgets")
    page.goto(f"{server.url}/budgets")
    expect(page.get_by_text("No daily, monthly or session budget is set")).to_be_visible()

    server.config.write_text(blocks("guides/budgets.md", "toml")[0])
    until(lambda: server.get("/api/budgets").json()["budgets"])
    for tenant, usd in USED.items():
        trace = Trace("shop", start=time.time(), dimensions={"tenant": tenant})
        server.send(trace.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.cost": usd}).protobuf())

    daily, monthly, session = server.get("/api/budgets?limit=2").json()["budgets"]
    assert (daily["budget"], daily["limits"], daily["accounts"], daily["spent"]) == ("daily tenant", {"usd": 0.5}, 3, 1)
    counts = {"unpriced_calls": 0, "refused_runs": 0}
    assert daily["balances"] == [
        {"name": "acme", "used": {"usd": 0.6}, "left": {"usd": 0}, "share": 1.2, "spent": True} | counts,
        {"name": "北京分公司", "used": {"usd": 0.2}, "left": {"usd": 0.3}, "share": 0.4, "spent": False} | counts,
    ]
    assert 0 < daily["resets"] - time.time() <= 86400 and daily["resets"] <= monthly["resets"]
    assert [balance["left"] for balance in monthly["balances"]] == [{"usd": 199.1}]
    assert (session["resets"], session["balances"]) == (None, [])
    assert server.get("/api/budgets?limit=0").status == 400

    def words(text):
        return [
            [word for word in line.split() if not word[:4].isdigit() and word[-1] != "Z"] for line in text.splitlines()
        ]

    assert words(output(server, "budgets", "--limit", "2")) == words(blocks("guides/budgets.md", "text")[0])
    assert [each["budget"] for each in server.get("/api/budgets?name=acme").json()["budgets"]] == ["daily tenant"]
    rows = list(csv.DictReader(output(server, "budgets", "--format", "csv").splitlines()))
    assert (rows[2]["name"], rows[2]["left"]) == (f"'{MARKUP}", "0.4")

    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_role("link", name="Budgets").click()
    expect(page.get_by_role("row").filter(has_text="acme")).to_contain_text("spent")
    expect(page.get_by_role("row").filter(has_text=MARKUP)).to_contain_text("$0.40")
    assert page.locator("main img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_label("Name", exact=True).fill("北京分公司")
    page.get_by_role("button", name="Find").click()
    expect(page.get_by_role("row").filter(has_text="acme")).to_have_count(0)
    page.get_by_role("link", name="北京分公司").first.click()
    expect(page.get_by_role("row").filter(has_text="shop")).to_have_count(1)


def test_a_budget_covers_a_pattern_and_shows_no_money_that_is_not_there(serve, page):
    server, began = serve(config=TRIALS), time.time()
    for tenant in ("trial-1", "tiny", "paying"):
        trace = Trace("shop", start=began, dimensions={"tenant": tenant})
        server.send(trace.span("chat", {"gen_ai.operation.name": "chat", "gen_ai.usage.cost": 0.6}).protobuf())
    server.send(Trace("shop", start=began, dimensions={"tenant": "trial-2"}).model("home-made").protobuf())
    subprocess.run([sys.executable, "-c", REFUSED_TWICE, server.url], check=True, timeout=120)

    def found(name=""):
        [budget] = server.get(f"/api/budgets?name={name}").json()["budgets"]
        return {one["name"]: (one["spent"], one["refused_runs"], one["unpriced_calls"]) for one in budget["balances"]}

    until(lambda: found() == {"trial-1": (True, 2, 0), "tiny": (True, 0, 0), "trial-2": (False, 0, 1)})
    assert [list(found(name)) for name in ("TINY", "trial-*", "trial-9")] == [["tiny"], ["trial-1", "trial-2"], []]
    assert began - 60 < server.get("/api/budgets").json()["budgets"][0]["since"] < time.time()
    assert "unknown" in output(server, "budgets", "trial-2")

    page.goto(f"{server.url}/budgets")
    expect(page.locator(".card > header")).to_contain_text("2 runs refused · counting since")
    unpriced = page.get_by_role("row").filter(has_text="trial-2")
    expect(unpriced).to_contain_text("1 call has no price")
    expect(unpriced).not_to_contain_text("$0.00")
    page.goto(f"{server.url}/budgets?name=trial-9")
    expect(page.get_by_text("counted nothing under that name")).to_be_visible()
