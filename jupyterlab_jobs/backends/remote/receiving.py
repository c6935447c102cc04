"""Puts what a relay's frames hold into the job's folder and the blobs."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing

from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote.frames import End, Frame, from_file
from jupyterlab_jobs.backends.remote.journal import Piece, Sizes
from jupyterlab_jobs.backends.remote.store import using_store
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.records import from_json


class Receiver:
    """A frame that comes a second time changes nothing."""

    def __init__(
        self,
        blobs: BlobStore,
        on_seen: Callable[[Observation], None],
        on_output: Callable[[Sizes, Piece], None],
    ) -> None:
        self._blobs = blobs
        self._on_seen = on_seen
        self._on_output = on_output

    async def take(self, frames: AsyncGenerator[Frame]) -> End | None:
        async with aclosing(frames):
            async for message, data in frames:
                if "end" in message:
                    return from_json(End, message["end"])
                if "seen" in message:
                    self._on_seen(from_json(Observation, message["seen"]))
                elif "ref" in message:
                    await asyncio.to_thread(self._blobs.put_as, message["ref"], data)
                else:
                    self._on_output(Sizes(*message["at"]), Piece.split(data, message["events"]))
        return None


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
