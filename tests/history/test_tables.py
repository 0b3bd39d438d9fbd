"""A file that is upgraded from any earlier version has the tables of a new one."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from spanwatch.history import History
from spanwatch.history.settings import HistorySettings
from spanwatch.migrations.tables import HISTORY_UPGRADES, JOURNAL_UPGRADES
from spanwatch.streams.embedded.journal import Journal
from tests.hosts.release import FIXTURES

FILES = {
    "history.db": (5, HISTORY_UPGRADES, lambda path: History(path, HistorySettings())),
    "journal.db": (2, JOURNAL_UPGRADES, lambda path: Journal(path.parent)),
}


def version_of(path: Path) -> int:
    with closing(sqlite3.connect(path)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def tables_of(path: Path) -> dict[str, object]:
    """Each table's columns, in order and with their types, defaults and keys, and its indexes."""
    columns = "SELECT * FROM pragma_table_info(?)"
    indexes = """SELECT i.name, i."unique", i.partial, c.* FROM pragma_index_list(?) i, pragma_index_xinfo(i.name) c
        ORDER BY i.name, c.seqno"""
    with closing(sqlite3.connect(path)) as db:
        names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: [db.execute(query, (name,)).fetchall() for query in (columns, indexes)] for (name,) in names}


@pytest.mark.parametrize(
    ("name", "release", "version"),
    [
        *((name, "0.1.0", version) for name, (newest, _, _) in FILES.items() for version in range(1, newest)),
        ("history.db", "0.2.0", 3),
        ("journal.db", "0.2.0", 2),
    ],
)
def test_an_upgraded_file_has_the_tables_of_a_new_one(tmp_path, name, release, version):
    newest, upgrades, open_file = FILES[name]
    old, new = tmp_path / name, tmp_path / "new" / name
    with tarfile.open(FIXTURES / f"{release}.tar.xz") as archive:
        old.write_bytes(archive.extractfile(f"embedded/data/{name}").read())
    scripts = upgrades[version_of(old) - 1 : version - 1]  # no release left a file of the versions in between
    with closing(sqlite3.connect(old)) as db:
        db.executescript(";".join([*scripts, f"PRAGMA user_version = {version}"]))
    for path in (old, new):
        open_file(path).close()
    assert version_of(old) == version_of(new) == newest
    assert tables_of(old) == tables_of(new)
