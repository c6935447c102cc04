"""Brings home the outputs of a job that has ended. No path that DataSphere names is written to."""

from __future__ import annotations

import asyncio
import gzip
import tempfile
from collections.abc import AsyncGenerator, Callable, Iterator
from pathlib import Path
from typing import BinaryIO, cast

from jupyterlab_jobs.backends.datasphere import brief as files
from jupyterlab_jobs.backends.datasphere.api import Api
from jupyterlab_jobs.backends.datasphere.protos import jobs
from jupyterlab_jobs.backends.datasphere.storage import Count, Storage
from jupyterlab_jobs.backends.remote.frames import End, Frame, from_file, from_line
from jupyterlab_jobs.backends.remote.receiving import Receiver
from jupyterlab_jobs.util.disk import atomic_write

Parse = Callable[[BinaryIO], Iterator[Frame]]


class Collector:
    def __init__(
        self, api: Api, storage: Storage, there: jobs.Job, receiver: Receiver, scratch: Path
    ) -> None:
        self._api = api
        self._storage = storage
        self._there = there
        self._receiver = receiver
        self._scratch = scratch
        listed = () if there.data_cleared else there.output_files
        self._outputs = {file.desc.path: file for file in listed if file.size_bytes}

    @property
    def size(self) -> int:
        return sum(file.size_bytes for file in self._outputs.values())

    @property
    def has_journal(self) -> bool:
        return files.JOURNAL in self._outputs

    async def results(self, count: Count) -> End | None:
        parsers: dict[str, Parse] = {
            files.JOURNAL: lambda file: from_file(gzip.GzipFile(fileobj=file, mode="rb")),
            files.OVERFLOW: from_file,
            files.RESULTS: from_file,
        }
        end = None
        for name, parse in parsers.items():
            if file := self._outputs.get(name):
                end = await self._take(file, parse, count)
        return end

    async def stored_logs(self) -> End | None:
        """For a job with no outputs, whose log may no longer stream."""
        end = None
        for file in () if self._there.data_cleared else self._there.log_files:
            end = end or await self._take(file, _in_lines, lambda _: None)
        return end

    async def checkpoints(self, target: Path, count: Count) -> None:
        """If none came back, those of the run before stay."""
        if file := self._outputs.get(files.CHECKPOINTS):
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_write(target, sync=True) as copy:
                await self._download(file, copy, count)

    async def _take(self, file: jobs.File, parse: Parse, count: Count) -> End | None:
        async def frames() -> AsyncGenerator[Frame]:
            parsed = parse(cast("BinaryIO", copy))
            while frame := await asyncio.to_thread(next, parsed, None):
                yield frame

        with tempfile.TemporaryFile(dir=self._scratch) as copy:
            await self._download(file, cast("BinaryIO", copy), count)
            return await self._receiver.take(frames())

    async def _download(self, file: jobs.File, target: BinaryIO, count: Count) -> None:
        url = await self._api.address_of(self._there.id, file)
        await self._storage.download(url, file, target, count)


def _in_lines(file: BinaryIO) -> Iterator[Frame]:
    return filter(None, (from_line(line.decode(errors="replace").strip()) for line in file))
