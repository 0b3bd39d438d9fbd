"""The feed for a warehouse: what it says, and what ClickHouse makes of it."""

import asyncio
import json
import re
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from spanwatch.control.records import Erasure, digest
from tests.docs import ROOT, blocks
from tests.hosts.crashes import START, Clock, Day, settings
from tests.support.memory_cluster import MemoryCluster
from tests.support.programs import free_port, require
from tests.support.samples import consume, healthy, looping
from tests.support.waiting import until

ZOOKEEPER = Path("/usr/share/java/zookeeper.jar")
BUDGET = '[detectors.budget]\nperiods = [{ period = "month", per = "user", steps = 22 }]\n'


async def feed_of_a_day(clock: Clock) -> list[dict]:
    """Two runs loop. The user of one is erased while it is open, and the worker crashes before it has saved."""
    kafka = {"bootstrap": "127.0.0.1:1", "partitions": 2, "feed": True}
    async with MemoryCluster(settings(kafka=kafka)) as cluster:
        day = Day(cluster, clock)
        traces = [looping(start=START - 60, dimensions={"user": user}).end() for user in ("alice", "bob")]
        for trace in traces:
            day.send(trace.protobuf(slice(2)))
        day.say(Erasure(id="e", dimension="user", digest=digest("user", "alice"), author="dpo", time=day.now))
        for trace in traces:
            day.send(trace.protobuf())
        day.wait(5)
        await cluster.restart()
        await cluster.settle()
        return [json.loads(record.value) for record in cluster.log.read(cluster.topics.feed)]


def test_the_feed_has_the_fields_of_the_manual_and_nothing_that_is_erased(monkeypatch):
    monkeypatch.setattr("spanwatch.common.clock.now", clock := Clock())
    records = asyncio.run(feed_of_a_day(clock))
    sections = re.findall(
        r"^### `(\w+)`\n(.*?)(?=^##)", (ROOT / "docs/operate/warehouse.md").read_text(), re.DOTALL | re.MULTILINE
    )
    documented = {
        kind: {"version", "type", *re.findall(r"`(\w+)`", "".join(re.findall(r"^\| `[^|]*", text, re.MULTILINE)))}
        for kind, text in sections
    }
    assert {record["type"]: set(record) for record in records} == documented
    [run] = [record for record in records if record["type"] == "run"]
    assert (run["dimensions"], run["llm_calls"], run["actions"]["loop"]) == ({"user": "bob"}, 8, "kill")
    assert [(each["kind"], each["count"]) for each in run["usage"]] == [("model", 8), ("tool", 8)]
    assert {each["trace_id"] for each in records if each.get("scope") == "run"} == {run["trace_id"]}


