"""The SQL that brings an earlier SQLite file up to date. Each list starts with the script from version 1 to 2."""

HISTORY_UPGRADES = [
    """
    CREATE TABLE recordings (
        trace INTEGER, run_id TEXT, trace_id TEXT, began REAL, time REAL, bytes INTEGER, labels TEXT,
        PRIMARY KEY (trace, run_id)
    ) WITHOUT ROWID;
    CREATE INDEX recordings_by_time ON recordings (time)
    """,
    """
    -- The runs that are there already get their rows from `runs.complete_catalog`.
    CREATE TABLE catalog (
        id INTEGER PRIMARY KEY, began INTEGER, cost INTEGER, duration INTEGER, steps INTEGER, open INTEGER, time REAL,
        trace_id TEXT, traits BLOB
    )
    """,
    "DELETE FROM catalog",  # it is made again, with the runs' names and ids among its traits
    """
    ALTER TABLE shares ADD appeared REAL;
    ALTER TABLE shares ADD crashes REAL;
    ALTER TABLE shares ADD outcomes REAL;
    ALTER TABLE shares ADD failed_outcomes REAL;
    ALTER TABLE shares ADD cost_squares REAL;
    ALTER TABLE shares ADD token_squares REAL;
    ALTER TABLE shares ADD call_squares REAL
    """,
]

JOURNAL_UPGRADES = [
    """
    ALTER TABLE journal ADD COLUMN by_operator INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE checkpoint (position INTEGER);
    INSERT INTO checkpoint VALUES (-1)
    """,
]
