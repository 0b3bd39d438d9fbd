"""`spanwatch demo`, as a user runs it."""

import json
import os
import re
import signal
import socket
import subprocess
import urllib.request

import pytest

from tests.support.programs import free_port
from tests.support.server import SPANWATCH
from tests.support.waiting import until

DETECTORS = {"loop", "truncation", "empty_result", "cost_spike", "tool_failure_rate", "budget", "stall", "quality"}
DETECTORS |= {"vitals"}


def check_story(output: str) -> None:
    assert set(re.findall(r"^ +alert +(\w+): ", output, re.MULTILINE)) == DETECTORS
    assert "drew no alerts" in output
    assert re.search(r"Cost per run has .* in sales-assistant *\n.* since prompt version p13 appeared", output)
    assert re.search(r"asks 20 times.*\n +spared ", output)
    transcript = output.partition("The killed run's transcript")[2].partition("What the kill saved")[0]
    assert re.search(r"user +Where is my blue kettle\? Write to \[email \w+\]", transcript)
    assert re.search(r"call +search_orders .*blue kettle.* result .* folded +That came \d+ more", transcript, re.DOTALL)
    assert output.count("RunKilled: ") == 2
    whole, spent, saved = (
        [float(cell.replace(",", "")) for cell in row]
        for row in re.findall(r"(\d+) +([\d,]+) +\$(\S+) *$", output, re.MULTILINE)
    )
    assert spent[0] < whole[0] == 50
    assert all(
        part > 0 and abs(part + rest - total) < 0.011  # money is rounded to cents
        for part, rest, total in zip(spent, saved, whole, strict=True)
    )


def test_it_tells_its_story_stays_up_with_traffic_and_leaves_nothing(tmp_path, receiver):
    address, scratch, transcript = f"127.0.0.1:{free_port()}", tmp_path / "scratch", tmp_path / "transcript"
    scratch.mkdir()
    theirs = {"SPANWATCH_SLACK": receiver.url, "SPANWATCH_SHADOW": "true", "TMPDIR": str(scratch)}

    def runs() -> list[dict]:
        with urllib.request.urlopen(f"http://{address}/api/runs?limit=1000") as answer:
            return json.load(answer)["runs"]

    with transcript.open("w") as output:
        command = [*SPANWATCH, "demo", "--stay", "--http", address]
        demo = subprocess.Popen(command, cwd=scratch, env=os.environ | theirs, stdout=output, stderr=output)
    try:
        until(lambda: "Ctrl-C" in transcript.read_text() or demo.poll() is not None, 180)
        check_story(transcript.read_text())
        assert f"The console is at http://{address}/" in transcript.read_text()
        before = len(runs())
        until(lambda: len(runs()) >= before + 2)
        for dimension in ("tenant", "user", "prompt_version", "outcome"):
            assert len({run["dimensions"].get(dimension) for run in runs()} - {None}) > 1
    finally:
        demo.send_signal(signal.SIGTERM)
        assert demo.wait(60) == 0
    assert "Traceback" not in transcript.read_text()
    assert list(scratch.iterdir()) == [] and receiver.requests == []
    with pytest.raises(OSError):
        runs()


@pytest.mark.slow
def test_it_ends_by_itself(tmp_path):
    done = subprocess.run([*SPANWATCH, "demo"], cwd=tmp_path, capture_output=True, text=True, timeout=180)
    assert (done.returncode, done.stderr) == (0, "")
    check_story(done.stdout)
    assert "spanwatch demo --stay" in done.stdout


def test_a_busy_or_malformed_address_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        taken = f"127.0.0.1:{busy.getsockname()[1]}"
        for address, complaint in {taken: f"cannot listen on {taken}", "4318": "--http must be HOST:PORT"}.items():
            done = subprocess.run([*SPANWATCH, "demo", "--http", address], capture_output=True, text=True)
            assert done.returncode == 1
            assert done.stderr.startswith(f"spanwatch: {complaint}") and done.stderr.count("\n") == 1
