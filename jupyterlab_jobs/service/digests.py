"""Keeps a digest of each live job and of a few that were asked about, and says what changed."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass, field, replace

from jupyterlab_jobs.model import events
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.service.digest import Digest
from jupyterlab_jobs.service.updates import Topic, Updates
from jupyterlab_jobs.storage.layout import Home

_MOST_ENDED = 8
_NEWS_SECONDS = 0.5


@dataclass
class _Watch:
    digest: Digest
    sweep: str | None = None  # whose charts hold this job's
    log_size: int = 0
    is_catching_up: bool = False
    news: set[Topic] = field(default_factory=set)


class Digests:
    def __init__(self, home: Home, updates: Updates) -> None:
        self._home = home
        self._updates = updates
        self._live: dict[str, _Watch] = {}
        self._ended: dict[str, Digest] = {}

    def grew(self, job_id: str, sweep: str | None = None) -> None:
        """A reading alone is no `output`, so a silent job causes no request for its log."""
        watch = self._watch(job_id)
        watch.sweep = sweep or watch.sweep
        with suppress(OSError):
            if (size := self._home.job(job_id).output.stat().st_size) != watch.log_size:
                watch.log_size = size
                self._updates.publish("output", job_id)
        if not watch.is_catching_up:
            self._advance(job_id, watch)

    def with_latest(self, job: Job) -> Job:
        watch = self._live.get(job.id)
        if not watch or watch.digest.attempt != job.attempt:
            return job
        latest = watch.digest.latest
        return replace(job, metrics=dict(latest.metrics), progress=latest.progress)

    def forget(self, job_id: str) -> None:
        self._live.pop(job_id, None)
        self._ended.pop(job_id, None)

    async def up_to_date(self, job: Job) -> Digest:
        if not job.status.ended:
            self.grew(job.id)
            watch = self._watch(job.id)
            while watch.is_catching_up:  # noqa: ASYNC110 - each turn of the loop reads a slice
                await asyncio.sleep(0)
            return watch.digest
        digest = self._ended.pop(job.id, None) or Digest(self._home.job(job.id))
        self._ended = dict([*self._ended.items(), (job.id, digest)][-_MOST_ENDED:])
        digest.advance()
        while digest.is_behind:
            await asyncio.sleep(0)
            digest.advance()
        return digest

    def _watch(self, job_id: str) -> _Watch:
        if job_id not in self._live:
            self._live[job_id] = _Watch(Digest(self._home.job(job_id)))
        return self._live[job_id]

    def _advance(self, job_id: str, watch: _Watch) -> None:
        loop, had_news = asyncio.get_running_loop(), bool(watch.news)
        kinds = watch.digest.advance()
        watch.is_catching_up = watch.digest.is_behind
        if watch.is_catching_up:
            loop.call_soon(self._advance, job_id, watch)
        if kinds - events.READINGS:
            self._updates.publish("output", job_id)
            watch.news.add("displays")
        if kinds & events.READINGS:
            watch.news.add("readings")
        if events.REPORTS in kinds:
            watch.news.add("job")
        if watch.news and not had_news:
            loop.call_later(_NEWS_SECONDS, self._tell, job_id, watch)

    def _tell(self, job_id: str, watch: _Watch) -> None:
        if watch.sweep and "job" in watch.news:
            self._updates.publish("readings", watch.sweep)
        while watch.news:
            self._updates.publish(watch.news.pop(), job_id)
