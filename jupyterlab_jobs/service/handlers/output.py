"""The routes for a job's output: its log, rich outputs, metrics and charts."""

from __future__ import annotations

import asyncio
import base64
import json
import sys
from collections.abc import Iterator
from typing import Any

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.errors import (
    InputError,
    NotFoundError,
)
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.sweep import format_parameters
from jupyterlab_jobs.service.context import ServiceContext
from jupyterlab_jobs.service.handlers.base import BaseHandler, StreamHandler
from jupyterlab_jobs.service.output.reader import Cursor, OutputReader, TextChunk
from jupyterlab_jobs.service.output.text import matching_lines, plain_text
from jupyterlab_jobs.service.replies import (
    Chart,
    Charts,
    ConnectionUpdate,
    EndLine,
    IdUpdate,
    JobUpdate,
    LogMatches,
    TextLine,
)
from jupyterlab_jobs.service.updates import Topic
from jupyterlab_jobs.storage.records import to_json
from jupyterlab_jobs.util.timers import timer

_PING_SECONDS = 15
_FIRST_PING_SECONDS = timer("service.first_ping", 1)
_UPDATE_SECONDS = 0.02  # so that a browser gets at most 50 batches of updates a second
_MAX_MATCHES = 1000
_MAX_OVERLAID_TRIALS = 50
_LOST_EVENTS = (
    "This job's events.jsonl is damaged. Its text is all here, but stdout, stderr and the runner's "
    "lines may be mixed, and rich outputs and metrics may be missing."
)


