import asyncio
import json
import shlex
import subprocess
import time
import tomllib
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from math import comb
from pathlib import Path
from typing import Any

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from spanwatch.backtest.tuning import upper_bound
from spanwatch.settings import load_settings
from spanwatch.testing import Trace
from tests.docs import blocks
from tests.support.forked import spanwatch
from tests.support.programs import free_port
from tests.support.server import Server
from tests.support.waiting import until

START = 1_800_000_000.0
CALL_TOKENS, CALL_USD = 1050, 0.003  # gpt-4o at $2.50 and $10 a million
Cli = Callable[..., subprocess.CompletedProcess[str]]


@pytest.fixture
def cli(tmp_path: Path) -> Cli:
    return partial(spanwatch, cwd=tmp_path)


def answer(done: subprocess.CompletedProcess[str]) -> Any:
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def repeating(calls: int, outcome: str | None, start: float = START) -> Trace:
    """On default settings the sixteenth call draws a kill."""
    trace = Trace(start=start, dimensions={"outcome": outcome} if outcome else None, seed=f"{calls} {start}")
    for _ in range(calls):
        trace.turn("search", {"id": 1}, ["order 1"])
    return trace.answer().end()


def write(path: Path, *traces: Trace) -> Path:
    path.write_bytes(b"\n".join(trace.json() for trace in traces))
    return path


def history(*groups: tuple[int, int, str | None]) -> list[Trace]:
    runs = [(calls, outcome) for count, calls, outcome in groups for _ in range(count)]
    return [repeating(calls, outcome, START + 100 * at) for at, (calls, outcome) in enumerate(runs)]


def test_it_counts_kills_savings_and_alerts_for_two_settings(cli: Cli, tmp_path: Path) -> None:
    good = repeating(17, "success", START + 100)
    last = repeating(1, "Success", START + 2 * 86400 - 2.5)
    spans = write(tmp_path / "a.jsonl", repeating(30, "failure"), good, repeating(18, None, START + 200), last)
    (tmp_path / "new.toml").write_text("[detectors.loop]\nkill_at = 20")
    both = cli("backtest", "-", "--against", "new.toml", "--format", "json", stdin=spans.read_text())
    old, new = answer(both)["reports"]

    assert [old[key] for key in ("runs", "successful", "failed", "unknown")] == [4, 2, 1, 1]
    assert old["detectors"] == {"loop": old["total"]}
    assert old["total"] == {
        "killed": 3,
        "successful_killed": 1,
        "unknown_killed": 1,
        "saved_tokens": (15 + 3) * CALL_TOKENS,
        "saved_usd": pytest.approx((15 + 3) * CALL_USD),
        "alerts": 3,
        "successful_alerted": 1,
        "alerts_a_day": pytest.approx(1.5),
        "successful_killed_traces": [good.trace_id],
    }
    assert [new["total"][key] for key in ("killed", "successful_killed", "saved_tokens")] == [1, 0, 10 * CALL_TOKENS]

    text = cli("backtest", spans, "--against", "new.toml").stdout
    assert ["all", "detectors", "runs", "killed", "3", "1"] in [line.split() for line in text.splitlines()]
    assert "defaults: 50.00% of successful runs killed; below 97.47% with 95% confidence." in text
    assert good.trace_id in text


def test_each_side_has_its_own_prices_budgets_and_successes(cli: Cli, tmp_path: Path) -> None:
    spans = write(tmp_path / "a.jsonl", *history((1, 20, "escalated"), (1, 4, "solved")))
    (tmp_path / "new.toml").write_text("[detectors.budget.run]\nsteps = 5")
    old, new = answer(cli("backtest", spans, "--against", "new.toml", "--success", "solved", "--format", "json"))[
        "reports"
    ]
    assert (old["successful"], old["failed"], old["total"]["alerts_a_day"]) == (1, 1, None)
    assert old["cost_usd"] == new["cost_usd"] == pytest.approx(26 * CALL_USD)
    assert {name: effect["killed"] for name, effect in new["detectors"].items()} == {"budget": 2, "loop": 1}
    assert new["total"]["killed"] == 2
    assert new["total"]["saved_tokens"] == new["detectors"]["budget"]["saved_tokens"]


def test_a_time_range_of_a_topic(cli: Cli, kafka: str, prefix: str) -> None:
    now = int(time.time())

    async def fill() -> None:
        admin = AIOKafkaAdminClient(bootstrap_servers=kafka)
        await admin.start()
        await admin.create_topics([NewTopic(prefix, 4, 1)])
        await admin.close()
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            for start in (now - 3 * 3600, now - 5400, now - 600):
                trace = repeating(20, "failure", start)
                for at, span in enumerate(trace.spans):  # scattered, as a Collector does
                    encode = trace.json if at % 2 else trace.protobuf
                    stamp = int((start + span.end) * 1000)
                    await producer.send(prefix, encode(slice(at, at + 1)), partition=at % 3, timestamp_ms=stamp)
            await producer.send(prefix, b"junk", partition=0, timestamp_ms=(now - 60) * 1000)

    asyncio.run(fill())
    topic = ("backtest", "--kafka", kafka, "--topic", prefix, "--format", "json")
    everything = cli(*topic)
    assert answer(everything)["reports"][0]["runs"] == 3
    assert f"{prefix}, partition 0, offset" in everything.stderr

    end = datetime.fromtimestamp(now - 3600, UTC).isoformat()
    (report,) = answer(cli(*topic, "--since", "2h", "--until", end))["reports"]
    assert (report["runs"], report["total"]["killed"], report["total"]["saved_tokens"]) == (1, 1, 5 * CALL_TOKENS)
    assert "has no topic absent" in cli("backtest", "--kafka", kafka, "--topic", "absent").stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("backtest", "name files of spans, or a broker"),
        ("backtest a.jsonl --since 2h", "cannot go with files"),
        ("backtest a.jsonl --against absent.toml", "cannot read absent.toml"),
        ("backtest --kafka BROKER --since soon", "--since"),
        ("backtest --kafka BROKER", "cannot read from Kafka"),
        ("tune a.jsonl --max-false-kills 0.5", "such as 0.5%"),
        ("tune a.jsonl --output a.jsonl", "a.jsonl exists"),
        ("tune a.jsonl --verdicts a.jsonl", "does not hold what GET /api/verdicts gives"),
        ("tune a.jsonl", "is known to have succeeded"),
    ],
)
def test_bad_input_gets_one_line(cli: Cli, tmp_path: Path, args: str, message: str) -> None:
    write(tmp_path / "a.jsonl", repeating(2, None))
    done = cli(*args.replace("BROKER", f"127.0.0.1:{free_port()}").split())
    assert done.returncode == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(("events", "trials"), [(0, 598), (1, 10), (3, 1109)])
