"""Copies to the agent's blob store the chunks that it lacks."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.backends.shell.link import Link
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of

# Is given the bytes to be moved, and returns a function that counts those that have moved.
Progress = Callable[[int], Callable[[int], None]]


async def upload(
    link: Link,
    store: BlobStore,
    job_id: str,
    sizes: dict[str, int],
    progress: Progress | None = None,
) -> None:
    missing = await link.ask("missing", job_id=job_id, sizes=sizes)
    count = progress and progress(sum(map(sizes.__getitem__, missing)))

    async def send(ref: str) -> None:
        data = await asyncio.to_thread(store.read_chunk, ref)
        portable = await asyncio.to_thread(digest_of, data, like=PORTABLE)
        came_from_there = portable != ref and await asyncio.to_thread(store.has, portable)
        if not (came_from_there and await link.ask("add_name", ref=ref, portable=portable)):
            await link.call("put", data, ref=ref, portable=portable)
        if count:
            count(len(data))

    await each_at_once(send, missing)
