"""The chunks in a store, from which nodes fetch a job's inputs.

Each is `inputs/` and its portable digest, so the same bytes are there once, whichever side named
them. `holds/ID` and `holds/ID.results` list a job's, which stay while any job holds them.
"""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.backends.remote.store import Store, using_store
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of

REUSED_FROM = 64 << 10  # A smaller chunk is sent sooner than it is looked for.

_changing_holds = threading.Lock()


async def into_store(
    location: str,
    environment: Mapping[str, str],
    keep: float,
    job_id: str,
    blobs: BlobStore,
    sizes: dict[str, int],
    count: Callable[[int], None],
    *,
    uploads: bool = True,
) -> dict[str, str]:
    """Returns the address of each chunk. Without `uploads`, only of those that are there."""

    def fresh() -> set[str]:
        with _changing_holds, using_store(location, environment) as store:
            store.put(f"holds/{job_id}", "\n".join(names.values()).encode())
            store.expire("holds", keep)
            # Those that will outlast a job's wait. Older ones are sent again.
            return {name for name, age in store.expire("inputs", keep).items() if age < keep / 2}

    def put(ref: str) -> str:
        with using_store(location, environment) as store:
            if names[ref] not in there:
                store.put(f"inputs/{names[ref]}", blobs.read_chunk(ref))
            return store.address(f"inputs/{names[ref]}")

    async def send(ref: str) -> None:
        sources[ref] = await asyncio.to_thread(put, ref)
        count(sizes[ref])

    names = await asyncio.to_thread(portable_digests, blobs, sizes)
    there, sources = await asyncio.to_thread(fresh), dict[str, str]()
    await each_at_once(send, (ref for ref in sizes if uploads or names[ref] in there))
    return sources


def keep_results(store: Store, job_id: str, places: dict[str, tuple[str, int, int]]) -> None:
    """Copy chunks out of a job's results, within the store, so that no later job uploads them.

    `places` has the file, the offset and the size of each, by its portable digest.
    """
    with _changing_holds:
        store.put(f"holds/{job_id}.results", "\n".join(places).encode())
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda name: store.copy(*places[name], f"inputs/{name}"), places))


def release(store: Store, job_ids: Collection[str]) -> None:
    """Remove the chunks that only these jobs hold."""

    def listed(holds: Iterable[str]) -> set[str]:
        texts = (store.get(f"holds/{name}") or b"" for name in holds)
        return {name for text in texts for name in text.decode().split()}

    with _changing_holds:
        holds = set(store.ages("holds"))
        theirs = {name for name in holds if name.partition(".")[0] in job_ids}
        if theirs:
            unneeded = listed(theirs) - listed(holds - theirs)
            for name in unneeded.intersection(store.ages("inputs")):
                store.remove(f"inputs/{name}")
        for name in theirs:
            store.remove(f"holds/{name}")


def portable_digests(blobs: BlobStore, refs: Iterable[str]) -> dict[str, str]:
    return {ref: _portable_digest(blobs, ref) for ref in refs}


@lru_cache(maxsize=1 << 14)
def _portable_digest(blobs: BlobStore, ref: str) -> str:
    return digest_of(blobs.read_chunk(ref), like=PORTABLE)
