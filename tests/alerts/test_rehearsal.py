"""`spanwatch replay --messages`, and findings that bring their own title."""

import json

from typer.testing import CliRunner

from spanwatch.cli.replay import app
from spanwatch.control.records import Erasure, digest
from spanwatch.detectors import Finding, FleetDetector, state
from spanwatch.testing import Trace
from tests.alerts.bench import START, Bench

DOUBLED = "Cost per run has doubled"


class Pricier(FleetDetector):
    per_agent = False
    resolve_after = 86400.0
    runs: int = state(0)

    def on_close(self, fleet, run):
        self.runs += 1
        if self.runs == 2:
            return Finding("$0.04 → $0.08.", title=DOUBLED, advice="Roll back.", evidence={"raw_ratio": 2.1})
        if self.runs == 4:
            return Finding("It has lasted a week.", title="The higher cost is the new normal", resolved=True)
        return None


def replay(tmp_path, traces, *options, config=""):
    """`traces` are by the seconds at which they start."""
    lines = [trace.request(start=START + seconds).SerializeToString() for seconds, trace in traces.items()]
    for number, line in enumerate(lines):
        (tmp_path / f"{number:04}.pb").write_bytes(line)
    (tmp_path / "settings.toml").write_text(config)
    files = map(str, sorted(tmp_path.glob("*.pb")))
    result = CliRunner().invoke(app, [*files, "--config", f"{tmp_path}/settings.toml", "--messages", *options])
    assert result.exit_code == 0, result.output
    return result.stdout


def messages(tmp_path, traces, *options, config=""):
    lines = replay(tmp_path, traces, "--format", "jsonl", *options, config=config).splitlines()
    return [line for line in map(json.loads, lines) if line["type"] == "message"]


def good():
    return Trace("shop").answer().end()


def spender(turns=30):
    trace = Trace("shop")
    for page in range(turns):
        trace.turn("fetch", {"page": page}, f"page {page}")
    return trace.answer().end()


def test_a_fleet_finding_with_a_title_draws_its_own_two_messages(tmp_path):
    traces = {seconds: good() for seconds in range(0, 6 * 3600, 3600)}
    firing, closing = messages(tmp_path, traces, "--detector", f"{__name__}:Pricier")
    link = f"Open the incident: http://127.0.0.1:4318/incidents/{firing['incident']}"
    lines = [line for line in firing["text"].split("\n") if not line.startswith("Open the run")]
    assert lines == [DOUBLED, "$0.04 → $0.08.", link, "What to do: Roll back."]
    assert (firing["status"], firing["agent"], firing["detector"]) == ("firing", None, "pricier")
    assert 3600 < firing["time"] - START < 3660
    assert (closing["status"], closing["incident"]) == ("resolved", firing["incident"])
    assert closing["text"].startswith("The higher cost is the new normal\nIt has lasted a week.\nOpen")
    assert "resolved" not in closing["text"].lower()


def test_a_kill_is_taken_as_confirmed_unless_the_settings_withhold_it(tmp_path):
    budget = "[detectors.budget]\nrun.steps = 10"
    assert "budget in shop (run), stopped" in replay(tmp_path, {0: spender()}, config=budget)
    last = messages(tmp_path, {0: spender(), 200: good()}, config=f"shadow = true\n{budget}")[-1]
    assert "would have been stopped" in last["text"]


def test_the_end_of_the_files_is_no_silence_but_a_gap_in_them_is(tmp_path):
    expected = "[alerts.expected_agents]\nshop = 600"
    assert messages(tmp_path, {0: good()}, config=expected) == []
    silent, back = messages(tmp_path, {0: good(), 7200: good(), 7300: good()}, config=expected)
    assert 600 < silent["time"] - START < 660
    assert (back["status"], back["detector"]) == ("resolved", "silent_agent")


def test_trouble_that_comes_back_with_the_same_title_before_its_incident_ends_is_no_news():
    bench = Bench()
    for episode in range(4):
        bench.apply(bench.outage(episode, title=DOUBLED))
        bench.wait(300, step=10)
        bench.apply(bench.outage(episode, action="record", resolved=True, summary="It is back at $0.04."))
    bench.wait(3600, step=60)
    assert [message.title for message in bench.messages] == [DOUBLED, f"Resolved: {DOUBLED}"] * 2
    assert bench.messages[-1].text() == "It is back at $0.04."
    assert (bench.incidents[-1].title, bench.incidents[-1].account) == (DOUBLED, "It is back at $0.04.")


def test_erasure_reaches_titles():
    bench = Bench()
    bench.alerts.apply([bench.outage(title="acme floods shop", dimensions={"tenant": "acme"})], bench.now)
    order = Erasure(id="e", dimension="tenant", digest=digest("tenant", "acme"), author="ops", time=bench.now + 1)
    bench.alerts.apply([order], bench.now)
    bench.save()
    assert bench.disk
    assert not any(b"acme" in value for value in bench.disk.values())
