"""The tables, and the short keys that index them."""

from collections.abc import Iterable
from functools import lru_cache
from operator import sub

from msgspec import Struct
from msgspec.structs import astuple
from xxhash import xxh3_64_intdigest

from spanwatch.control.erasures import digest_of
from spanwatch.history.store.database import Database

DUST = 1e-6

# Sums are REAL, which is exact up to 2^53 and cannot overflow. Ranking reads `cost` alone, sooner if it is first.
_SUMS = """cost REAL, input_tokens REAL, cached_input_tokens REAL, output_tokens REAL, priced REAL, unpriced REAL,
    runs REAL, succeeded REAL, calls REAL, failed REAL, empty REAL, truncated REAL"""

# A change here needs a script in `migrations/tables.py`, which also gives the file its next version.
TABLES = f"""
    CREATE TABLE marks (name TEXT PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE positions (name TEXT PRIMARY KEY, position INTEGER) WITHOUT ROWID;

    -- An erased run stays as a nameless row, so that a repeat of it is not counted again.
    CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, trace INTEGER, run INTEGER, open INTEGER, time REAL, cost REAL,
        llm_calls REAL, killed INTEGER, summary BLOB
    );
    CREATE INDEX runs_by_trace ON runs (trace);
    CREATE INDEX open_runs ON runs (id, cost, time) WHERE open;
    CREATE TABLE labels (label INTEGER, run INTEGER, PRIMARY KEY (label, run)) WITHOUT ROWID;
    CREATE TABLE erased (trace INTEGER PRIMARY KEY, time REAL);

    CREATE TABLE batches (id INTEGER PRIMARY KEY, written REAL, traces BLOB, steps BLOB);
    CREATE INDEX batches_by_time ON batches (written, traces);
    -- One row holds the steps of one trace from one batch. At `due` it is judged again.
    CREATE TABLE steps (id INTEGER PRIMARY KEY, trace INTEGER, written REAL, due REAL, steps BLOB);
    CREATE INDEX steps_by_trace ON steps (trace);
    CREATE INDEX steps_by_due ON steps (due);
    CREATE TABLE latest (agent TEXT PRIMARY KEY, time REAL, traces TEXT) WITHOUT ROWID;

    CREATE TABLE records (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, kind TEXT, id TEXT, trace INTEGER, time REAL, record BLOB,
        UNIQUE (id, kind)
    );
    CREATE INDEX records_by_trace ON records (trace, kind) WHERE trace IS NOT NULL;
    CREATE INDEX records_by_time ON records (kind, time, trace, id);

    -- `first_run` is neither written nor read.
    CREATE TABLE spend (minute INTEGER PRIMARY KEY, cost REAL, first_run INTEGER);
    CREATE TABLE usage (
        facet TEXT, period INTEGER, agent TEXT, name TEXT, {_SUMS},
        seconds BLOB, first_token BLOB, costs BLOB, lengths BLOB, UNIQUE (facet, period, agent, name)
    );
    -- `user` and `tenant` are labels, set while all of a row's runs share them: erasure outlasts the runs.
    CREATE TABLE shares (
        dimension TEXT, name TEXT, period INTEGER, agent TEXT, {_SUMS},
        user INTEGER, tenant INTEGER,
        -- These are NULL but for versions, and stay so in a row that an earlier release began.
        appeared REAL, crashes REAL, outcomes REAL, failed_outcomes REAL, cost_squares REAL, token_squares REAL,
        call_squares REAL,
        PRIMARY KEY (dimension, name, period, agent)
    ) WITHOUT ROWID;

    -- The content is in files. `labels` is a JSON list, and `time` is when the latest part came.
    CREATE TABLE recordings (
        trace INTEGER, run_id TEXT, trace_id TEXT, began REAL, time REAL, bytes INTEGER, labels TEXT,
        PRIMARY KEY (trace, run_id)
    ) WITHOUT ROWID;
    CREATE INDEX recordings_by_time ON recordings (time);

    -- `id` is the run's.
    CREATE TABLE catalog (
        id INTEGER PRIMARY KEY, began INTEGER, cost INTEGER, duration INTEGER, steps INTEGER, open INTEGER, time REAL,
        trace_id TEXT, traits BLOB
    )
"""


class Sums(Struct, gc=False):
    """What a row of `usage` or `shares` adds up."""

    input_tokens: float = 0.0
    cached_input_tokens: float = 0.0
    cost: float = 0.0
    output_tokens: float = 0.0
    calls: float = 0.0
    failed: float = 0.0
    empty: float = 0.0
    truncated: float = 0.0
    priced: float = 0.0  # above 0, the cost is known
    unpriced: float = 0.0  # the calls that the cost leaves out, for want of a price or of token counts
    runs: float = 0.0
    succeeded: float = 0.0

    def add_input(self, token: "Sums", tokens: float) -> None:
        self.input_tokens += tokens * token.input_tokens
        self.cached_input_tokens += tokens * token.cached_input_tokens
        self.cost += tokens * token.cost

    def without(self, parts: Iterable["Sums"]) -> "Sums":
        return Sums(*map(sub, astuple(self), astuple(total(parts))))

    @property
    def blank(self) -> bool:
        """Nothing but the dust that adding and subtracting leave."""
        return max(self.runs, self.calls, self.input_tokens, self.output_tokens, self.priced) < DUST

    @property
    def usd(self) -> float | None:
        return round(max(self.cost, 0.0), 12) if self.priced > DUST else None


def total(parts: Iterable[Sums]) -> Sums:
    return Sums(*map(sum, zip(*map(astuple, parts), strict=True)))


def key_of(identifier: str) -> int:
    """Stands for a trace or run id in indexes."""
    return xxh3_64_intdigest(identifier.encode()) >> 1


def label_of_digest(hexadecimal: str) -> int:
    return int(hexadecimal[:15], 16)


@lru_cache(4096)
def label(dimension: str, value: str) -> int:
    """Stands for a dimension's value in indexes. Our own labels start with a colon, such as ":agent"."""
    return label_of_digest(digest_of(dimension, value))


def get_mark(db: Database, name: str) -> float:
    return float(db.execute("SELECT total(value) FROM marks WHERE name = ?", (name,)).fetchone()[0])


def raise_mark(db: Database, name: str, value: float) -> None:
    db.execute(
        "INSERT INTO marks VALUES (?, ?) ON CONFLICT DO UPDATE SET value = max(value, excluded.value)", (name, value)
    )
