"""The routes that stream: output, log downloads and updates."""

from __future__ import annotations

import asyncio
import base64
import json
import re
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.service.base_handler import BaseHandler
from jupyterlab_jobs.service.output import Cursor, OutputReader, Text
from jupyterlab_jobs.service.plain_text import plain_text
from jupyterlab_jobs.service.updates import Subscription, Topic
from jupyterlab_jobs.storage.records import to_json

_PING_SECONDS = 15
_LULL_SECONDS = 1
_FLUSH_BYTES = 1 << 18
_UPDATE_SECONDS = 0.02
_LOST_EVENTS = (
    "This job's events.jsonl is damaged. Its text is all here, but stdout, stderr and the runner's "
    "lines may be mixed, and rich outputs and metrics may be missing."
)


class Stream(BaseHandler):
    def initialize(self) -> None:
        self.changes = Subscription()
        self.closed = False
        self._unflushed = 0

    def on_connection_close(self) -> None:
        self.closed = True
        self.changes.wake()

    async def send(self, data: bytes) -> None:
        self.write(data)
        self._unflushed += len(data)
        if self._unflushed >= _FLUSH_BYTES:
            await self.push()

    async def send_all(self, pieces: Iterator[bytes]) -> None:
        """They are made in a thread, so that a slow one holds up no other request."""
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            await self.send(piece)

    async def push(self) -> None:
        """Waits for a slow reader, and lets other requests run past a fast one."""
        self._unflushed = 0
        await self.flush()
        await asyncio.sleep(0)

    async def send_line(self, kind: str, **keys: Any) -> None:
        await self.send(json.dumps({"type": kind, **keys}).encode() + b"\n")

    def offer_download(self, job: Job, extension: str, content_type: str) -> None:
        words = re.sub(r"[\W_]+", "-", job.name).strip("-")[:60]
        self.offer_file(f"{words or 'job'}-{job.id}.{extension}", content_type)

    def offer_file(self, name: str, content_type: str) -> None:
        plain, whole = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII), quote(name, errors="replace")
        self.set_header("Content-Type", content_type)
        self.set_header(
            "Content-Disposition", f"attachment; filename={plain}; filename*=UTF-8''{whole}"
        )

    def log_exception(self, *exc_info: Any) -> None:
        super().log_exception(*exc_info)
        if self._headers_written:  # A clean end would pass half a download off as the whole.
            self.request.connection.close()  # type: ignore[union-attr]

    def narrow(self, reader: OutputReader, job: Job) -> None:
        reader.keep_to(job, self.text_argument("attempt") or "all")
        if (rank := self.number_argument("rank")) is not None:
            reader.keep_to_rank(job, rank)

    def streams(self, *, rich: bool, system: bool) -> set[str]:
        shown = {events.RICH: rich, events.SYSTEM: self.flag("system", default=system)}
        return {stream for stream in events.STREAMS if shown.get(stream, True)}


class OutputHandler(Stream):
    async def get(self, name: str) -> None:
        job_id = (found := self.context.records.resolve(name)).id
        self._with_events = self.flag("rich", default=True)
        self._reader = reader = OutputReader(
            self.context.home.job(job_id), self.streams(rich=not self._with_events, system=True)
        )
        self.narrow(reader, found)
        if (end := self.number_argument("end")) is not None:
            reader.end_at(end)
        self._seek()
        skipped = reader.cursor.offset - reader.start
        follow, limit = self.flag("follow"), self.number_argument("limit")
        with_content = self.flag("content", default=True)
        reader.most_at_once = min(reader.most_at_once, limit or sys.maxsize)
        self._stop_at = None if limit is None else reader.cursor.offset + limit
        self.set_header("Content-Type", "application/x-ndjson")
        last_job = None
        changes: list[tuple[Topic, str]] = [("output", job_id)]
        with self.context.updates.subscribe(self.changes, job_id):
            # The status is read before the output, so that an ended job's output is whole.
            job = self.context.supervisor.current(job_id)
            while True:
                caught_up = not with_content or await self._send_output()
                if follow and caught_up and job and job != last_job:
                    await self._send("job", job=to_json(job))
                    last_job = job
                ended = job is None or job.status.ended or reader.is_past_its_attempt
                if ended or not follow or not caught_up or self.closed:
                    break
                await self.push()
                # An early first ping tells a reader that held output back that it may show it.
                changes = await self.changes.next(_LULL_SECONDS if changes else _PING_SECONDS)
                if not changes:
                    await self._send("ping")
                elif any(topic in ("job", "deleted") for topic, _ in changes):
                    job = self.context.supervisor.current(job_id)
        size = reader.size()
        behind = max(0, size - reader.cursor.offset)
        if reader.has_lost_events:
            await self._send("notice", message=_LOST_EVENTS)
        await self._send(
            "end", size=size, skipped=skipped, behind=behind, finished=ended and caught_up
        )

    def _seek(self) -> None:
        size = self.number_argument("tail_bytes")
        if cursor := self.text_argument("cursor"):
            self._reader.cursor = Cursor.parse(cursor)
        elif (lines := self.number_argument("tail_lines")) is not None:
            self._reader.seek_last_lines(lines, sys.maxsize if size is None else size)
        elif size is not None:
            self._reader.seek(self._reader.size() - size)

    async def _send_output(self) -> bool:
        for item in self._reader.read():
            if isinstance(item, Text):
                data = base64.b64encode(item.data).decode()
                await self._send("text", **{**vars(item), "data": data})
            elif self._with_events and item["type"] not in events.READINGS:
                await self._send(item.pop("type"), **item)
            if (
                self._stop_at is not None
                and self._stop_at <= self._reader.cursor.offset < self._reader.size()
            ):
                return False
        return True

    async def _send(self, kind: str, **keys: Any) -> None:
        await self.send_line(kind, **keys, cursor=str(self._reader.cursor))


class LogHandler(Stream):
    async def get(self, name: str) -> None:
        job = self.context.records.resolve(name)
        reader = OutputReader(self.context.home.job(job.id), self.streams(rich=True, system=False))
        self.narrow(reader, job)
        pieces = (item.data for item in reader.read() if isinstance(item, Text))
        plain = self.flag("plain")
        self.offer_download(job, "txt" if plain else "log", "text/plain; charset=utf-8")
        for piece in plain_text(pieces) if plain else pieces:
            await self.send(piece)


class UpdatesHandler(Stream):
    async def get(self) -> None:
        self.set_header("Content-Type", "application/x-ndjson")
        with self.context.updates.subscribe(self.changes):
            await self.send_line("hello")
            while not self.closed:
                await self.push()
                changes = await self.changes.next(_PING_SECONDS)
                for topic, job_id in changes:
                    if topic != "job":
                        await self.send_line(topic, id=job_id)
                    elif job := self.context.supervisor.current(job_id):
                        await self.send_line("job", job=to_json(job))
                if not changes:
                    await self.send_line("ping")
                await self.push()
                await asyncio.sleep(
                    _UPDATE_SECONDS
                )  # A flood then rings a browser 50 times a second.
