"""A line on stderr for transfers that take long enough to wonder about."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import StorageError, explained, is_disk_full
from jupyterlab_jobs.model.text.units import format_size

_PATIENCE_SECONDS = 1.0
_REDRAW_SECONDS = 0.25


class _Progress:
    def __init__(self, verb: str) -> None:
        self._verb = verb
        self._bytes = 0
        self._due = time.monotonic() + _PATIENCE_SECONDS
        self.is_shown = False

    def add(self, size: int) -> None:
        self._bytes += size
        if time.monotonic() >= self._due and (self.is_shown or self._bytes > 1 << 24):
            self._due = time.monotonic() + _REDRAW_SECONDS
            self.draw("")

    def draw(self, end: str) -> None:
        self.is_shown = True
        print(
            f"\r{self._verb}: {format_size(self._bytes):<12}", end=end, file=sys.stderr, flush=True
        )


@contextmanager
def store_with_progress(
    root: Path, verb: str, *, quiet: bool, dry: bool = False
) -> Iterator[BlobStore]:
    progress = _Progress(verb)
    try:
        yield BlobStore(root, dry=dry, on_chunk=None if quiet else progress.add)
    except OSError as error:
        if is_disk_full(error):
            raise StorageError(explained(error)) from None
        raise
    finally:
        if progress.is_shown:
            progress.draw("\n")
