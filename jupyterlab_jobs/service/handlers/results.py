"""The routes for the variables and files that went into a job, and those that came out."""

from __future__ import annotations

import asyncio
import io
import os
import time
import zipfile
from collections.abc import Iterator
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Kind, Tree, read_tree
from jupyterlab_jobs.model.errors import ConflictError, NotFoundError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.results import Results, Variable
from jupyterlab_jobs.service.handlers.base import BaseHandler, StreamHandler
from jupyterlab_jobs.service.replies import Contents, ResultContents
from jupyterlab_jobs.storage.records import from_json

_MAX_FILES = 1000


class InputsHandler(BaseHandler):
    """Lists the variables and files that were sent."""

    async def get(self, name: str) -> None:
        spec, blobs = self.context.store.spec(self.job(name).id), self.context.blobs
        parts = (blobs, spec.folder, spec.cell.state if spec.cell else None, spec.files)
        self.reply(await asyncio.to_thread(_contents, *parts))


class ResultsHandler(BaseHandler):
    """Lists the variables and files that the job returned."""

    async def get(self, name: str) -> None:
        job, blobs = self.job(name), self.context.blobs
        results = _results(job, blobs)
        parts = (blobs, job.folder, results.cell.state if results.cell else None, results.files)
        contents = await asyncio.to_thread(_contents, *parts)
        self.reply(ResultContents(**contents, notices=results.notices))


class FilesHandler(StreamHandler):
    """Downloads one file that the job wrote, or all of them as a ZIP archive."""

    async def get(self, name: str) -> None:
        job, blobs = self.job(name), self.context.blobs
        files = await asyncio.to_thread(_written_files, job, blobs)
        if (path := self.text_argument("path")) is None:
            self.offer_download(job, "zip", "application/zip")
            pieces = _zipped(files, blobs)
        elif path in files:
            self.offer_file(path.rpartition("/")[2], "application/octet-stream")
            self.set_header("Content-Length", files[path].size)
            pieces = blobs.pieces(files[path].ref)
        else:
            raise NotFoundError(f"Job {job.id} wrote no file {path!r}.")
        await self.send_all(pieces)


def _results(job: Job, blobs: BlobStore) -> Results:
    if job.results_held:
        raise ConflictError(job.message or f"The results of job {job.id} are still on its node.")
    return from_json(Results, blobs.read_document(job.results)) if job.results else Results()


def _written_files(job: Job, blobs: BlobStore) -> Tree:
    tree = read_tree(blobs, _results(job, blobs).files)
    return {os.path.relpath(p, job.folder): e for p, e in tree.items() if e.kind is Kind.FILE}


def _contents(blobs: BlobStore, folder: str, state: str | None, tree: str | None) -> Contents:
    entries = [(p, e) for p, e in read_tree(blobs, tree).items() if e.kind is not Kind.FOLDER]
    return {
        "variables": Variable.listed_in(blobs.read_document(state)) if state else [],
        "files": [
            {"path": os.path.relpath(path, folder), "kind": e.kind, "size": e.size, "to": e.target}
            for path, e in entries[:_MAX_FILES]
        ],
        "file_count": len(entries),
        "file_size": sum(entry.size for _, entry in entries),
    }


class _StreamBuffer(io.RawIOBase):
    """Collects what is written. It cannot seek, so `zipfile` writes an archive front to back."""

    def __init__(self) -> None:
        self.written: list[bytes] = []

    def write(self, data: Any) -> int:
        self.written.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self.written = b"".join(self.written), []
        return data


def _zipped(files: Tree, blobs: BlobStore) -> Iterator[bytes]:
    buffer = _StreamBuffer()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, entry in files.items():
            name = "/".join("outside" if part == ".." else part for part in path.split("/"))
            moment = max((1980, 1, 1, 0, 0, 0), time.localtime(entry.mtime_ns / 1e9)[:6])
            info = zipfile.ZipInfo(name.encode(errors="replace").decode(), moment)
            info.file_size, info.external_attr = entry.size, (0o100000 | entry.mode) << 16
            with archive.open(info, "w") as file:
                for piece in blobs.pieces(entry.ref):
                    file.write(piece)
                    yield buffer.take()
    yield buffer.take()
