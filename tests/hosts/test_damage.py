"""Real servers whose files are locked, full, missing or damaged."""

import random
import resource
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from spanwatch.testing import Trace
from tests.support.files import files_with
from tests.support.samples import healthy, looping
from tests.support.server import Server
from tests.support.waiting import until

CONFIG = "[runs]\ngrace_seconds = 0.1\n[fuse]\nenabled = false\n"
WHO = {"author": "ops", "reason": "a test"}
RUNS = 200
PAGE = 4096
VIEWS = ("/api/costs?by=agent", "/api/runs", "/api/audit", "/api/tools", "/api/overview")


def seeds(quick: int, slow: int) -> list:
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


def send_runs(server: Server, runs: int) -> None:
    for _ in range(runs // 10):
        server.send(b"".join(healthy().protobuf() for _ in range(10)))


def stored_runs(server: Server) -> int | None:
    answer = server.get("/api/costs?by=agent")
    return answer.json()["total"]["runs"] if answer.status == 200 else None


def check_kills(server: Server) -> None:
    """By a detector, and by an operator."""
    loop, going = looping(), Trace().model()
    server.send(loop.protobuf() + going.protobuf())
    assert server.post("/api/commands", WHO | {"verb": "kill", "trace_id": going.trace_id}).status == 201
    assert server.signal(loop.trace_id, 30, "kill") and server.signal(going.trace_id, 30, "kill")
    assert server.get("/readyz").status == 200


def check_state_is_whole(server: Server) -> None:
    assert "vip" in [order["agent"] for order in server.get("/api/commands").json()]


def refusal(server: Server) -> str | None:
    """Starts the server. Returns its last words if it will not run."""
    process = server.start(wait=False).process
    try:
        server.wait_ready()
    except AssertionError:
        assert process.returncode == 1 and "Traceback" not in server.log.read_text()
        return server.log.read_text().splitlines()[-1]
    return None


@contextmanager
def locked(path: Path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def overwrite(path: Path, page: int, data: bytes = bytes(PAGE)) -> None:
    with path.open("r+b") as file:
        file.seek(page * PAGE)
        file.write(data)


def first_page(path: Path, table: str) -> int:
    with closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT rootpage - 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone()[0]


HARMS = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: PAGE + PAGE // 2]),
    "missing": Path.unlink,
}


@pytest.fixture(scope="module")
def used_folder(tmp_path_factory) -> Path:
    server = Server(tmp_path_factory.mktemp("used"), config=CONFIG).start()
    try:
        send_runs(server, RUNS)
        server.post("/api/commands", WHO | {"verb": "spare", "agent": "vip"})
        until(lambda: stored_runs(server) == RUNS)
    finally:
        assert server.stop() == 0
    return server.data_dir


@pytest.fixture
def server(used_folder, tmp_path, hurry):
    """Not yet started, with a copy of that folder."""
    hurry("embedded.host", REPORT_SECONDS=0.5)
    server = Server(tmp_path, config=CONFIG, env={"PYTHONPATH": str(tmp_path)})
    server.grpc = "off"
    shutil.copytree(used_folder, server.data_dir)
    yield server
    server.kill()
    print(server.log.read_text())
    assert "Traceback" not in server.log.read_text()


def test_a_locked_history_holds_nothing_up_and_loses_nothing_even_through_a_crash(server):
    server.config.write_text(CONFIG + "[limits]\npending_spans = 50")
    with locked(server.start().data_dir / "history.db"):
        send_runs(server, 100)
        until(lambda: b"These pages are out of date" in server.get("/").body)
        check_kills(server)
        server.kill()
        check_kills(server.start())
        assert stored_runs(server) == RUNS
    until(lambda: stored_runs(server) == RUNS + 100 and not server.metric("spanwatch_lag_records"))
    events = [entry["event"] for entry in server.get("/api/audit").json()["entries"]]
    assert (events.count("order to kill"), events.count("kill")) == (2, 4)
    assert b"These pages are out of date" not in server.get("/").body


def test_a_backlog_for_history_is_bounded_and_keeps_operators_orders(server):
    server.config.write_text(CONFIG + "[limits]\njournal_bytes = 100_000")
    with locked(server.start().data_dir / "history.db"):
        send_runs(server, 10)
        until(lambda: b"These pages are out of date" in server.get("/").body)
        server.post("/api/commands", WHO | {"verb": "spare", "agent": "kept"})
        send_runs(server, 1000)
        until(lambda: server.metric("spanwatch_limit_hits_total", limit="journal_bytes"))
        check_kills(server)
        assert server.stop() == 0
    with closing(sqlite3.connect(server.data_dir / "journal.db")) as db:
        assert db.execute("SELECT total(length(entry)) FROM journal").fetchone()[0] < 100_000
    server.start()
    until(lambda: b"agent kept" in server.get("/api/audit").body)
    assert "journal.db is full" in server.log.read_text()


def test_a_user_who_is_erased_while_history_is_locked_ends_up_in_no_file(server):
    with locked(server.start().data_dir / "history.db"):
        server.send(healthy(dimensions={"user": "user-4711"}).protobuf())
        until(lambda: server.metric("spanwatch_runs_total"))
        assert server.post("/api/erasures", {"dimension": "user", "value": "user-4711", "author": "ops"}).status == 202
    until(lambda: not files_with(server.data_dir, "user-4711"))


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_history_that_cannot_grow_holds_nothing_up(server):
    with closing(sqlite3.connect(server.start().data_dir / "history.db", isolation_level=None)) as db:
        db.execute("PRAGMA wal_autocheckpoint = 0")
        db.execute("INSERT INTO marks VALUES ('ballast', zeroblob(20000000))")
        size = (server.data_dir / "history.db-wal").stat().st_size  # far more than the other files need
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        send_runs(server, 50)
        until(lambda: b"These pages are out of date" in server.get("/").body)
        check_kills(server)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    until(lambda: stored_runs(server) == RUNS + 50)


def test_a_damaged_history_is_set_aside_and_the_state_stays_whole(server):
    overwrite(history := server.data_dir / "history.db", first_page(history, "usage"))
    send_runs(server.start(), 10)
    until(lambda: f"{history} is damaged" in server.log.read_text() and stored_runs(server) == 10)
    check_kills(server)
    (kept,) = server.data_dir.glob("history.damaged-*.db")
    assert kept.name in server.log.read_text() and kept.name.encode() in server.get("/").body
    assert server.stop() == 0
    check_state_is_whole(server.start())


def test_a_history_from_a_backup_brings_no_erased_user_back(server, tmp_path):
    def runs_of_alice() -> int:
        return server.get("/api/runs?where=user=alice").json()["total"]

    server.start().send(healthy(dimensions={"user": "alice"}).protobuf())
    until(runs_of_alice)
    history, backup = server.data_dir / "history.db", tmp_path / "backup.db"
    with closing(sqlite3.connect(history)) as db, closing(sqlite3.connect(backup)) as copy:
        db.backup(copy)
    assert server.cli("erase", "user=alice").returncode == 0
    assert server.stop() == 0
    for file in server.data_dir.glob("history.db*"):
        file.unlink()
    shutil.copy(backup, history)
    server.start()
    assert runs_of_alice() == 0
    assert stored_runs(server) >= RUNS


def test_a_reader_is_told_of_damage_which_is_then_set_aside(server):
    overwrite(history := server.data_dir / "history.db", first_page(history, "usage"))
    answer = server.start().get("/costs")
    assert answer.status == 503 and f"history cannot be read from {history}" in answer.body.decode()
    until(lambda: stored_runs(server) == 0)
    history.unlink()
    answer = server.get("/api/runs")
    assert answer.status == 503 and f"history cannot be read from {history}" in answer.body.decode()
    until(lambda: stored_runs(server) == 0)


@pytest.mark.parametrize("harm", ["emptied", pytest.param("cut short", marks=pytest.mark.slow)])
def test_a_history_that_cannot_be_opened_is_set_aside(server, harm):
    HARMS[harm](history := server.data_dir / "history.db")
    check_kills(server.start())
    assert f"{history} is damaged" in server.log.read_text() and stored_runs(server) == 0


@pytest.mark.parametrize("harm", HARMS)
def test_a_lost_state_is_named_and_left_alone(server, harm):
    HARMS[harm](state := server.data_dir / "state.db")
    before = state.exists() and state.read_bytes()
    words = refusal(server)
    assert str(state) in words and "move state.db and journal.db" in words
    assert before == (state.exists() and state.read_bytes())
    if harm == "emptied":  # the remedy works
        for path in (*server.data_dir.glob("state.db*"), *server.data_dir.glob("journal.db*")):
            path.unlink()
        assert stored_runs(server.start()) == RUNS and "detection starts afresh" in server.log.read_text()


@pytest.mark.parametrize("gone", ["1", pytest.param("key NOT LIKE '%head'", marks=pytest.mark.slow)])
def test_a_state_without_its_rows_is_named(server, gone):
    with closing(sqlite3.connect(state := server.data_dir / "state.db")) as db, db:
        db.execute(f"DELETE FROM state WHERE {gone}")
    assert str(state) in refusal(server)


@pytest.mark.slow
def test_a_state_that_has_lost_its_log_is_named(server):
    server.start().post("/api/commands", WHO | {"verb": "spare", "agent": "later"})
    server.kill()
    (server.data_dir / "state.db-wal").unlink()
    assert "state.db is older than journal.db" in server.start().log.read_text()


@pytest.mark.parametrize("harm", ["emptied", "missing", pytest.param("cut short", marks=pytest.mark.slow)])
def test_a_lost_journal_is_named_and_the_server_goes_on_from_its_checkpoint(server, harm):
    HARMS[harm](journal := server.data_dir / "journal.db")
    check_state_is_whole(server.start())
    assert f"{journal} is " in server.log.read_text()
    send_runs(server, 10)
    server.kill()
    server.start()
    until(lambda: stored_runs(server) == RUNS + 10)


@pytest.mark.parametrize("seed", seeds(1, 16))
@pytest.mark.parametrize("file", ["history.db", "state.db", "journal.db"])
def test_any_damaged_page_is_harmless_or_named(server, file, seed):
    rng, path = random.Random(f"{file} {seed}"), server.data_dir / file
    overwrite(path, rng.randrange(path.stat().st_size // PAGE), rng.randbytes(PAGE) if seed % 2 else bytes(PAGE))
    if words := refusal(server):
        assert file == "state.db" and f"{path} is damaged" in words
        return
    check_kills(server)
    for view in VIEWS:
        answer = server.get(view)
        assert answer.status == 200 or (answer.status == 503 and b"history.db" in answer.body)
    server.send((last := healthy("after")).protobuf())
    until(lambda: server.get(f"/api/runs/{last.trace_id}").status == 200)
    until(lambda: stored_runs(server) == RUNS + 1 or "history.db is damaged" in server.log.read_text())
    assert server.stop() == 0
    check_state_is_whole(server.start())


@pytest.mark.slow
def test_on_kafka_a_damaged_history_is_loaded_again_and_a_locked_one_catches_up(serve, kafka):
    server = serve("--kafka", kafka, config=CONFIG)
    send_runs(server, 20)
    until(lambda: stored_runs(server) == 20)
    with locked(history := server.data_dir / "history.db"):
        send_runs(server, 10)
        until(lambda: b"These pages are out of date" in server.get("/").body)
        check_kills(server)
    until(lambda: stored_runs(server) == 30)
    assert server.stop() == 0
    overwrite(history, first_page(history, "usage"))
    send_runs(server.start(), 10)
    check_kills(server)
    until(lambda: stored_runs(server) == 40)
    assert f"{history} is damaged" in server.log.read_text() and "Traceback" not in server.log.read_text()
