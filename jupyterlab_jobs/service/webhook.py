"""Posts to the configured webhook when a job ends or stalls, or a schedule fails to start one."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.model.job import Job, Reason
from jupyterlab_jobs.model.schedule import Schedule
from jupyterlab_jobs.service.backends import BackendRegistry
from jupyterlab_jobs.service.jobs.live import LiveJobs
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import to_json
from jupyterlab_jobs.util.disk import atomic_write
from jupyterlab_jobs.util.retry import Backoff, wait_for_event

_STALE_SECONDS = 86400
_LONGEST_PAUSE = 300

log = logging.getLogger(__name__)


class Webhook:
    """Queues notifications on disk, and delivers them in order, retrying for up to a day."""

    def __init__(self, home: Home, live: LiveJobs, backends: BackendRegistry) -> None:
        self._outbox = home.service / "outbox"
        self._backends = backends
        self._wake = asyncio.Event()
        live.on_change.append(self._on_job_change)

    def _on_job_change(self, old: Job, new: Job) -> None:
        for attempt in new.attempts[len(old.attempts) :]:
            if attempt.reason is Reason.STALLED:
                text = f"Job {new.label} stalled, and is restarted. {attempt.message}"
                self._enqueue("stalled", text, job=new)
        if new.reason is Reason.STALLED and old.reason is not Reason.STALLED:
            self._enqueue("stalled", f"Job {new.label} has stalled. {new.message}", job=new)
        if new.status.ended and not (old.status.ended or new.trial):
            self._enqueue("ended", new.summary.replace(new.id, new.label, 1), job=new)

    def schedule_failed(self, schedule: Schedule) -> None:
        text = f"Schedule {schedule.label}: {schedule.message}"
        self._enqueue("not_started", text, schedule=schedule)

    async def run(self) -> None:
        backoff = Backoff(1, _LONGEST_PAUSE)
        while True:
            self._wake.clear()
            waiting = sorted(self._outbox.glob("*.json"))
            try:
                while waiting and await self._deliver(waiting[0]):
                    waiting.pop(0).unlink()
                    backoff.reset()
            except Exception as error:  # Its message may hold the URL, which is a secret.
                log.warning("The webhook was not reached (%s); trying again", type(error).__name__)
            await wait_for_event(self._wake, next(backoff) if waiting else None)

    def _enqueue(self, event: str, text: str, **about: object) -> None:
        if not self._backends.config.webhook:
            return
        # Chat services read these three in `text` as markup.
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        with suppress(OSError):
            self._outbox.mkdir(exist_ok=True)
            with atomic_write(self._outbox / f"{time.time_ns()}.json") as file:
                file.write(json.dumps(to_json({"event": event, "text": text, **about})).encode())
        self._wake.set()

    async def _deliver(self, path: Path) -> bool:
        """Post one notification. Return False if it should be tried again."""
        import httpx

        body, age = path.read_bytes(), time.time() - path.stat().st_mtime  # noqa: ASYNC240
        if not (url := self._backends.config.webhook) or age > _STALE_SECONDS:
            return True
        async with httpx.AsyncClient(timeout=20) as http:
            headers = {"Content-Type": "application/json"}
            status = (await http.post(url, content=body, headers=headers)).status_code
        if status >= 300:
            log.warning("The webhook answered %s", status)
        return status < 500 and status != 429
