"""Reads a job's log and events in order, from any position, in bounded memory."""

from __future__ import annotations

import io
import json
import re
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.storage.layout import JobFolder

_CURSOR = re.compile(r"([0-9]{1,18})-([0-9]{1,18})-([a-z]+)(?:-([0-9]{1,9}))?")


@dataclass(frozen=True)
class Cursor:
    """A position in both the events and the log, from which a reader can resume."""

    event_at: int = 0
    offset: int = 0
    stream: str = events.SYSTEM
    rank: int | None = None

    def __str__(self) -> str:
        rank = "" if self.rank is None else f"-{self.rank}"
        return f"{self.event_at}-{self.offset}-{self.stream}{rank}"

    def at(self, offset: int) -> Cursor:
        return Cursor(self.event_at, offset, self.stream, self.rank)

    @classmethod
    def after(cls, event: dict[str, Any], event_at: int, offset: int) -> Cursor:
        return cls(event_at, offset, event.get("stream", events.SYSTEM), event.get("rank"))

    @classmethod
    def parse(cls, text: str) -> Cursor:
        if not (match := _CURSOR.fullmatch(text)):
            raise InputError(f"{text!r} is not a cursor. Use one from a line of this job's output.")
        return cls(int(match[1]), int(match[2]), match[3], int(match[4]) if match[4] else None)


@dataclass(frozen=True)
class TextChunk:
    """Consecutive bytes of the log that belong to one stream."""

    stream: str
    offset: int
    data: bytes
    time: float | None  # to a second; None after resuming from a cursor, until the next event