@pytest.mark.slow
def test_clickhouse_reads_a_workers_feed_and_follows_an_erasure(serve, kafka, prefix, tmp_path):
    session = pytest.importorskip("chdb.session", reason="pip install -e '.[clickhouse]'").Session(str(tmp_path / "db"))

    def ask(query: str) -> list[list]:
        return json.loads(session.query(query, "JSONCompact").data())["data"]

    def once_read(count: str, wanted: int) -> None:
        """chDB reads no topic in the background, so this does what the view of kafka.sql would."""

        def enough() -> bool:
            direct = "SETTINGS stream_like_engine_allow_direct_select = 1"
            session.query(f"INSERT INTO spanwatch_feed SELECT record FROM spanwatch_kafka {direct}")
            return ask(f"SELECT count() FROM {count}") == [[wanted]]

        until(enough, 40, count)

    def run_file(name: str) -> None:
        text = _in_chdb((ROOT / "deploy/clickhouse" / name).read_text())
        session.query(text.replace("localhost:9092", kafka).replace("spanwatch.feed", f"{prefix}.feed"))

    worker = serve(
        "--kafka", kafka, config=f"[runs]\ngrace_seconds = 0.5\n{BUDGET}", env={"SPANWATCH_KAFKA__FEED": "true"}
    )
    for user in ("张伟", 'o\'neil "bob"'):
        options = {"start": time.time() - 60, "dimensions": {"user": user, "tenant": "acme"}}
        for trace in healthy(**options), looping(**options).end():
            worker.send(trace.protobuf())
    try:
        run_file("tables.sql")
        run_file("kafka.sql")
        session.query("DROP VIEW spanwatch_from_kafka")
        once_read("spanwatch_runs FINAL", 4)
        once_read("spanwatch_findings FINAL WHERE detector = 'budget'", 2)
        records = [record.value.decode() for record in consume(kafka, f"{prefix}.feed")]
        session.query("INSERT INTO spanwatch_feed FORMAT JSONAsString " + "\n".join(records))  # all of it once more

        for kind, key in ("run", "trace_id"), ("finding", "id"):
            sent = {each[key]: each for each in map(json.loads, records) if each["type"] == kind}
            query = f"SELECT * FROM spanwatch_{kind}s FINAL SETTINGS date_time_output_format = 'unix_timestamp'"
            rows = json.loads(session.query(query, "JSON").data())["data"]
            assert len(rows) == len(sent)
            for row in rows:
                assert {"version", "type", *row} == set(sent[row[key]])
                for name, stored in row.items():
                    assert _as_sent(name, stored) == _roughly(sent[row[key]][name]), name

        until(lambda: len(worker.get("/api/runs").json()["runs"]) == 4)
        [(tenant, _, usd)] = ask(*blocks("operate/warehouse.md", "sql"))
        assert (tenant, usd) == (
            "acme",
            pytest.approx(sum(run["cost_usd"] for run in worker.get("/api/runs").json()["runs"])),
        )

        assert worker.cli("erase", "user=张伟").returncode == 0
        once_read("spanwatch_erasures FINAL", 1)
        for _ in range(2):
            run_file("erase.sql")
        users = "SELECT DISTINCT dimensions['user'] FROM spanwatch_{} WHERE dimensions['user'] != ''"
        assert ask(users.format("runs")) == ask(users.format("findings")) == [['o\'neil "bob"']]
        assert ask("SELECT count() FROM spanwatch_runs FINAL WHERE length(trace_id) = 32") == [[2]]
        assert ask(*blocks("operate/warehouse.md", "sql"))[0][::2] == ["acme", pytest.approx(usd)]

        assert worker.cli("erase", "tenant=acme").returncode == 0
        once_read("spanwatch_erasures FINAL", 2)
        run_file("erase.sql")
        assert ask("SELECT count() FROM spanwatch_runs") == [[0]]
    finally:
        session.close()


@pytest.mark.slow
def test_replicated_tables_accept_the_deletions(tmp_path):
    """chDB never wakes a replica, so it checks a deletion as a server does, and then cannot carry it out."""
    sessions = pytest.importorskip("chdb.session", reason="pip install -e '.[clickhouse]'")
    if not ZOOKEEPER.exists():
        pytest.skip("apt install zookeeper")
    port, config, own = free_port(), tmp_path / "config.xml", tmp_path / "zoo.cfg"
    own.write_text(f"dataDir={tmp_path}\nclientPort={port}\nclientPortAddress=127.0.0.1\nadmin.enableServer=false")
    node = f"<node><host>127.0.0.1</host><port>{port}</port></node>"
    config.write_text(f"<clickhouse><zookeeper>{node}</zookeeper></clickhouse>")
    command = [require("java"), "-cp", ZOOKEEPER, "org.apache.zookeeper.server.ZooKeeperServerMain", own]
    tables, erase = ((ROOT / "deploy/clickhouse" / name).read_text() for name in ("tables.sql", "erase.sql"))
    paths = (f"ReplicatedReplacingMergeTree('/table{number}', 'one'" for number in range(9))
    with subprocess.Popen(command) as zookeeper, ExitStack() as stack:
        stack.callback(zookeeper.kill)
        until(lambda: _serves(port), 120)
        session = stack.enter_context(sessions.Session(f"{tmp_path}/db?config-file={config}"))
        session.query(re.sub(r"ReplacingMergeTree\(", lambda _: f"{next(paths)}, ", tables))
        session.query(re.search(r"CREATE TABLE[^;]+", erase)[0])
        runs, findings = re.findall(r"ALTER TABLE[^;]+", erase)
        for deletion in runs, findings:
            with pytest.raises(Exception, match="Cannot assign mutation"):
                session.query(deletion)


def _serves(port: int) -> bool:
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 5) as zookeeper:
        zookeeper.sendall(b"srvr")
        return b"Mode" in zookeeper.makefile("rb").read()
    return False


def _in_chdb(sql: str) -> str:
    """chDB renames a session's database, and its mutations know only the new name."""
    return re.sub(r"FROM (spanwatch_erased_keys\)\nSETTINGS)", r"FROM __chdb_ns_1__default.\1", sql)


def _as_sent(name: str, stored: object) -> object:
    if name in ("start", "end", "began", "first_arrival", "time"):
        return float(stored)
    return json.loads(stored) if name == "evidence" else stored


def _roughly(value: object) -> object:
    return pytest.approx(value, rel=0, abs=1e-5) if isinstance(value, float) else value
