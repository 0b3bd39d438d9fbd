"""examples/typescript, on the real Vercel AI SDK."""

import shutil
import subprocess

import pytest

from tests.docs import ROOT
from tests.frameworks.stopping import model_environment, stored_run
from tests.support.model import ANSWER, Model
from tests.support.programs import free_port, require
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    folder = tmp_path_factory.mktemp("typescript")
    ignore = shutil.ignore_patterns("node_modules")
    shutil.copytree(ROOT / "examples" / "typescript", folder, ignore=ignore, dirs_exist_ok=True)
    subprocess.run([require("npm"), "install", "--no-audit", "--no-fund"], cwd=folder, check=True)
    return folder


def start(example, model, url, *tasks, token=""):
    environment = model_environment(model) | {"SPANWATCH_URL": url, "SPANWATCH_TOKEN": token}
    command = [require("node"), "--import", "tsx", "agent.ts", *tasks]
    return subprocess.Popen(command, cwd=example, env=environment, stdout=subprocess.PIPE, text=True)


def test_it_is_well_typed(example):
    subprocess.run(["npm", "run", "check"], cwd=example, check=True)


def test_a_looping_agent_is_stopped_beside_a_healthy_one(example, serve):
    server = serve(config='[server.tokens]\nagent = "for-agents"\noperator = "for-people"')
    server.token = "for-people"
    with Model() as model:
        agent = start(example, model, server.url, "TASK-loop-1", "TASK-healthy-1", token="for-agents")
        stopped, answer = agent.communicate(timeout=120)[0].splitlines()
    assert stopped.startswith("Stopped: ") and answer == ANSWER
    [kill] = until(lambda: server.get("/api/review").json()["kills"])
    run = stored_run(server, kill["trace_id"])
    [drew] = [finding["span_id"] for finding in run["findings"] if finding["id"] == kill["id"]]
    [end] = [run["run"]["start"] + row["offset"] + row["seconds"] for row in run["steps"] if row["span_id"] == drew]
    assert sum(start > end for start in model.calls["TASK-loop-1"]) <= 1


def test_it_reconnects_and_aborts_a_model_call_in_flight(example, serve):
    server = serve()
    with Model() as model:
        agent = start(example, model, server.url, "TASK-stuck-1")
        try:
            [run] = until(lambda: server.get("/api/runs").json()["runs"])
            until(lambda: len(model.calls["TASK-stuck-1"]) == 2)
            server.kill()
            server.start()
            assert server.cli("kill", "--run", run["trace_id"], "--reason", "by hand").returncode == 0
            assert "by hand" in agent.communicate(timeout=60)[0]
        finally:
            agent.kill()


def test_it_answers_with_no_server(example):
    with Model() as model:
        agent = start(example, model, f"http://127.0.0.1:{free_port()}", "TASK-healthy-1")
        assert (agent.communicate(timeout=120)[0], agent.returncode) == (ANSWER + "\n", 0)