class OutputReader:
    """Reads the chosen streams of one job. `cursor` is just after the last item read."""

    def __init__(self, folder: JobFolder, streams: Collection[str]) -> None:
        self._folder = folder
        self._streams = streams
        self._rank: int | None = None
        self.start, self._end = 0, sys.maxsize
        self._time: float | None = None
        self.max_chunk_size = 1 << 18
        self.cursor = Cursor()
        self._events_size: int | None = None  # once the job has ended
        self.has_lost_events = False

    def select_attempt(self, job: Job, attempt: str) -> None:
        """Read only one attempt: its number, `last` (and any that follow it), or `all`."""
        self._events_size = job.events_size if job.status.ended else None
        number = int(attempt) if attempt.isdecimal() else job.attempt if attempt == "last" else 0
        if attempt == "all":
            return
        if not 1 <= number <= job.attempt:
            choices = f"from 1 to {job.attempt}" if job.attempt > 1 else "1"
            raise InputError(f"Job {job.id} has no attempt {attempt!r}. Give {choices}, or all.")
        bounds = [0, *(earlier.log_end for earlier in job.attempts), sys.maxsize]
        self.start, self._end = bounds[number - 1 : number + 1]
        self.seek(0)

    def select_rank(self, job: Job, rank: int) -> None:
        """Read only one rank. All the output of a job with one process counts as rank 0's."""
        ranks = job.team.ranks if job.team else 1
        if rank >= ranks:
            choices = f"one from 0 to {ranks - 1}" if ranks > 1 else "0"
            raise InputError(f"Job {job.id} has no rank {rank}. Give {choices}.")
        self._rank = rank if ranks > 1 else None

    def end_at(self, offset: int) -> None:
        self._end = max(self.start, min(self._end, offset))

    @property
    def is_at_end(self) -> bool:
        """Whether the cursor has reached `end_at`, or the end of an earlier attempt."""
        return self.cursor.offset >= self._end

    def size(self) -> int:
        try:
            return min(self._folder.output.stat().st_size, self._end)
        except FileNotFoundError:
            return 0

    def read(self) -> Iterator[TextChunk | dict[str, Any]]:
        """Yield text and events from the cursor to the present end of the log."""
        # Each event is written before the bytes it describes, so the events cover this size.
        size = self.size()
        with ExitStack() as files:
            try:
                log = files.enter_context(self._folder.output.open("rb"))
            except FileNotFoundError:
                return
            lines = files.enter_context(self._events())
            lines.seek(self.cursor.event_at)
            while (event := _next_event(lines, self._note_loss)) and event["offset"] < self._end:
                yield from self._text(log, event["offset"])
                self.cursor = Cursor.after(event, lines.tell(), self.cursor.offset)
                self._time = event.get("time")
                if event["type"] != "text" and self._rank in (None, event.get("rank")):
                    yield event
            if not event and self.cursor.offset < size and self._is_truncated(lines):
                self._note_loss()
            yield from self._text(log, size)

    def event_at(self, position: int) -> dict[str, Any] | None:
        with self._events() as lines:
            lines.seek(max(0, position - 1))
            if not position or lines.read(1) == b"\n":
                return _next_event(lines)
        return None

    def seek(self, offset: int) -> None:
        """Move to an offset in the log, by bisecting the events, whose offsets only grow."""
        self.cursor = Cursor()
        if (offset := max(offset, self.start)) <= 0:
            return
        with self._events() as lines:
            low, high = 0, lines.seek(0, 2)
            while low < high:
                middle = (low + high) // 2
                lines.seek(max(0, middle - 1))
                if middle:
                    lines.readline()
                event = _next_event(lines)
                if event and event["offset"] <= offset:
                    low = lines.tell()
                    self.cursor = Cursor.after(event, low, offset)
                    self._time = event.get("time")
                else:
                    high = middle

    def seek_last_lines(self, count: int, max_bytes: int = sys.maxsize) -> None:
        """Move to the last `count` lines of the chosen streams, widening the search as needed."""
        size, window = self.size(), min(1 << 16, max_bytes)
        while True:
            self.seek(size - window)
            starts: deque[int] = deque(maxlen=count + 1)
            at_line_start = True
            for item in self.read():
                if isinstance(item, TextChunk):
                    if at_line_start:
                        starts.append(item.offset)
                    newlines = re.finditer(b"\n", item.data[:-1])
                    starts.extend(item.offset + each.end() for each in newlines)
                    at_line_start = item.data.endswith(b"\n")
                if self.cursor.offset >= size:
                    break
            if len(starts) > count:  # The first may be only the end of a line.
                self.seek(starts[1] if count else size)
                return
            if window >= min(size - self.start, max_bytes):
                self.seek(size - window)
                return
            window = min(8 * window, max_bytes)

    def _events(self) -> BinaryIO:
        try:
            return self._folder.events.open("rb")
        except FileNotFoundError:
            return io.BytesIO()

    def _is_truncated(self, lines: BinaryIO) -> bool:
        if self._events_size is None:
            return False
        size = lines.seek(0, io.SEEK_END)
        lines.seek(max(0, size - 1))
        return size < self._events_size or lines.read(1) != b"\n"

    def _note_loss(self) -> None:
        """Record that events are missing. Text of unknown stream is then shown, never hidden."""
        self.has_lost_events = True
        if self.cursor.stream in (events.SYSTEM, events.RICH):
            self.cursor = replace(self.cursor, stream=events.STDOUT)

    def _text(self, log: BinaryIO, end: int) -> Iterator[TextChunk]:
        while (start := self.cursor).offset < end:
            if start.stream not in self._streams or self._rank not in (None, start.rank):
                self.cursor = start.at(end)
                return
            log.seek(start.offset)
            if not (data := log.read(min(self.max_chunk_size, end - start.offset))):
                return  # The machine went down before these bytes reached the disk.
            self.cursor = start.at(start.offset + len(data))
            yield TextChunk(start.stream, start.offset, data, self._time)


def _next_event(
    lines: BinaryIO, on_damaged: Callable[[], None] = lambda: None
) -> dict[str, Any] | None:
    """Read the next event. Skip damaged lines, and stop at one that is still being written."""
    while (line := lines.readline()).endswith(b"\n"):
        with suppress(ValueError, TypeError):
            if {"offset", "type"} <= (event := dict(json.loads(line))).keys():
                return event
        on_damaged()
    return None
