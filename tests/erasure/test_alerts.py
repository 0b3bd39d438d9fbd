"""What an erasure does to the alerts stage's incidents, silences and outbox."""

import pytest

from spanwatch.alerts import erasure as alert_erasure
from spanwatch.alerts.settings import AlertSettings
from spanwatch.alerts.stage import Alerts
from spanwatch.control.erasures import ERASED, Erasures, stand_in
from spanwatch.control.records import Silence
from tests.history.making import NOW, erasure, found, run

SETTINGS = AlertSettings.model_validate({"destinations": {"hook": {"type": "webhook", "url": "http://127.0.0.1:1/"}}})


def finding(number: int, user: str, **fields):
    """Alerts keep twelve dimensions of a finding, and the user is not among them."""
    dimensions = {f"d{at}": "x" for at in range(12)} | {"user": user}
    usual = {
        "detector": "refunds",
        "action": "notify",
        "agent": f"agent {number}",
        "summary": f"Run {number} bought too much.",
    }
    return found(run(number, dimensions=dimensions), **usual | fields)


@pytest.mark.parametrize("when", ["before", "after", "while nobody owned it"])
@pytest.mark.parametrize("user", ["alice", "alice@example.com"])
def test_what_shows_an_erased_run_loses_its_words_and_nothing_else_does(user, when):
    alerts, order = Alerts(SETTINGS, ""), erasure("user", user)
    findings = [finding(1, user, subject=user), finding(2, "bob", summary="About alice's order.")]
    alerts.apply([order] * (when == "before") + findings, NOW)
    alerts.apply([order] * (when == "after"), NOW)
    saved = alerts.changes()
    if when == "while nobody owned it":
        assert b"Run 1" in b"".join(saved.values())
        alerts = Alerts(SETTINGS, "", erasures=Erasures([order]))
        for key, value in saved.items():
            alerts.restore(key, value)
        alerts.advance(NOW)
        saved |= alerts.changes()
    assert [item.message.summary for item in alerts.outbox.waiting["hook"].values()] == [ERASED, "About alice's order."]
    state = b"".join(saved.values()).replace(b"About alice's", b"")
    assert b"Run 1" not in state and b"alice" not in state


def test_an_incident_of_a_detector_that_names_nobody_keeps_its_words():
    alerts = Alerts(SETTINGS, "")
    alerts.apply([found(run(1, dimensions={"user": "5"}), summary="5 of 6 turns."), erasure("user", "5")], NOW)
    [item], [incident] = alerts.outbox.waiting["hook"].values(), alerts.drain()
    assert (item.message.summary, incident.summary, item.message.dimensions) == ("5 of 6 turns.", "5 of 6 turns.", {})


def test_a_silence_stays_in_force_for_the_same_runs():
    alerts, match = Alerts(SETTINGS, ""), {"dimension.user": ["alice", "bob"]}
    silence = Silence(id="s", author="ann", reason="alice is testing", time=NOW, until=NOW + 99, match=match)
    alerts.apply([silence, erasure("user", "alice")], NOW)
    assert "alice" not in repr(alerts.silences.active)
    users = ["alice", stand_in("user", "alice"), "bob", "carol"]
    alerts.apply([finding(number, user, time=NOW + 20) for number, user in enumerate(users)], NOW + 20)
    assert [item.message.agent for item in alerts.outbox.waiting["hook"].values()] == ["agent 3"]


@pytest.mark.parametrize(("user", "sweeps"), [("alice", 1), ("bob", 0)])
def test_only_a_silence_that_names_an_erased_value_has_the_state_gone_through_again(user, sweeps, monkeypatch):
    alerts, swept, erase = Alerts(SETTINGS, ""), [], alert_erasure.erase
    alerts.apply([erasure("user", "alice")], NOW)
    monkeypatch.setattr(alert_erasure, "erase", lambda *args: swept.append(erase(*args)))
    match = {"dimension.user": user}
    alerts.apply([Silence(id="s", author="ann", reason="tests", time=NOW - 1, until=NOW + 99, match=match)], NOW)
    assert len(swept) == sweeps and "alice" not in repr(alerts.silences.active)
