"""Puts what a relay's frames hold into the job's folder and the blobs."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import AsyncGenerator, Callable, Generator, Mapping
from contextlib import aclosing, suppress

from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import stocking
from jupyterlab_jobs.backends.remote.frames import End, Frame, from_file
from jupyterlab_jobs.backends.remote.journal import Piece, Sizes
from jupyterlab_jobs.backends.remote.store import using_store
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.storage.records import from_json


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
    location: str, environment: Mapping[str, str], folder: str, job_id: str
) -> AsyncGenerator[Frame]:
    def read() -> Generator[Frame]:
        with using_store(location, environment) as store:
            parts, places = store.ages(folder), {}
            for part in itertools.takewhile(parts.__contains__, map(str, itertools.count())):
                with store.open(name := f"{folder}/{part}") as file:
                    for message, data in from_file(file):
                        if "ref" in message and len(data) >= stocking.REUSED_FROM:
                            place = (name, file.tell() - len(data), len(data))
                            places[digest_of(data, like=PORTABLE)] = place
                        if "end" in message and places:
                            keep(places)
                        yield message, data

    def keep(places: dict[str, tuple[str, int, int]]) -> None:
        # It only saves a later upload, so a store that cannot do it must not cost the results.
        with suppress(StorageError), using_store(location, environment) as store:
            stocking.keep_results(store, job_id, places)

    frames = read()
    while frame := await asyncio.to_thread(next, frames, None):
        yield frame
