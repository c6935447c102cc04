"""The journals of SQLite and DuckDB. A database is right only with those of the same moment."""

from __future__ import annotations

JOURNALS = ("-wal", "-journal", ".wal")
SQLITE_INDEX = "-shm"  # It is made anew from the log.


def database_of(path: str) -> str:
    """The file whose journal this is, or else itself."""
    return next((path.removesuffix(end) for end in JOURNALS if path.endswith(end)), path)


def main_file(name: str) -> str:
    """The database whose journal or index this is, or else itself."""
    return database_of(name.removesuffix(SQLITE_INDEX))
