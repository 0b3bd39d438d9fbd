"""What happened and what it cost, kept in SQLite."""

from spanwatch.history.store.writer import History

__all__ = ["History"]
