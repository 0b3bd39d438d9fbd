import time
from contextlib import closing

from playwright.sync_api import expect

from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from tests.history.making import DAY, run
from tests.support.server import Server

ODD = "<b>甲 & 乙</b>"


def test_from_the_cost_page_to_the_runs_behind_the_largest_change(request, tmp_path, page):
    server, now = Server(tmp_path), time.time()
    request.addfinalizer(server.kill)
    server.data_dir.mkdir()
    today = now - now % DAY
    spent = [
        ("acme", today - DAY, 4.0),
        ("acme", today, 3.5),
        (ODD, today - DAY, 1.0),
        (ODD, today, 2.0),
        (ODD, today, 7.0),
    ]
    with closing(History(server.data_dir / "history.db", HistorySettings())) as history:
        history.write((), [run(n, at, cost, dimensions={"tenant": name}) for n, (name, at, cost) in enumerate(spent)])
    server.start()

    page.goto(f"{server.url}/costs?by=tenant")
    page.get_by_role("link", name="What changed").click()
    first = page.locator("tbody tr").first
    expect(first).to_contain_text("+$8.00")
    for width in (1100, 375):
        page.set_viewport_size({"width": width, "height": 620})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.get_by_role("button", name="Compare with the period before").click()
    expect(page.get_by_text("Before is")).to_be_visible()
    first.get_by_role("link", name=ODD).click()
    expect(page.locator("tbody tr")).to_contain_text(["$7.00", "$2.00"])
    expect(page.locator("tbody tr")).to_have_count(2)
    assert server.get("/api/costs/changes?by=tenant").json()["rows"][0]["name"] == ODD
    assert server.get("/costs/changes?since=all").status == 400
