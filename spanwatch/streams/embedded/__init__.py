"""The default host: one process, with SQLite files."""
