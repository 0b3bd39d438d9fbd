"""A history file that is a copy of the log, plus the changes that it has yet to publish there."""

import json
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from spanwatch.common.formats import NewerFormat
from spanwatch.control.erasures import Erasures
from spanwatch.history.replica import entries
from spanwatch.history.replica.entries import TALLY, LogEntry, LoggedEntry, RowChange
from spanwatch.history.replica.tables import SHELVES, CopiedTable, RowGroup, copied_tables, shelf_of
from spanwatch.history.store import recordings, records
from spanwatch.history.store.database import execute_rows, transaction
from spanwatch.history.store.writer import History, marker_beside

_BOOKS = """
    CREATE TABLE IF NOT EXISTS unpublished (name TEXT, key TEXT, PRIMARY KEY (name, key)) WITHOUT ROWID;
    -- The groups that the log has. A tombstone names one only by its digest.
    CREATE TABLE IF NOT EXISTS published (digest TEXT PRIMARY KEY, name TEXT, key TEXT, pieces INTEGER) WITHOUT ROWID;
    -- Empty until this file is a copy of a log. `position` is the next offset to read, `tally` counts our
    -- groups, and `surplus` is how many more those are than the log last said.
    CREATE TABLE IF NOT EXISTS shelves (
        shelf INTEGER PRIMARY KEY, lineage TEXT, position INTEGER DEFAULT 0, tally INTEGER DEFAULT 0,
        surplus INTEGER DEFAULT 0
    );
    PRAGMA recursive_triggers = ON;  -- or REPLACE would delete rows unnoticed
"""


class OutOfStep(Exception):
    """The log cannot be applied to this file. The log has all that matters of it, so it can be deleted."""


class NotACopy(OutOfStep):
    """The file holds history that the log may lack, such as an embedded server's."""


