"""History files kept equal through a compacted log, which is a list here, and earlier files merged in."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import pytest

from spanwatch.control.records import Verdict
from spanwatch.history import History
from spanwatch.history.replica import entries
from spanwatch.history.replica.merging import merge
from spanwatch.history.replica.replica import NotACopy, OutOfStep, Replica
from spanwatch.history.replica.tables import SHELVES
from spanwatch.history.settings import HistorySettings
from spanwatch.history.store import purging, recordings
from spanwatch.recording.parts import Excerpt, Note, RecordingPart
from tests.history.making import DAY, NOW, detail, erasure, everything, found, listed, run, signal, steps_of, trace

USERS = ("alice-secret", "bob", "李雷")


class Logged(NamedTuple):
    offset: int
    key: bytes
    value: bytes | None


class Log:
    def __init__(self) -> None:
        self.shelves: dict[int, list[Logged]] = {shelf: [] for shelf in SHELVES}
        self.ends = dict.fromkeys(SHELVES, 0)

    def publish(self, replica: Replica) -> None:
        for page in replica.begin_publication():
            for shelf, key, value in page:
                self.shelves[shelf].append(Logged(self.ends[shelf], key, value))
                self.ends[shelf] += 1
        replica.end_publication(self.ends, erased=True)

    def compact(self, forget: bool = False, chance: random.Random | None = None) -> None:
        """With `chance` it takes only some of what it could, and with `forget` it takes the tombstones too."""
        for logged in self.shelves.values():
            last = {entry.key: entry.offset for entry in logged}
            kept = [entry for entry in logged if last[entry.key] == entry.offset or (chance and chance.random() < 0.5)]
            logged[:] = [entry for entry in kept if entry.value or not forget]

    def load(self, replica: Replica, at_once: int = 1000) -> Replica:
        for shelf, start in replica.offsets().items():
            new, unfinished = [entry for entry in self.shelves[shelf] if entry.offset >= start], []
            for at in range(0, len(new), at_once):
                some = new[at : at + at_once]
                unfinished = replica.apply(shelf, [*unfinished, *some], some[-1].offset + 1)
            replica.check_tally(shelf)
        replica.finish_loading()
        return replica

    def bytes(self) -> bytes:
        return b"".join(entry.key + (entry.value or b"") for logged in self.shelves.values() for entry in logged)


@pytest.fixture
def new_replica(tmp_path) -> Iterator:
    with ExitStack() as stack:

        def make(name: str, **settings: float) -> Replica:
            replica = Replica(tmp_path / name / "history.db", HistorySettings(**settings), lambda: NOW)
            return stack.enter_context(closing(replica))

        yield make


def content(history: History) -> dict[str, object]:
    """Every row of every table, and every recording."""
    with history.read() as db:
        names = {name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        tables = {name: set(db.execute(f"SELECT * FROM {name}")) for name in names - {"shelves", "sqlite_sequence"}}
    return tables | {file.name: file.read_bytes() for file in recordings.folder_beside(history.path).glob("*")}


def store(history: History, numbers: range | list[int], at: float = NOW, revision: int = 3) -> None:
    some = [
        run(n, at + n / 100, revision=revision, agent=f"agent-{n % 2}", dimensions={"user": USERS[n % 3]})
        for n in numbers
    ]
    flagged = some[::4]
    verdicts = [
        Verdict(finding_id=found(each).id, trace_id=each.trace_id, right=True, author="ops", time=at)
        for each in flagged
    ]
    steps = [step for each in some for step in steps_of(each)]
    history.write(steps, some, [*map(found, flagged), *map(signal, flagged), *verdicts], {"source": len(some)})


def part(number: int, text: str) -> RecordingPart:
    excerpt = Excerpt("model", f"{len(text):016x}", NOW - 1, NOW, [Note("user", text)])
    return RecordingPart(trace(number), "", "shop", [excerpt], {"user": USERS[number % 3]}, NOW)


@pytest.mark.parametrize("seed", range(4))
def test_copies_are_equal_whatever_is_written_and_however_the_log_is_compacted(seed, new_replica, monkeypatch):
    monkeypatch.setattr(entries, "PIECE_BYTES", 3000)
    rng, log, now = random.Random(seed), Log(), NOW
    leader, follower = new_replica("one"), new_replica("two")
    for turn in range(25):
        match rng.choice(["runs", "runs", "recording", "prune", "erase"]):
            case "runs":
                store(leader, rng.sample(range(300), 40), now, revision=3 + turn)
            case "recording":
                leader.record([part(rng.randrange(9), "word " * rng.randrange(3000))])
            case "prune":
                leader.prune(now := now + rng.choice([1000, 3 * DAY, 20 * DAY]))
            case "erase":
                leader.write(records=[erasure("user", rng.choice(USERS), now + turn)])
        log.publish(leader)
        log.compact(chance=rng)
        if rng.random() < 0.4:
            assert content(log.load(follower, rng.randint(1, 9))) == content(leader)
            leader, follower = follower, leader
    log.compact(forget=True)
    assert content(log.load(new_replica("empty"), 7)) == content(leader)


def test_an_erased_value_leaves_the_log_and_the_other_files_and_no_key_ever_held_it(new_replica, tmp_path):
    log, leader, follower = Log(), new_replica("one"), new_replica("two")

    def files() -> bytes:
        return b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    store(leader, range(90))
    leader.record([part(0, "her own words")])
    leader.prune(NOW + 1000)
    log.publish(leader)
    log.load(follower)
    assert b"alice-secret" in log.bytes() and b"her own words" in log.bytes()
    assert not any(b"alice" in entry.key for logged in log.shelves.values() for entry in logged)

    leader.write(records=[erasure("user", "alice-secret")])
    log.publish(leader)
    log.load(follower)
    log.compact()
    assert [word for word in (b"alice-secret", b"her own words") if word in log.bytes() + files()] == []
    store(follower, [93])  # it has taken over, and a run of hers comes late
    assert len(listed(follower)) == 60


def test_an_erased_value_leaves_a_file_that_has_never_been_published(new_replica, tmp_path):
    store(replica := new_replica("one"), range(90))
    replica.write(records=[erasure("user", "alice-secret")])
    assert not any(b"alice-secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    (log := Log()).publish(replica)
    assert content(log.load(new_replica("two"))) == content(replica)


def test_a_copy_that_missed_tombstones_or_did_not_publish_is_refused(new_replica):
    log, leader = Log(), new_replica("one")
    store(leader, range(90))
    log.publish(leader)
    stale, diverged = log.load(new_replica("stale")), log.load(new_replica("diverged"))
    store(diverged, [100])
    leader.write(records=[erasure("user", "alice-secret")])
    log.publish(leader)
    log.compact(forget=True)
    for replica, reason in ((stale, "missed deletions"), (diverged, "taken over")):
        with pytest.raises(OutOfStep, match=reason):
            log.load(replica)


def test_an_abandoned_publication_is_made_again(new_replica):
    log, leader = Log(), new_replica("one")
    store(leader, range(50))
    next(leader.begin_publication())
    leader.abandon_publication()
    log.publish(leader)
    assert content(log.load(new_replica("two"))) == content(leader)


def test_an_earlier_file_fills_an_empty_log_and_is_never_overwritten_by_one(new_replica, tmp_path):
    for name in ("first", "second"):
        with closing(History(tmp_path / name / "history.db", HistorySettings(), lambda: NOW)) as earlier:
            store(earlier, range(50))
            wanted = everything(earlier)
    log = Log()
    log.publish(new_replica("first"))
    assert everything(log.load(new_replica("empty"))) == wanted
    with pytest.raises(NotACopy):
        log.load(new_replica("second"))


def test_a_copy_that_the_embedded_server_has_written_to_is_a_copy_no_more(new_replica):
    log, leader = Log(), new_replica("one")
    store(leader, range(9))
    log.publish(leader)
    leader.close()
    with closing(History(leader.path, HistorySettings(), lambda: NOW)) as embedded:
        store(embedded, [10])
    with pytest.raises(NotACopy):
        log.load(new_replica("one"))


def test_a_new_table_comes_along(new_replica):
    def with_table(name: str) -> Replica:
        new_replica(name).db.execute("CREATE TABLE notes (topic TEXT, number INTEGER, PRIMARY KEY (topic, number))")
        return new_replica(name)

    log, leader, follower = Log(), with_table("one"), with_table("two")
    for change in ("INSERT INTO notes VALUES ('a', 1), ('b', 2)", "UPDATE notes SET number = 3 WHERE topic = 'a'"):
        leader.db.execute(change)
        log.publish(leader)
        log.load(follower)
    assert content(follower)["notes"] == {("a", 3), ("b", 2)}


# The days, counted back from now, whose runs each file has seen. Runs of over 30 days ago are only in its totals.
@pytest.mark.parametrize(
    ("earlier_days", "present_days"),
    [
        ([90, 40, 20, 2, 1], [2, 1, 0]),  # its worker was upgraded last
        ([90, 40], [90, 40, 20, 0]),  # it was the control process long ago
        ([90, 60, 40, 20, 0], [90, 0]),  # the present file came from a stale one
        ([40, 1], []),
    ],
)
def test_a_merge_loses_nothing_and_counts_nothing_twice(earlier_days, present_days, new_history, new_replica):
    def fill(history: History, days: list[int]) -> History:
        for day in sorted(days, reverse=True):
            store(history, range(100 * day, 100 * day + 30), NOW - day * DAY)
        history.prune(NOW)
        return history

    log, whole = Log(), fill(new_history(), list({*earlier_days, *present_days}))
    earlier, present = fill(new_history(), earlier_days), fill(new_replica("present"), present_days)
    log.publish(present)
    for history in (whole, present):
        history.write(records=[erasure("user", "alice-secret", NOW + 100)])
    for _ in range(2):
        list(merge(earlier, present, NOW))
        assert everything(present) == everything(whole)
        assert {row[1:] for row in content(present)["records"]} == {row[1:] for row in content(whole)["records"]}
    log.publish(present)
    assert content(log.load(new_replica("other"))) == content(present)
    assert all(detail(present, number) == detail(whole, number) for number in (101, 104, 200))
    for history in (whole, present):
        history.prune(NOW + 28.5 * DAY)
    assert listed(present) == listed(whole)


def test_runs_that_one_file_dropped_in_the_hour_of_the_upgrade_are_counted_once(new_history):
    whole, earlier, present = new_history(), new_history(runs_days=100 / DAY), new_history()
    for numbers, at, histories in (
        (range(10), NOW - 600, [earlier]),
        (range(10, 20), NOW - 300, [earlier, present]),
        (range(20, 30), NOW - 50, [earlier, present]),
        (range(30, 70), NOW, [present]),
    ):
        for history in (whole, *histories):
            store(history, numbers, at)
    earlier.prune(NOW)
    list(merge(earlier, present, NOW))
    assert everything(present)[0] == everything(whole)[0]


def test_an_erasure_reaches_the_copies_of_rows_that_sqlite_has_left_in_its_pages(new_history, monkeypatch):
    history = new_history()
    history.write(summaries=[run(0, dimensions={"user": "alice-secret"})])
    history.db.execute("PRAGMA secure_delete = OFF")  # leaves such a copy for sure
    history.db.execute("CREATE TABLE moved AS SELECT ? AS name", ("alice-secret " * 5000,))
    history.db.executescript("DROP TABLE moved; PRAGMA secure_delete = ON")
    monkeypatch.setattr(purging, "SMALL_BYTES", 0)
    history.write(records=[erasure("user", "alice-secret")])
    assert b"alice-secret" in history.path.read_bytes()  # a large file waits for more erasures
    history.close()
    monkeypatch.setattr(purging, "GATHER_SECONDS", 0)
    with closing(History(history.path, HistorySettings(), lambda: NOW)) as restarted:
        restarted.prune(NOW)
        assert b"alice-secret" not in history.path.read_bytes()
