"""What any release stored opens whole."""

import tarfile
from contextlib import closing
from copy import deepcopy

import msgspec
import pytest

from spanwatch.alerts.stage import Alerts
from spanwatch.common.formats import VERSION
from spanwatch.control.records import Command, FindingRecord, Signal
from spanwatch.control.signals import SIGNAL
from spanwatch.detectors.plugin import faults
from spanwatch.engine.engine import Engine
from spanwatch.history import History
from spanwatch.history.store import records, runs
from spanwatch.history.views.listing import find_runs
from spanwatch.history.views.query import RunQuery
from spanwatch.settings import Settings
from spanwatch.streams.checkpoint import Checkpoint, Items
from spanwatch.streams.embedded.host import NOTICES
from spanwatch.streams.embedded.journal import Journal
from spanwatch.streams.embedded.state import StateFile
from spanwatch.streams.kafka import outgoing
from spanwatch.streams.kafka.partitions.sequencer import Sequencer
from tests.hosts.stored import FINISHED, FIXTURES, HALFWAY, JOURNALED, KILLED, REFUNDS
from tests.support import workload

SETTINGS = Settings(load=["crowd:RefundSpree", "crowd:Census"], alerts={"webhook": "http://127.0.0.1:1/"})


@pytest.fixture(params=range(1, VERSION + 1))
def folder(request, tmp_path, monkeypatch):
    (tmp_path / "crowd.py").write_text(workload.DETECTORS)
    monkeypatch.syspath_prepend(tmp_path)
    with tarfile.open(FIXTURES / f"{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    faults.clear()
    return tmp_path


def collected(into: dict) -> Items:
    return Items(dict, into.__setitem__)


def check_engine(engine: Engine) -> float:
    """It goes on from where it was. Returns the time."""
    now = engine.runs.open[KILLED.trace_id].last_arrival
    assert engine.runs.open[KILLED.trace_id].killed
    assert engine.runs.closed[FINISHED.trace_id].totals.cost_usd == pytest.approx(0.006)
    assert engine.fleets.instances["census", "", ""].detector.tools == 14
    rest = HALFWAY.protobuf(slice(4, 14)) + deepcopy(REFUNDS).tool("refund", {"id": 3}, "ok 3").protobuf()
    engine.take(engine.context.intake.protobuf(rest, now).steps)
    assert {("loop", "steer"), ("refund_spree", "notify")} <= {
        (each.detector, each.action) for each in engine.drain().records
    }
    assert engine.runs.open[HALFWAY.trace_id].totals.llm_calls == 7
    assert not faults
    return now


def check_alerts(saved: dict[str, bytes], now: float) -> None:
    alerts = Alerts(SETTINGS.alerts, "")
    Checkpoint({"alerts": Items(alerts.changes, alerts.restore)}, saved, None)
    alerts.advance(now)
    assert [silence.match for silence in alerts.silences.active] == [{"agent": "noisy"}]
    assert [item.message.trace_ids for item in alerts.outbox.waiting["webhook"].values()] == [[KILLED.trace_id]]


def test_the_embedded_servers_files(folder):
    engine, board = Engine(SETTINGS), {}
    with closing(StateFile(folder)) as state, closing(Journal(folder)) as journal:
        stages = {"runs": engine.runs, "fleets": engine.fleets, "board": collected(board)}
        ((_, entry),) = journal.after(Checkpoint(stages, state.read("engine"), None).position)
        check_alerts(state.read("alerts"), check_engine(engine))
    assert [step.trace_id for step in entry.steps] == [JOURNALED.trace_id] * 4
    (spare,), (letter,) = NOTICES.unpack(board.pop("notices"))
    assert (spare.agent, letter.source) == ("vip", "http")
    assert sorted(SIGNAL.unpack(value).action for value in board.values()) == ["kill", "steer"]
    with closing(History(folder / "history.db", SETTINGS.history)) as history, history.read() as db:
        assert sorted(run.summary.totals.llm_calls for run in runs.load(db, "1")) == [2, 2, 3, 8]
        assert [run.llm_calls for run in find_runs(db, RunQuery(order="most_steps")).runs] == [8, 3, 2, 2]
        assert {FindingRecord, Signal, Command} <= set(map(type, records.load(db, "1")))


def test_the_kafka_topics(folder):
    stored = msgspec.msgpack.decode((folder / "topics.msgpack").read_bytes())

    def values(topic: str, form) -> list:
        return [form.unpack(value) for _, value in stored[f"spanwatch.{topic}"] if value]

    def state(topic: str) -> dict[str, bytes]:
        latest = dict(stored[f"spanwatch.{topic}.state"])
        return {key.decode().removeprefix("0/"): value for key, value in latest.items() if value}

    engine, sources = Engine(SETTINGS), {}
    Checkpoint({"runs": engine.runs, "held": Sequencer(1000)}, state("steps"), None)
    Checkpoint({"fleets": engine.fleets, "sources": collected(sources)}, state("observations"), None)
    check_alerts(state("findings"), check_engine(engine))
    assert sum(len(record.steps) for record in values("steps", outgoing.STEPS)) == 30
    assert "census" in {
        it.detector for each in values("observations", outgoing.OBSERVATIONS) for it in each.observations
    }
    assert {FindingRecord, Signal} <= {type(each) for record in values("findings", outgoing.RECORDS) for each in record}
    assert FINISHED.trace_id in {run.trace_id for some, _ in values("summaries", outgoing.SUMMARIES) for run in some}
    assert [each.agent for (each,) in values("commands", outgoing.RECORDS)] == ["vip"]
    assert [letter.source for letter in values("dead_letters", outgoing.DEAD_LETTER)] == ["http"]
    assert values("thresholds", outgoing.THRESHOLD)
    assert msgspec.json.decode(stored["spanwatch.signals"][-1][1], type=Signal).trace_id == KILLED.trace_id
