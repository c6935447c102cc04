"""Recognises SQLite's and DuckDB's journals, which must be copied with their database."""

from __future__ import annotations

JOURNALS = ("-wal", "-journal", ".wal")
SQLITE_INDEX = "-shm"  # SQLite rebuilds it from the journal.


def database_of(path: str) -> str:
    """Return the database of a journal. Any other path is returned as it is."""
    return next((path.removesuffix(end) for end in JOURNALS if path.endswith(end)), path)


def main_file(name: str) -> str:
    """Like `database_of`, but also for SQLite's index file."""
    return database_of(name.removesuffix(SQLITE_INDEX))
