"""The judge on real servers."""

import json
import time

import pytest

from spanwatch.control.records import FindingRecord, Judgement
from spanwatch.engine.engine import Engine
from spanwatch.settings import Settings
from spanwatch.testing import Trace
from tests.judge.scripted import HANG, ScriptedJudge, says, scores
from tests.support.files import files_with
from tests.support.samples import consume
from tests.support.server import Server
from tests.support.waiting import until
from tests.transcripts.making import RECORDING, invented, looping, readers, send_and_wait

FLOOR = RECORDING + "judge_support = 0.5\n"
KILLING = '[[policy]]\ndetector = "quality"\nraise_to = "kill"\n'


def scores_of(server: Server, trace: Trace) -> dict[str, float]:
    answer = server.get(f"/api/runs/{trace.trace_id}")
    return answer.json()["judge_scores"] if answer.status == 200 else {}


def erase(server: Server) -> None:
    assert server.post("/api/erasures", {"dimension": "user", "value": "ann", "author": "dpo"}).json()["done"]


def runs_out_of_budget(server: Server) -> None:
    until(lambda: server.metric("spanwatch_judge_out_of_budget"), 90, "the budget to run out")


def test_a_low_score_notifies_and_never_kills_and_its_reason_stays_with_the_content(serve, receiver) -> None:
    with ScriptedJudge((500, b"QUOTED"), says("QUOTED nonsense"), scores()) as model:
        server = serve("--shadow", "--webhook", receiver.url, config=FLOOR + KILLING + model.config())
        trace = looping("I am ann@example.com", dimensions={"user": "ann"})
        send_and_wait(server, trace)
        assert until(lambda: scores_of(server, trace), 90) == {"judge_support": 0.1, "judge_completion": 0.4}
    assert [(one["path"], one["key"]) for one in model.requests] == [("/v1/chat/completions", "Bearer judge-key")] * 3
    assert "I am [email " in model.requests[0]["messages"][1]["content"]
    assert readers(server) == ["the judge, gpt-4o-mini"] * 3

    assert "judge_support, below its floor" in receiver.wait(detector="quality")[0]["summary"]
    run = server.get(f"/api/runs/{trace.trace_id}").json()
    assert [one["action"] for one in run["findings"] if one["detector"] == "quality"] == ["notify"]
    assert [kill["detector"] for kill in run["kills"]] == ["loop"]
    assert "QUOTED &lt;b&gt;RF-20417" in server.get(f"/runs/{trace.trace_id}").body.decode()
    assert "QUOTED" not in f"{run}{receiver.requests}{server.get('/metrics').body}"
    assert server.metric("spanwatch_judge_requests_total", outcome="failed") == 2
    [file] = files_with(server.directory, "QUOTED")
    assert (server.data_dir / "history.recordings" / file).exists()
    erase(server)
    assert files_with(server.directory, "QUOTED") == []


def test_a_model_that_hangs_delays_no_kill_and_its_cost_outlasts_a_crash(serve) -> None:
    with ScriptedJudge(HANG) as model:
        # Room for one request at the most that it could cost.
        server = serve(config=RECORDING + model.config("daily_tokens = 6000\ntimeout_seconds = 600"))
        send_and_wait(server, invented())
        until(lambda: model.requests, 60)
        server.send((loop := looping()).protobuf(slice(-1)))
        assert server.signal(loop.trace_id, 30, "kill")["detector"] == "loop"
        server.kill()
        runs_out_of_budget(server.start())
    assert len(model.requests) == 1


def test_a_run_that_is_erased_while_the_model_thinks_leaves_only_its_cost(serve) -> None:
    def erase_and_score():
        erase(server)
        return scores(tokens=1_000_000)  # $0.15

    with ScriptedJudge(erase_and_score) as model:
        server = serve(config=FLOOR + model.config("daily_usd = 0.15"))
        server.send(invented(dimensions={"user": "ann"}).protobuf())
        until(lambda: server.metric("spanwatch_judge_requests_total"), 60)
        send_and_wait(server, invented())
        runs_out_of_budget(server)
    assert len(model.requests) == 1
    assert files_with(server.directory, "QUOTED") == []


@pytest.mark.slow
def test_on_kafka_a_successor_knows_what_was_judged_and_spent(serve, kafka: str, prefix: str) -> None:
    with ScriptedJudge(scores(tokens=5000)) as model:
        config = FLOOR + model.config("daily_tokens = 11000")
        first, one, other = serve("--kafka", kafka, config=config), invented(), invented()
        send_and_wait(first, one)
        until(lambda: scores_of(first, one), 90)
        first.stop()
        successor = serve("--kafka", kafka, config=config)  # with no history of its own
        send_and_wait(successor, other)
        until(lambda: scores_of(successor, other), 90)
        send_and_wait(successor, invented())
        runs_out_of_budget(successor)
    assert len(model.requests) == 2
    assert "QUOTED" in successor.get(f"/api/runs/{one.trace_id}/transcript").json()["judge_reason"]
    assert "judge_support, below" in json.dumps(successor.get(f"/api/runs/{one.trace_id}").json()["findings"])

    def holds(topic: str, text: bytes) -> bool:
        return any(text in (record.value or b"") for record in consume(kafka, f"{prefix}.{topic}"))

    assert [topic for topic in ("findings", "observations", "recordings") if holds(topic, b"QUOTED")] == ["recordings"]
    assert holds("observations", b"judge_support")


@pytest.mark.parametrize(("later", "actions"), [(0.9, []), (0.1, ["notify"])])
def test_quality_follows_the_scores_over_time(later: float, actions: list[str]) -> None:
    engine = Engine(Settings(policy=[{"detector": "quality", "raise_to": "kill"}]), time.time)
    for number, score in enumerate([0.85, 0.95] * 30 + [later] * 10):
        ids = {"id": str(number), "trace_id": f"{number:032x}", "run_id": "", "agent": "shop", "model": "m"}
        engine.hear(Judgement(**ids, status="scored", time=time.time(), scores={"judge_support": score}))
    assert [one.action for one in engine.drain().records if isinstance(one, FindingRecord)] == actions
