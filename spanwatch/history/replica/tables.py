"""Divides each table into the groups of rows that travel together. A new table needs no entry here."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Struct

from spanwatch.common.formats import NewerFormat
from spanwatch.history.store import catalog, recordings, runs
from spanwatch.history.store.database import Database, execute_rows, marks
from spanwatch.history.store.writer import BOOKS

Row = tuple[Any, ...]

# Each shelf is a partition of the log. They are loaded in this order, and can be read as soon as they are.
SHELVES = TOTALS, DIMENSIONS, RUNS = range(3)

_DERIVED_FROM_RUNS = ("labels", "catalog")
_NOT_COPIED = (*_DERIVED_FROM_RUNS, *BOOKS)


class Layout(NamedTuple):
    shelf: int = TOTALS
    id_bits: int = 5  # rows with an integer key are grouped by all but its lowest bits
    key_columns: int | None = None  # other rows by this many columns of their key, or by all
    groups_at_once: int = 200  # fewer where rows are large


_LAYOUTS = {
    "positions": Layout(key_columns=0),
    "usage": Layout(key_columns=3),
    "shares": Layout(DIMENSIONS),
    "runs": Layout(RUNS, groups_at_once=50),
    "steps": Layout(RUNS, id_bits=3, groups_at_once=50),
    "batches": Layout(RUNS, id_bits=0, groups_at_once=10),
    "recordings": Layout(RUNS, groups_at_once=4),
}


def shelf_of(table: str) -> int:
    return RUNS if table in _DERIVED_FROM_RUNS else _LAYOUTS.get(table, Layout()).shelf


class RowGroup(Struct, array_like=True, gc=False):
    table: str
    key: str  # a JSON list
    columns: list[str] = []
    rows: list[Row] = []  # none, once they are deleted
    file: bytes = b""  # a recording's content


class CopiedTable:
    def __init__(self, db: Database, name: str) -> None:
        self.db, self.name, self.layout = db, name, _LAYOUTS.get(name, Layout())
        described = db.execute("SELECT name, type, pk FROM pragma_table_info(?)", (name,)).fetchall()
        self.columns: list[str] = [column for column, _, _ in described]
        primary = sorted((place, column, kind) for column, kind, place in described if place)
        self._by_id = [kind for _, _, kind in primary] == ["INTEGER"]
        self._key = ([column for _, column, _ in primary] or self._unique_columns())[: self.layout.key_columns]

    def _unique_columns(self) -> list[str]:
        index = 'SELECT name FROM pragma_index_list(?) WHERE "unique"'
        return [name for (name,) in self.db.execute(f"SELECT name FROM pragma_index_info(({index}))", (self.name,))]

    def key_sql(self, row: str) -> str:
        shift = f" >> {self.layout.id_bits}" if self._by_id else ""
        return f"json_array({', '.join(f'{row}.{column}{shift}' for column in self._key)})"

    def triggers(self) -> Iterator[str]:
        """They note each group that changes, in the transaction that changes it.

        Not before the first publication, which takes every group: it may never come, and a key may name a user.
        """
        for event, rows in (("INSERT", ["new"]), ("UPDATE", ["old", "new"]), ("DELETE", ["old"])):
            keys = ", ".join(f"('{self.name}', {self.key_sql(row)})" for row in rows)
            yield (
                f"CREATE TEMP TRIGGER {self.name}_{event} AFTER {event} ON {self.name} "
                "WHEN EXISTS (SELECT 1 FROM shelves) "
                f"BEGIN INSERT INTO unpublished VALUES {keys} ON CONFLICT DO NOTHING; END"
            )

    def read(self, keys: Sequence[str]) -> list[RowGroup]:
        groups = [RowGroup(self.name, key, self.columns) for key in keys]
        source, values = self._rows_of(keys)
        for row in self.db.execute(f"SELECT column1, {self.name}.* {source}", values):
            groups[row[0]].rows.append(row[1:])
        return groups

    def put(self, groups: Sequence[RowGroup]) -> None:
        """Each takes the place of the rows that have its key."""
        source, values = self._rows_of([group.key for group in groups])
        if self._key:
            key = ", ".join(f"{self.name}.{column}" for column in self._key)
            self.db.execute(f"DELETE FROM {self.name} WHERE ({key}) IN (SELECT {key} {source})", values)
        else:
            self.db.execute(f"DELETE FROM {self.name}")
        for columns in {tuple(group.columns) for group in groups if group.rows}:
            if not set(columns) <= set(self.columns):
                raise NewerFormat(f"history's table {self.name} has columns from a newer spanwatch")
            rows = [row for group in groups if tuple(group.columns) == columns for row in group.rows]
            execute_rows(self.db, f"INSERT OR REPLACE INTO {self.name} ({', '.join(columns)}) VALUES {{}}", rows)

    def _rows_of(self, keys: Sequence[str]) -> tuple[str, list[Any]]:
        """A FROM clause and its values. Its `column1` is the place in `keys` of each row's group."""
        wanted = [(place, *json.loads(key)) for place, key in enumerate(keys)]
        if self._by_id:
            bits = self.layout.id_bits
            tests = [f"{self._key[0]} BETWEEN column2 << {bits} AND (column2 << {bits}) + {2**bits - 1}"]
        else:
            tests = [f"{column} IS column{place}" for place, column in enumerate(self._key, 2)]
        listed = ",".join([f"({marks(wanted[0])})"] * len(wanted))
        source = f"FROM (VALUES {listed}) CROSS JOIN {self.name} ON {' AND '.join(tests) or 1}"
        return source, list(chain.from_iterable(wanted))


class CopiedRuns(CopiedTable):
    def put(self, groups: Sequence[RowGroup]) -> None:
        old, new = self._summaries(self.read([group.key for group in groups])), self._summaries(groups)
        super().put(groups)
        gone, come = ({id: runs.decode_summary(packed) for id, packed in some} for some in (old - new, new - old))
        catalog.update(self.db, [(id, gone.get(id), come.get(id)) for id in sorted(gone | come)])

    @staticmethod
    def _summaries(groups: Sequence[RowGroup]) -> set[tuple[int, bytes]]:
        return {(row[0], row[group.columns.index("summary")]) for group in groups for row in group.rows}


class CopiedRecordings(CopiedTable):
    """Each group is one row, and its file."""

    def read(self, keys: Sequence[str]) -> list[RowGroup]:
        groups = super().read(keys)
        for group in (group for group in groups if group.rows):
            try:
                group.file = recordings.path_of(self.db, *json.loads(group.key)).read_bytes()
            except FileNotFoundError:  # a lost recording costs only itself
                group.rows = []
                self.put([group])
        return groups

    def put(self, groups: Sequence[RowGroup]) -> None:
        super().put(groups)
        for group in groups:
            path = recordings.path_of(self.db, *json.loads(group.key))
            if group.rows:
                recordings.save(path, group.file)
            else:
                path.unlink(missing_ok=True)


def copied_tables(db: Database) -> dict[str, CopiedTable]:
    kinds = {"runs": CopiedRuns, "recordings": CopiedRecordings}
    names = db.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'").fetchall()
    return {name: kinds.get(name, CopiedTable)(db, name) for (name,) in names if name not in _NOT_COPIED}