class Replica(History):
    _SHARE_BYTES = 220  # with its row of `published`

    def _prepare(self) -> None:
        self.db.executescript(_BOOKS)
        self._tables = copied_tables(self.db)
        self.db.executescript(";".join(each for table in self._tables.values() for each in table.triggers()))

    def lineage(self) -> str | None:
        return next((str(lineage) for (lineage,) in self.db.execute("SELECT lineage FROM shelves")), None)

    def offsets(self) -> dict[int, int]:
        """Where to go on reading each shelf."""
        return dict.fromkeys(SHELVES, 0) | dict(self.db.execute("SELECT shelf, position FROM shelves"))

    def has_unpublished(self) -> bool:
        """Even an empty file founds the log, which tells the other workers to hand over their earlier files."""
        return not self.lineage() or self._has_rows("unpublished")

    def check_recordings(self) -> None:
        if self.lineage() and not recordings.all_present(self.db):
            raise OutOfStep("files of recordings are missing or damaged")

    def apply(self, shelf: int, logged: Sequence[LoggedEntry], position: int) -> Sequence[LoggedEntry]:
        """Take in the entries before `position`. Returns the last few, if they must be given again with the next."""
        changes, unfinished = entries.changes_in(logged)
        if not changes:
            return unfinished
        self._check_in_step(changes[0].lineage)
        with transaction(self.db):
            self._join(changes[0].lineage)
            self._put(shelf, {change.digest: change for change in changes if change.digest != TALLY})
            last = changes[-1].content
            surplus = self._tally(shelf) - last if isinstance(last, int) else 0
            self.db.execute("UPDATE shelves SET surplus = ? WHERE shelf = ?", (surplus, shelf))
            self.db.execute("DELETE FROM unpublished")
            self._move({shelf: unfinished[0].offset if unfinished else position})
            if shelf == shelf_of("records"):
                self._adopt_orders()
        return unfinished

    def check_tally(self, shelf: int) -> None:
        """Once a shelf is loaded. Tombstones expire, and one that was missed leaves a group too many."""
        if self.db.execute("SELECT 1 FROM shelves WHERE shelf = ? AND surplus > 0", (shelf,)).fetchone():
            raise OutOfStep("it has missed deletions that Kafka no longer remembers")

    def finish_loading(self) -> None:
        self.purge.carry_on(self.db)

    def _adopt_orders(self) -> None:
        orders = records.load(self.db, "kind = 'erasure'")
        if len(orders) != len(self.orders):
            self.orders, self._erasures = orders, Erasures(orders)
            self.purge.ask()

    def _check_in_step(self, lineage: str) -> None:
        ours = self.lineage()
        if ours != lineage and any(map(self._has_rows, ("runs", "records", "usage"))):
            raise NotACopy("it is not a copy of the history topic")
        if ours != lineage and (ours or any(map(self._has_rows, self._tables))):
            raise OutOfStep("it is not a copy of the history topic")
        if self._has_rows("unpublished"):
            raise OutOfStep("another worker has taken over before its last changes were published")

    def _has_rows(self, table: str) -> bool:
        return bool(self.db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone())

    def _join(self, lineage: str) -> None:
        rows = [(shelf, lineage) for shelf in SHELVES]
        execute_rows(self.db, "INSERT OR IGNORE INTO shelves (shelf, lineage) VALUES {}", rows)
        marker_beside(self.path).touch(0o600)

    def _put(self, shelf: int, latest: Mapping[str, RowChange]) -> None:
        known = self._published(list(latest))
        by_table: dict[str, list[RowGroup]] = defaultdict(list)
        kept = []
        for digest, change in latest.items():
            if isinstance(group := change.content, RowGroup):
                by_table[group.table].append(group)
                kept.append((digest, group.table, group.key, change.pieces))
            elif digest in known:
                name, key, _ = known[digest]
                by_table[name].append(RowGroup(name, key))
        for name, groups in by_table.items():
            if not (table := self._tables.get(name)):
                raise NewerFormat(f"history's table {name} is from a newer spanwatch")
            for at in range(0, len(groups), size := table.layout.groups_at_once):
                table.put(groups[at : at + size])
        self._note_published(shelf, list(known), kept)

    def _published(self, digests: list[str]) -> dict[str, tuple[str, str, int]]:
        # In one row, because SQLite gives up the GIL for each.
        (found,) = self.db.execute(
            "SELECT json_group_array(json_array(digest, name, published.key, pieces)) "
            "FROM json_each(?) CROSS JOIN published ON digest = value",
            (json.dumps(digests),),
        ).fetchone()
        return {digest: (name, key, pieces) for digest, name, key, pieces in json.loads(found)}

    def _note_published(self, shelf: int, gone: list[str], kept: list[tuple[str, str, str, int]]) -> None:
        self.db.execute("DELETE FROM published WHERE digest IN (SELECT value FROM json_each(?))", (json.dumps(gone),))
        execute_rows(self.db, "INSERT INTO published VALUES {}", kept)
        self.db.execute("UPDATE shelves SET tally = tally + ? WHERE shelf = ?", (len(kept) - len(gone), shelf))

    def _tally(self, shelf: int) -> int:
        return int(self.db.execute("SELECT tally FROM shelves WHERE shelf = ?", (shelf,)).fetchone()[0])

    def _move(self, offsets: Mapping[int, int]) -> None:
        self.db.executemany("UPDATE shelves SET position = ?2 WHERE shelf = ?1", offsets.items())

    def begin_publication(self) -> Iterator[list[LogEntry]]:
        """The entries for all that has changed. Write nothing until `end_publication` or `abandon_publication`."""
        self.db.execute("BEGIN IMMEDIATE")
        return self._publication()

    def _publication(self) -> Iterator[list[LogEntry]]:
        changed: set[int] = set()
        if not (lineage := self.lineage()):
            changed.update(SHELVES)
            self._join(lineage := secrets.token_hex(4))
            for name, table in self._tables.items():
                self.db.execute(f"INSERT OR IGNORE INTO unpublished SELECT '{name}', {table.key_sql(name)} FROM {name}")
        for table in self._tables.values():
            while keys := self._take_unpublished(table):
                changed.add(table.layout.shelf)
                yield self._entries(lineage, table.layout.shelf, table.read(keys))
        for shelf in changed:
            yield list(entries.entries_of(shelf, lineage, TALLY, entries.pieces_of(self._tally(shelf))))

    def _take_unpublished(self, table: CopiedTable) -> list[str]:
        first = f"SELECT key FROM unpublished WHERE name = ?1 ORDER BY key LIMIT {table.layout.groups_at_once}"
        (keys,) = self.db.execute(f"SELECT json_group_array(key || '') FROM ({first})", (table.name,)).fetchone()
        self.db.execute(f"DELETE FROM unpublished WHERE name = ?1 AND key IN ({first})", (table.name,))
        return list(json.loads(keys))

    def _entries(self, lineage: str, shelf: int, groups: list[RowGroup]) -> list[LogEntry]:
        by_digest = {entries.digest_of(group): group for group in groups}
        had = {digest: pieces for digest, (_, _, pieces) in self._published(list(by_digest)).items()}
        found: list[LogEntry] = []
        kept = []
        for digest, group in by_digest.items():
            pieces = entries.pieces_of(group) if group.rows else []
            found += entries.entries_of(shelf, lineage, digest, pieces, had.get(digest, 0))
            if pieces:
                kept.append((digest, group.table, group.key, len(pieces)))
        self._note_published(shelf, list(had), kept)
        return found

    def end_publication(self, offsets: Mapping[int, int], erased: bool) -> None:
        """The log has it all, and now ends at `offsets`. Our books named what was `erased` until this moment."""
        self._move(offsets)
        self.db.execute("COMMIT")
        if erased:
            self.purge.ask()
            self.purge.carry_on(self.db)

    def abandon_publication(self) -> None:
        self.db.rollback()