def test_the_bound_leaves_five_percent(events: int, trials: int) -> None:
    rate = upper_bound(events, trials)
    chance = sum(comb(trials, k) * rate**k * (1 - rate) ** (trials - k) for k in range(events + 1))
    assert chance == pytest.approx(0.05)


def test_tune_gets_bolder_only_with_proof(cli: Cli, tmp_path: Path) -> None:
    spans = write(tmp_path / "a.jsonl", *history((60, 2, "success"), (2, 30, "failure")))
    proven = answer(cli("tune", spans, "--max-false-kills", "5%", "--format", "json"))
    assert (proven["proven"], proven["needed"], proven["loop"]["kill_at"]) == (True, 59, 3)
    assert load_settings(tmp_path / "tuned.toml").detectors["loop"] == proven["loop"]

    text = cli("tune", spans, "--force").stdout
    assert "NOT proven: at kill_at = 15, 0 of 60" in text
    assert "may be up to 4.87%" in text
    assert "at least 598 successful runs" in text


def test_tune_can_bring_early_kills_back(cli: Cli, tmp_path: Path) -> None:
    spans = write(tmp_path / "a.jsonl", *history((20, 2, "success"), (2, 5, "success"), (1, 30, "failure")))
    assert answer(cli("tune", spans, "--max-false-kills", "15%", "--format", "json"))["loop"] == {"kill_at": 5}


def test_tune_spares_what_good_runs_do_and_keeps_the_other_settings(cli: Cli, tmp_path: Path) -> None:
    spans = write(tmp_path / "a.jsonl", *history((10, 18, "success"), (2, 30, "failure")))
    config = tmp_path / "own.toml"
    config.write_text("# ours\r\n[detectors.loop]\r\npolls = 50\r\n[runs]\r\nidle_seconds = 90\r\n", "utf-8-sig")
    assert cli("tune", spans, "--config", config).returncode == 0
    tuned = tmp_path / "tuned.toml"
    assert tuned.read_text().startswith("# ours")
    assert tomllib.loads(tuned.read_text()) == {
        "detectors": {"loop": {"polls": 50, "kill_at": 20}},
        "runs": {"idle_seconds": 90},
    }
    assert tuned.stat().st_mode & 0o077 == 0
    (report,) = answer(cli("backtest", spans, "--config", tuned, "--format", "json"))["reports"]
    assert (report["total"]["killed"], report["total"]["successful_killed"]) == (2, 0)


def test_tune_stops_kills_when_no_level_is_safe(cli: Cli, tmp_path: Path) -> None:
    result = answer(cli("tune", write(tmp_path / "a.jsonl", repeating(40, "success")), "--format", "json"))
    assert (result["chosen"], result["loop"]) == (None, {"max_action": "steer"})


def test_tune_takes_marks_from_a_server(cli: Cli, tmp_path: Path, serve: Callable[..., Server]) -> None:
    server = serve()
    traces = [repeating(calls, None, time.time() - 60) for calls in (30, 19)]
    for trace, right in zip(traces, (True, False), strict=True):
        server.send(trace.protobuf(slice(-1)))
        kill = server.signal(trace.trace_id, wait=20, action="kill")
        mark = {"finding_id": kill["id"], "right": right, "author": "ann"}
        until(lambda mark=mark: server.post("/api/verdicts", mark).status == 201)
    result = answer(cli("tune", write(tmp_path / "a.jsonl", *traces), "--server", server.url, "--format", "json"))
    assert (result["marked"], result["successful"], result["proven"], result["loop"]["kill_at"]) == (2, 1, False, 20)


def test_a_backtest_shows_what_slack_would_have_received(cli: Cli, tmp_path: Path) -> None:
    spans = write(tmp_path / "a.jsonl", *history((1, 30, "failure")))
    (report,) = answer(cli("backtest", spans, "--format", "json"))["reports"]
    assert "its agent confirmed that it stopped" in report["messages"][-1]["text"]
    assert "    What to do: " in cli("backtest", spans, "--messages").stdout


def test_the_examples_on_the_page(cli: Cli, tmp_path: Path) -> None:
    (tmp_path / "spans").mkdir()
    write(tmp_path / "spans" / "a.jsonl", *history((60, 2, "success"), (1, 17, "success"), (4, 60, "failure")))
    (tmp_path / "patient.toml").write_text(blocks("guides/kills.md#backtests", "toml")[0])
    for block in blocks("guides/kills.md", "console"):
        command, _, shown = block.partition("\n")
        assert cli(*shlex.split(command)[2:]).stdout == shown
