"""Hashes, copies and flushes chunks in threads, since that work releases the GIL."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from jupyterlab_jobs.util.disk import sync_path
from jupyterlab_jobs.util.host import cpu_count

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 4
_SYNCS_AT_ONCE = 32


def map_chunks(work: Callable[[T], R], chunks: Iterable[T]) -> list[R]:
    """Map `work` over `chunks` in threads, reading only a few ahead to bound memory.

    No thread is left running afterwards.
    """
    chunks, threads = iter(chunks), min(cpu_count(), _MAX_THREADS)
    first = list(islice(chunks, 3))
    if len(first) < 3 or threads == 1:
        return list(map(work, chain(first, chunks)))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        pending = deque(pool.submit(work, chunk) for chunk in first)
        first.clear()
        done = []
        for chunk in chunks:
            pending.append(pool.submit(work, chunk))
            if len(pending) > threads + 1:
                done.append(pending.popleft().result())
        return done + [each.result() for each in pending]


def sync_paths(paths: list[Path]) -> None:
    """Flush files to disk, many at once, which a file system commits as one batch."""
    if len(paths) <= _SYNCS_AT_ONCE:
        for path in paths:
            sync_path(path)
        return
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_SYNCS_AT_ONCE) as pool:
        list(pool.map(sync_path, paths))
