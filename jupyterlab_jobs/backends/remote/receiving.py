"""Puts what a relay's frames hold into the job's folder and the blobs."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote.frames import End, Frame
from jupyterlab_jobs.backends.remote.journal import Piece, Sizes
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
