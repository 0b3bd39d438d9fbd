"""An incident's chart, from the detector to its SVG, and the acceptance of its change."""

import re
from math import inf, nan

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.stage import Alerts
from spanwatch.control.records import Incident
from spanwatch.detectors.finding import Chart
from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.history.views import audit, kills
from spanwatch.history.views.incident import incident_detail
from spanwatch.history.views.query import Page
from spanwatch.web.console.plot import plot
from spanwatch.web.console.rendering import templates
from tests.detectors.vitals.fleet import DAY, HOUR, Fleet

CHART = Chart("Cost per run", "usd", [(0, 0.04), (50, 0.05), (100, 0.08)], 0.03, 0.05, 75)


def svg(chart: Chart) -> str:
    return str(templates.get_template("sign.html").module.chart(chart))


def snapshots(fleet: Fleet, **settings) -> list[Incident]:
    """Each state that the fleet's incidents go through."""
    alerts, seen = Alerts(AlertSettings(**settings), ""), []
    for record in fleet.simulation.records:
        if getattr(getattr(record, "finding", record), "scope", "") == "fleet":
            alerts.apply([record], record.time)
            seen += alerts.drain()
    return seen


def test_the_axis_is_round_and_each_mark_stands_where_its_value_is():
    drawn = plot(CHART)
    assert drawn.ticks == pytest.approx([0.08, 0.06, 0.04, 0.02, 0])
    assert [(dot.y, dot.unusual) for dot in drawn.dots] == [(0.5, False), (pytest.approx(0.375), False), (0, True)]
    assert (drawn.usual_top, drawn.usual_bottom, drawn.change) == pytest.approx((0.375, 0.625, 0.74))
    assert "Usual: $0.03 to $0.05" in svg(CHART)


@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=5), st.floats(), st.floats(), st.floats(), st.data())
def test_any_chart_is_drawn_inside_its_frame_or_not_at_all(points, low, high, changed_at, data):
    unit = data.draw(st.sampled_from(["share", "usd", "count", "seconds", "score"]))
    chart = Chart("<script>", unit, points, low, high, changed_at)
    assert not re.search(r"<script|\bnan\b|\binf\b", svg(chart))
    if drawn := plot(chart):
        assert all(-1e-9 <= share <= 1 + 1e-9 for dot in drawn.dots for share in (dot.x, dot.y, drawn.change))


def test_a_point_that_is_no_number_costs_only_itself():
    assert len(plot(replace(CHART, points=[*CHART.points, (60, nan), (inf, 1)])).dots) == 3


def test_the_chart_follows_the_change_and_at_last_shows_the_recovery():
    fleet = Fleet(live=True)
    for chance in (0, 0.5, 0):
        fleet.runs(150, crashes=chance)
    first, *_, latest, last = snapshots(fleet, mask=["Crashes"])
    assert first.chart.points[-1][0] < latest.chart.points[-1][0]
    assert (last.status, last.new_normal) == ("resolved", False)
    assert max(value for _, value in last.chart.points) > last.chart.high > last.chart.points[-1][1]
    assert "Crashes" not in first.chart.label + last.chart.label


def test_a_silence_can_be_accepted_and_that_is_no_verdict(tmp_path):
    fleet = Fleet(live=True)
    fleet.runs(int(DAY / 120) + 100, 120)
    [found] = fleet.wait(2 * HOUR)
    history = History(tmp_path / "history.db", HistorySettings(), lambda: fleet.simulation.now)
    history.write(records=[found, *(firing := snapshots(fleet))])
    with history.read() as db:  # it has no trace to be found by
        assert incident_detail(db, firing[-1].id, 5).findings == [found]

    history.write(records=[found.verdict(False, "Bob", fleet.simulation.now)])
    [ending] = fleet.simulation.accept(found)
    assert ending.title == "The new normal: Runs of shop"
    assert fleet.wait(DAY) == []
    history.write(records=[*fleet.simulation.records, *snapshots(fleet)])
    with history.read() as db:
        view = incident_detail(db, firing[-1].id, 5)
        assert (view.incident.new_normal, view.acceptance.author) == (True, "tester")
        assert [(each.event, each.target) for each in audit.audit(db, Page()).entries] == [
            ("new normal", "shop · vitals · silence")
        ]
        assert kills.verdicts_among(kills.with_ids(db, [found.id])) == {found.id: False}
    history.close()


def test_a_change_that_lasts_a_week_is_the_new_normal_too():
    fleet = Fleet(live=True)
    fleet.runs(100, prompt_version="p12")
    fleet.runs(180, HOUR, tokens=8400, prompt_version="p13")
    *_, firing, last = snapshots(fleet)
    assert (firing.new_normal, last.new_normal, last.status) == (False, True, "resolved")
