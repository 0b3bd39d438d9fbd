"""Loading users' detectors, and living with their faults."""

import asyncio
import subprocess
import time

import pytest
from msgspec import Struct

from spanwatch.common.errors import UserError
from spanwatch.detectors import Detector, Finding, state
from spanwatch.detectors.loading import load_detectors
from spanwatch.detectors.plugin import faults, running
from spanwatch.engine.engine import Engine
from spanwatch.settings import Settings
from spanwatch.testing import Trace
from tests.support.samples import looping
from tests.support.server import SPANWATCH


class Counter(Detector):
    limit: int = 2
    seen: set[str] = state(set())

    def on_step(self, run, step):
        self.seen.add(step.span_id)
        return Finding(f"{len(self.seen)} steps") if len(self.seen) > self.limit else None


def play(engine: Engine, trace: Trace, spans: slice = slice(None)) -> list[tuple[str, str]]:
    engine.take(engine.context.intake.protobuf(trace.protobuf(spans), None).steps)
    return [(found.detector, found.action) for found in engine.drain().records]


@pytest.mark.parametrize(
    ("extra", "tables", "message"),
    [
        (["nowhere:Thing"], {}, "No module named 'nowhere'"),
        (["json:Thing"], {}, "no attribute 'Thing'"),
        (["json:JSONDecoder"], {}, "not a subclass"),
        (["json"], {}, "MODULE:CLASS"),
        ([], {"lop": {}}, "detectors.lop: .*did you mean 'loop'"),
        ([Counter], {"counter": {"limt": 1}}, "detectors.counter.limt: unknown key; did you mean 'limit'"),
        ([Counter], {"counter": {"limit": "many"}}, "detectors.counter.limit: Input should be a valid integer"),
        ([Counter], {"counter": {"seen": []}}, "detectors.counter.seen: unknown key"),
        ([type("Typo", (Detector,), {"on_steps": print})], {}, "detectors.typo: .*did you mean 'on_step'"),
        ([type("Kinds", (Counter,), {"kinds": {"tools"}})], {}, "did you mean 'tool'"),
        ([type("Short", (Detector,), {"on_step": lambda self, step: None})], {}, r"must take \(self, run, step\)"),
        ([type("Waits", (Detector,), {"on_step": asyncio.sleep})], {}, "must not be async"),
        ([type("Loop", (Detector,), {})], {}, "two detectors are named 'loop'"),
    ],
)
def test_a_mistake_is_named(extra, tables, message):
    with pytest.raises(UserError, match=message):
        load_detectors(extra, tables)


