"""Reads the text files that users write: configuration, job files, requirements and the like."""

from __future__ import annotations

from pathlib import Path

from jupyterlab_jobs.model.errors import InputError


def read_text(path: Path) -> str:
    """Return a file's text. It may be UTF-8, with or without a BOM, or UTF-16 with one."""
    # Only the submitting machine reads such files. Elsewhere PyYAML may be missing.
    from yaml.reader import Reader, ReaderError

    try:
        text: str = Reader(path.read_bytes()).buffer
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except ReaderError as error:
        cause = f"{error.reason}, at position {error.position}"
        raise InputError(f"{path} is not Unicode text ({cause}). Save it as UTF-8.") from None
    return text.removeprefix("\ufeff").removesuffix("\0")  # The reader marks the end with a NUL.
