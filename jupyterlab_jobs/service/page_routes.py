"""The routes behind a job's page: what went in, what it measured and showed, and what came out."""

from __future__ import annotations

import asyncio
import io
import json
import os
import time
import zipfile
from collections.abc import Iterator
from typing import Any

from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.blobs.trees import Kind, Tree, read_tree
from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.errors import ConflictError, InputError, NotFoundError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.results import Results, Variable
from jupyterlab_jobs.options.export import launch_parameters
from jupyterlab_jobs.service.base_handler import BaseHandler
from jupyterlab_jobs.service.output import OutputReader
from jupyterlab_jobs.service.search import matching_lines
from jupyterlab_jobs.service.streams import Stream
from jupyterlab_jobs.service.sweep_routes import overlaid_charts
from jupyterlab_jobs.storage.records import from_json

_MOST_FILES = 1000
_MOST_MATCHES = 1000


class LaunchHandler(BaseHandler):
    def get(self, name: str) -> None:
        records = self.context.records
        self.reply(launch_parameters(records.spec(records.resolve(name).id)))


class InputsHandler(BaseHandler):
    async def get(self, name: str) -> None:
        records = self.context.records
        spec = records.spec(records.resolve(name).id)
        parts = (
            self.context.blobs,
            spec.folder,
            spec.cell.state if spec.cell else None,
            spec.files,
        )
        self.reply(await asyncio.to_thread(_contents, *parts))


class ResultsHandler(BaseHandler):
    async def get(self, name: str) -> None:
        job, blobs = self.context.records.resolve(name), self.context.blobs
        results = _results(job, blobs)
        parts = (blobs, job.folder, results.cell.state if results.cell else None, results.files)
        self.reply({**await asyncio.to_thread(_contents, *parts), "notices": results.notices})


class FilesHandler(Stream):
    async def get(self, name: str) -> None:
        job, blobs = self.context.records.resolve(name), self.context.blobs
        files = await asyncio.to_thread(_written, job, blobs)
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


class ChartsHandler(BaseHandler):
    async def get(self, name: str) -> None:
        job = self.context.records.resolve(name)
        if job.trials:
            self.reply(await overlaid_charts(self.context.supervisor, job))
        else:
            self.reply((await self.context.supervisor.digests.up_to_date(job)).charts())


class MetricsHandler(Stream):
    async def get(self, name: str) -> None:
        job = self.context.records.resolve(name)
        self.offer_download(job, "jsonl", "application/x-ndjson")
        await self.send_all(_reports(OutputReader(self.context.home.job(job.id), ())))


class DisplaysHandler(BaseHandler):
    async def get(self, name: str) -> None:
        job = self.context.records.resolve(name)
        self.reply((await self.context.supervisor.digests.up_to_date(job)).displays())


class DisplayHandler(BaseHandler):
    def get(self, name: str, place: str) -> None:
        job = self.context.records.resolve(name)
        reader = OutputReader(self.context.home.job(job.id), ())
        if not (place.isdecimal() and len(place) < 19 and (event := reader.event_at(int(place)))):
            raise NotFoundError(f"Job {job.id} has no output at {place!r}.")
        self.reply(event)


class SearchHandler(Stream):
    async def get(self, name: str) -> None:
        job = self.context.records.resolve(name)
        if not (text := self.text_argument("text")) or "\n" in text:
            raise InputError("Give a line's worth of text to look for, as `text`.")
        reader = OutputReader(self.context.home.job(job.id), self.streams(rich=True, system=True))
        self.narrow(reader, job)
        found: list[int] = []
        blocks = matching_lines(reader, text)
        while len(found) <= _MOST_MATCHES and not self.closed:
            if (offsets := await asyncio.to_thread(next, blocks, None)) is None:
                break
            found += offsets
        self.reply({"lines": found[:_MOST_MATCHES][::-1], "more": len(found) > _MOST_MATCHES})


def _reports(reader: OutputReader) -> Iterator[bytes]:
    for event in reader.read():
        if isinstance(event, dict) and event["type"] == events.REPORTS:
            when = {"attempt": event["attempt"], "time": event["time"]}
            lines = (json.dumps({**when, "report": each}) + "\n" for each in event["reports"])
            yield "".join(lines).encode()


def _results(job: Job, blobs: BlobStore) -> Results:
    if job.results_held:
        raise ConflictError(job.message or f"The results of job {job.id} are still on its node.")
    return from_json(Results, blobs.read_document(job.results)) if job.results else Results()


def _written(job: Job, blobs: BlobStore) -> Tree:
    tree = read_tree(blobs, _results(job, blobs).files)
    return {os.path.relpath(p, job.folder): e for p, e in tree.items() if e.kind is Kind.FILE}


def _contents(blobs: BlobStore, folder: str, state: str | None, tree: str | None) -> dict[str, Any]:
    entries = [(p, e) for p, e in read_tree(blobs, tree).items() if e.kind is not Kind.FOLDER]
    return {
        "variables": Variable.listed_in(blobs.read_document(state)) if state else [],
        "files": [
            {"path": os.path.relpath(path, folder), "kind": e.kind, "size": e.size, "to": e.target}
            for path, e in entries[:_MOST_FILES]
        ],
        "file_count": len(entries),
        "file_size": sum(entry.size for _, entry in entries),
    }


class _Spout(io.RawIOBase):
    """A file that cannot seek, so that an archive is written from front to back."""

    def __init__(self) -> None:
        self.written: list[bytes] = []

    def write(self, data: Any) -> int:
        self.written.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self.written = b"".join(self.written), []
        return data


def _zipped(files: Tree, blobs: BlobStore) -> Iterator[bytes]:
    spout = _Spout()
    with zipfile.ZipFile(spout, "w") as archive:
        for path, entry in files.items():
            name = "/".join("outside" if part == ".." else part for part in path.split("/"))
            moment = max((1980, 1, 1, 0, 0, 0), time.localtime(entry.mtime_ns / 1e9)[:6])
            info = zipfile.ZipInfo(name.encode(errors="replace").decode(), moment)
            info.file_size, info.external_attr = entry.size, (0o100000 | entry.mode) << 16
            with archive.open(info, "w") as file:
                for piece in blobs.pieces(entry.ref):
                    file.write(piece)
                    yield spout.take()
    yield spout.take()


PAGE_ROUTES: dict[str, type[BaseHandler]] = {
    "jobs/([^/]+)/launch": LaunchHandler,
    "jobs/([^/]+)/inputs": InputsHandler,
    "jobs/([^/]+)/results": ResultsHandler,
    "jobs/([^/]+)/files": FilesHandler,
    "jobs/([^/]+)/charts": ChartsHandler,
    "jobs/([^/]+)/metrics": MetricsHandler,
    "jobs/([^/]+)/displays": DisplaysHandler,
    "jobs/([^/]+)/displays/([^/]+)": DisplayHandler,
    "jobs/([^/]+)/search": SearchHandler,
}