def test_an_installed_package_brings_its_detector(tmp_path, monkeypatch):
    (tmp_path / "acme_checks.py").write_text(
        "from spanwatch.detectors import Detector\nclass HTTPAudit(Detector): on_step = lambda *_: None"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1")
    (info / "entry_points.txt").write_text("[spanwatch.detectors]\naudit = acme_checks:HTTPAudit")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_detectors([], {})[-1].name == "http_audit"


@pytest.mark.parametrize("misdeed", [lambda: 1 / 0, exit, lambda: "text", lambda: Finding("x", action="explode")])
def test_a_faulty_detector_is_counted_and_the_rest_go_on(misdeed, caplog):
    faults.clear()
    faulty = type("Faulty", (Detector,), {"on_step": lambda *_: misdeed()})
    assert ("loop", "kill") in play(Engine(Settings(), detectors=[faulty]), looping())
    assert faults["faulty", "error"] == 16
    assert caplog.text.count("detector faulty") == 2  # the first and the tenth


def test_a_slow_detector_is_switched_off(caplog, monkeypatch):
    monkeypatch.setattr("spanwatch.detectors.plugin.DEBT_SECONDS", 0.2)
    calls = []
    slow = type("Slow", (Detector,), {"on_step": lambda *_: calls.append(time.sleep(0.05))})
    assert ("loop", "kill") in play(Engine(Settings(), detectors=[slow]), looping())
    assert len(calls) == 5
    assert "detector slow is SWITCHED OFF" in caplog.text


def test_a_hook_is_known_to_be_running_until_it_returns_or_raises():
    seen = []

    class Watched(Detector):
        def on_step(self, run, step):
            seen.append(running())
            if len(seen) == 2:
                raise ValueError

    play(Engine(Settings(), detectors=[Watched]), looping(), slice(2))
    assert [plugin.name for plugin, _ in seen] == ["watched", "watched"]
    assert seen[0] is not seen[1] and running() is None


def test_the_watchdog_names_a_detector_that_hangs(tmp_path):
    source = "from spanwatch.detectors import Detector\nclass Stuck(Detector):\n def on_step(*_):\n  while True: pass"
    (tmp_path / "mine.py").write_text(f"{source}\nfrom spanwatch.detectors import plugin\nplugin.HUNG_SECONDS = 1")
    command = [*SPANWATCH, "replay", "-", "--detector", "mine:Stuck"]
    done = subprocess.run(command, input=looping(turns=16).json(), cwd=tmp_path, capture_output=True, timeout=100)
    assert b"detector stuck is SWITCHED OFF" in done.stderr
    assert b"watchdog" in done.stderr
    assert b"KILL" in done.stdout


@pytest.mark.parametrize(("version", "found"), [(1, [("counter", "notify")]), (2, [])])
def test_state_survives_unless_its_version_changes_and_then_only_it_is_reset(version, found, caplog):
    trace, before = looping(), Engine(Settings(), detectors=[Counter])
    play(before, trace, slice(2))
    after = Engine(Settings(), detectors=[type("Counter", (Counter,), {"version": version})])
    after.runs.restore(trace.trace_id, before.runs.dump(trace.trace_id))
    assert play(after, trace, slice(2, 3)) == found
    assert ("detector counter: its saved state is RESET" in caplog.text) == (version == 2)
    assert after.runs.open[trace.trace_id].totals.llm_calls == 2


def test_state_of_another_type_is_reset_and_the_other_detectors_keep_theirs(caplog):
    faults.clear()  # only the first of a kind is logged

    class Changed(Counter):
        name = "counter"
        seen: int = state(0)

    trace, before = looping(), Engine(Settings(), detectors=[Counter])
    play(before, trace, slice(2))
    after = Engine(Settings(), detectors=[Changed])
    after.runs.restore(trace.trace_id, before.runs.dump(trace.trace_id))
    old, new = (engine.runs.open[trace.trace_id].detectors for engine in (before, after))
    assert new["counter"].seen == 0
    assert new["loop"].recent == old["loop"].recent != b""
    assert caplog.text.count("its saved state is RESET") == 1


def test_new_settings_apply_to_open_runs_and_keep_their_state():
    trace, engine = looping(), Engine(Settings(detectors={"counter": {"limit": 99}}), detectors=[Counter])
    assert not play(engine, trace, slice(3))
    engine.configure(Settings(detectors={"counter": {"limit": 3}, "loop": {"enabled": False}}))
    assert play(engine, trace, slice(3, None)) == [("counter", "notify")]


@pytest.mark.slow
def test_a_detector_that_sleeps_for_seconds_finishes_only_its_first_call(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sys, time\nfrom spanwatch.detectors import Detector\nclass Sleepy(Detector):\n"
        " def on_step(*_):\n  time.sleep(4)\n  print('awake', file=sys.stderr)"
    )
    command = [*SPANWATCH, "replay", "-", "--detector", "mine:Sleepy"]
    done = subprocess.run(command, input=looping(turns=16).json(), cwd=tmp_path, capture_output=True, timeout=100)
    assert done.stderr.count(b"awake") == 1
    assert b"detector sleepy is SWITCHED OFF" in done.stderr
    assert b"KILL" in done.stdout


def test_instances_share_no_part_of_their_starting_state():
    class Inner(Struct):
        count: int = 0

    class Outer(Struct):
        inner: Inner
        names: list[str]
        sizes: dict[str, list[int]]

    class Nested(Detector):
        outer: Outer = state(Outer(Inner(), [], {"a": [1]}))

    used = Nested().outer
    used.inner.count += 1
    used.names.append("b")
    used.sizes["a"].append(2)
    assert Nested().outer == Outer(Inner(), [], {"a": [1]})
