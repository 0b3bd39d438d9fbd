"""The page for a new user, followed step by step."""

import os
import subprocess
import sys
from pathlib import Path

from tests.docs import blocks
from tests.support.server import KILL_AT
from tests.support.waiting import until


def test_from_shadow_mode_to_a_kill(serve):
    shadow, live = blocks("start.md", "toml")
    first_run, doctor, review, second_run, pausing = blocks("start.md", "sh")
    server = serve(config=shadow, env={KILL_AT: ""})
    agent, own_agent = blocks("start.md", "python")
    assert [own_agent] == blocks("README.md", "python")  # which is tested with the real framework
    (server.directory / "agent.py").write_text(agent.replace("http://127.0.0.1:4318", server.url))
    env = os.environ | {"SPANWATCH_URL": server.url, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    def shell(commands: str) -> str:
        return subprocess.check_output(["bash", "-ec", commands], cwd=server.directory, env=env, text=True, timeout=120)

    run_agent, audit = first_run.splitlines()
    assert shell(run_agent) == "Finished all 30 turns.\n"
    assert "shadow" in until(lambda: "withheld" in (log := shell(audit)) and log)
    until(lambda: "trial-agent" in shell(doctor))
    assert "trial-agent" in shell(review)

    server.config.write_text(live)
    until(lambda: "reloaded" in server.log.read_text())
    assert shell(second_run).startswith("Stopped: ")
    pause, resume = pausing.splitlines()
    shell(pause)
    assert shell(second_run) == "Finished all 30 turns.\n"
    shell(resume)
    assert server.get("/api/commands").json() == []
