"""The frames that a relay has put in the store."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Generator, Mapping

from jupyterlab_jobs.backends.ray.store import using_store
from jupyterlab_jobs.backends.remote.frames import Frame, from_file
from jupyterlab_jobs.backends.remote.receiving import Receiver

__all__ = ["Receiver", "stored_frames"]


async def stored_frames(
    location: str, environment: Mapping[str, str], job_id: str
) -> AsyncGenerator[Frame]:
    def read() -> Generator[Frame]:
        with using_store(location, environment) as store:
            parts = store.ages(job_id)
            for part in itertools.takewhile(parts.__contains__, map(str, itertools.count())):
                with store.open(f"{job_id}/{part}") as file:
                    yield from from_file(file)

    frames = read()
    while frame := await asyncio.to_thread(next, frames, None):
        yield frame
