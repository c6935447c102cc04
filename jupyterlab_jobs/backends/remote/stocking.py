"""Puts a job's inputs in a store, from which its node fetches them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache

from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.backends.remote.store import using_store
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of


async def into_store(
    location: str,
    environment: Mapping[str, str],
    keep: float,
    blobs: BlobStore,
    sizes: dict[str, int],
    count: Callable[[int], None],
) -> dict[str, str]:
    """Returns the address of each chunk."""

    def fresh() -> set[str]:
        with using_store(location, environment) as store:
            return store.fresh_inputs(keep)

    def put(ref: str) -> str:
        with using_store(location, environment) as store:
            if ref not in there:
                store.put(f"inputs/{ref}", blobs.read_chunk(ref))
            return store.address(f"inputs/{ref}")

    async def send(ref: str) -> None:
        sources[ref] = await asyncio.to_thread(put, ref)
        count(sizes[ref])

    there, sources = await asyncio.to_thread(fresh), dict[str, str]()
    await each_at_once(send, sizes)
    return sources


def portable_digests(blobs: BlobStore, refs: Iterable[str]) -> dict[str, str]:
    return {ref: _portable_digest(blobs, ref) for ref in refs}


@lru_cache(maxsize=1 << 14)
def _portable_digest(blobs: BlobStore, ref: str) -> str:
    return digest_of(blobs.read_chunk(ref), like=PORTABLE)
