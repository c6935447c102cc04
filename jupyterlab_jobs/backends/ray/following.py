"""Reads the frames in a Ray job's log as they come, and the statuses of all jobs in one call."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable

from jupyterlab_jobs.backends.ray.api import Api, RayJob
from jupyterlab_jobs.backends.remote.frames import Frame, from_line

# Asking for the log is prompt, but returns all of it. Ray's own stream lags by a second or two.
_ASK_UP_TO_BYTES = 1 << 18
_ASK_FOR_SECONDS = 60
_ASKS_PER_SECOND = 40  # for all jobs together


class Follower:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._jobs: dict[str, RayJob] = {}
        self._asked_at = -math.inf
        self._asking = asyncio.Lock()
        self._next_turn = -math.inf

    async def status(self, submission_id: str, since: float) -> RayJob | None:
        """As of some time after `since`, or None. The longer ago that is, the older it may be."""
        async with self._asking:
            now = time.monotonic()
            pause = min(self._api.settings.poll, 1 + (now - since) / 10)
            if now - max(since, self._asked_at) >= pause:
                self._jobs, self._asked_at = await self._api.jobs(), now
        return self._jobs.get(submission_id, RayJob.of(None)) if self._asked_at > since else None

    async def frames(
        self, submission_id: str, on_status: Callable[[RayJob], None], *, is_new: bool
    ) -> AsyncGenerator[Frame]:
        """From the log's start, until Ray says that the job has ended."""
        since = heard_at = time.monotonic()
        taken = 0
        status = None if is_new else await self._api.job(submission_id)
        while True:
            if status:
                on_status(status)
            age = time.monotonic() - since
            if is_new and age < _ASK_FOR_SECONDS and taken < _ASK_UP_TO_BYTES:
                text = (await self._log(submission_id))[taken:]
                for line in text.split("\n")[:-1]:
                    taken, heard_at = taken + len(line) + 1, time.monotonic()
                    if frame := from_line(line):
                        yield frame
            elif not status or status.status != "PENDING":
                async for frame in self._streamed(submission_id):
                    yield frame
                if not (status and status.ended):
                    await asyncio.sleep(1)
                    status = await self._api.job(submission_id)
                    continue
                # A stream that was cut ends like a whole one, and the log may be the only copy.
                text = await self._log(submission_id)
                for frame in filter(None, map(from_line, text.split("\n"))):
                    yield frame
            if status and status.ended:
                return
            await asyncio.sleep(min(1, 0.05 + (time.monotonic() - heard_at) / 30))
            status = await self.status(submission_id, since) or status

    async def _log(self, submission_id: str) -> str:
        now = time.monotonic()
        self._next_turn = max(now, self._next_turn + 1 / _ASKS_PER_SECOND)
        await asyncio.sleep(self._next_turn - now)
        return await self._api.log(submission_id)

    async def when_ended(self, submission_id: str) -> RayJob:
        since, status = time.monotonic(), await self._api.job(submission_id)
        while not status.ended:
            await asyncio.sleep(0.25)
            status = await self.status(submission_id, since) or status
        return status

    async def _streamed(self, submission_id: str) -> AsyncGenerator[Frame]:
        rest = ""
        async for text in self._api.tail(submission_id):
            *lines, rest = (rest + text).split("\n")
            for frame in filter(None, map(from_line, lines)):
                yield frame