class OutputHandler(StreamHandler):
    """Streams a job's output as JSON lines. With `follow`, it goes on until the job ends."""

    async def get(self, name: str) -> None:
        job_id = (found := self.job(name)).id
        self._with_events = self.flag("rich", default=True)
        self._reader = reader = self.reader(
            found, self.streams(rich=not self._with_events, system=True)
        )
        self.select_attempt_and_rank(reader, found)
        if (end := self.number_argument("end")) is not None:
            reader.end_at(end)
        self._seek()
        skipped = reader.cursor.offset - reader.start
        follow, limit = self.flag("follow"), self.number_argument("limit")
        with_content = self.flag("content", default=True)
        reader.max_chunk_size = min(reader.max_chunk_size, limit or sys.maxsize)
        self._stop_at = None if limit is None else reader.cursor.offset + limit
        self.set_header("Content-Type", "application/x-ndjson")
        last_job = None
        changes: list[tuple[Topic, str]] = [("output", job_id)]
        with self.context.updates.subscribe(job_id) as self.changes:
            # The status is read before the output, so that an ended job's output is whole.
            job = self.context.live.current(job_id)
            while True:
                caught_up = not with_content or await self._send_output()
                if follow and caught_up and job and job != last_job:
                    await self._send("job", job=to_json(job))
                    last_job = job
                ended = job is None or job.status.ended or reader.is_past_its_attempt
                if ended or not follow or not caught_up or self.closed:
                    break
                await self.flush_and_yield()
                # An early first ping tells a reader that held output back that it may show it.
                changes = await self.changes.next(_FIRST_PING_SECONDS if changes else _PING_SECONDS)
                if not changes:
                    await self._send("ping")
                elif any(topic in ("job", "deleted") for topic, _ in changes):
                    job = self.context.live.current(job_id)
        size = reader.size()
        behind = max(0, size - reader.cursor.offset)
        if reader.has_lost_events:
            await self._send("notice", message=_LOST_EVENTS)
        await self.send_line(
            EndLine(
                type="end",
                size=size,
                skipped=skipped,
                behind=behind,
                finished=ended and caught_up,
                cursor=str(reader.cursor),
            )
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
            if isinstance(item, TextChunk):
                await self.send_line(
                    TextLine(
                        type="text",
                        stream=item.stream,
                        offset=item.offset,
                        data=base64.b64encode(item.data).decode(),
                        time=item.time,
                        cursor=str(self._reader.cursor),
                    )
                )
            elif self._with_events and item["type"] not in events.READINGS:
                await self._send(item.pop("type"), **item)
            if (
                self._stop_at is not None
                and self._stop_at <= self._reader.cursor.offset < self._reader.size()
            ):
                return False
        return True

    async def _send(self, kind: str, **keys: Any) -> None:
        await self.send_line({"type": kind, **keys, "cursor": str(self._reader.cursor)})


class UpdatesHandler(StreamHandler):
    """Streams the changes to all jobs and schedules."""

    async def get(self) -> None:
        self.set_header("Content-Type", "application/x-ndjson")
        with self.context.updates.subscribe() as self.changes:
            await self.send_line(ConnectionUpdate(type="hello"))
            while not self.closed:
                await self.flush_and_yield()
                changes = await self.changes.next(_PING_SECONDS)
                for topic, job_id in changes:
                    if topic != "job":
                        await self.send_line(IdUpdate(type=topic, id=job_id))
                    elif job := self.context.live.current(job_id):
                        await self.send_line(to_json(JobUpdate(type="job", job=job)))
                if not changes:
                    await self.send_line(ConnectionUpdate(type="ping"))
                await self.flush_and_yield()
                await asyncio.sleep(_UPDATE_SECONDS)


class LogHandler(StreamHandler):
    """Downloads the log, as it is or as plain text."""

    async def get(self, name: str) -> None:
        job = self.job(name)
        reader = self.reader(job, self.streams(rich=True, system=False))
        self.select_attempt_and_rank(reader, job)
        pieces = (item.data for item in reader.read() if isinstance(item, TextChunk))
        plain = self.flag("plain")
        self.offer_download(job, "txt" if plain else "log", "text/plain; charset=utf-8")
        for piece in plain_text(pieces) if plain else pieces:
            await self.send(piece)


class SearchHandler(StreamHandler):
    """Finds the last lines of the log that hold some text."""

    async def get(self, name: str) -> None:
        job = self.job(name)
        if not (text := self.text_argument("text")) or "\n" in text:
            raise InputError("Give a line's worth of text to look for, as `text`.")
        reader = self.reader(job, self.streams(rich=True, system=True))
        self.select_attempt_and_rank(reader, job)
        found: list[int] = []
        blocks = matching_lines(reader, text)
        while len(found) <= _MAX_MATCHES and not self.closed:
            if (offsets := await asyncio.to_thread(next, blocks, None)) is None:
                break
            found += offsets
        self.reply(LogMatches(lines=found[:_MAX_MATCHES][::-1], more=len(found) > _MAX_MATCHES))


class DisplaysHandler(BaseHandler):
    """Lists the positions of the rich outputs that a job currently shows."""

    async def get(self, name: str) -> None:
        job = self.job(name)
        self.reply((await self.context.summaries.up_to_date(job)).displays())


class DisplayHandler(BaseHandler):
    """Returns the rich output at one position."""

    def get(self, name: str, place: str) -> None:
        job = self.job(name)
        reader = self.reader(job, ())
        if not (place.isdecimal() and len(place) < 19 and (event := reader.event_at(int(place)))):
            raise NotFoundError(f"Job {job.id} has no output at {place!r}.")
        self.reply(event)


class MetricsHandler(StreamHandler):
    """Downloads every metric report, as JSON lines."""

    async def get(self, name: str) -> None:
        job = self.job(name)
        self.offer_download(job, "jsonl", "application/x-ndjson")
        await self.send_all(_report_lines(self.reader(job, ())))


class ChartsHandler(BaseHandler):
    """Returns the charts of a job, or the overlaid charts of a sweep's trials."""

    async def get(self, name: str) -> None:
        job = self.job(name)
        if job.is_sweep:
            self.reply(await _overlaid_charts(self.context, job))
        else:
            self.reply((await self.context.summaries.up_to_date(job)).charts())


def _report_lines(reader: OutputReader) -> Iterator[bytes]:
    for event in reader.read():
        if isinstance(event, dict) and event["type"] == events.REPORTS:
            when = {"attempt": event["attempt"], "time": event["time"]}
            lines = (json.dumps({**when, "report": each}) + "\n" for each in event["reports"])
            yield "".join(lines).encode()


async def _overlaid_charts(context: ServiceContext, sweep: Job) -> Charts:
    """Overlay the latest attempts of the trials that started last."""
    started = [job for job in context.sweeps.trials(sweep).latest.values() if job.started_at]
    chosen = sorted(started, key=lambda job: job.started_at or "")[-_MAX_OVERLAID_TRIALS:]
    charts: dict[str, Chart] = {}
    for number, job in sorted((job.trial.number, job) for job in chosen if job.trial):
        assert job.trial
        for chart in (await context.summaries.up_to_date(job)).charts()["metrics"]:
            overlay = charts.setdefault(chart["name"], {**chart, "lines": []})
            label = f"{number}: {format_parameters(job.trial.parameters)}"
            overlay["lines"].append({**chart["lines"][-1], "trial": number, "label": label})
    return {"usage": [], "metrics": list(charts.values()), "left_out": len(started) - len(chosen)}
