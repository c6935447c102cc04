"""Tells the configured URL when a job ends or stalls. News waits on disk until it is taken."""

from __future__ import annotations

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from jupyterlab_jobs.model.job import Job, Reason
from jupyterlab_jobs.model.schedule import Schedule
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import to_json
from jupyterlab_jobs.util.disk import atomic_write

_STALE_SECONDS = 86400
_LONGEST_PAUSE = 300

log = logging.getLogger(__name__)


class Webhook:
    def __init__(self, home: Home, url: Callable[[], str | None]) -> None:
        self._outbox = home.service / "outbox"
        self._url = url
        self._wake = asyncio.Event()

    def note(self, old: Job, new: Job) -> None:
        stalled_attempts = [
            a for a in new.attempts[len(old.attempts) :] if a.reason is Reason.STALLED
        ]
        for attempt in stalled_attempts:
            self._post(
                "stalled", f"Job {new.label} stalled, and is restarted. {attempt.message}", job=new
            )
        if new.reason is Reason.STALLED and old.reason is not Reason.STALLED:
            self._post("stalled", f"Job {new.label} has stalled. {new.message}", job=new)
        if new.status.ended and not (old.status.ended or new.trial):
            self._post("ended", new.summary.replace(new.id, new.label, 1), job=new)

    def schedule_failed(self, schedule: Schedule) -> None:
        self._post(
            "not_started", f"Schedule {schedule.label}: {schedule.message}", schedule=schedule
        )

    async def run(self) -> None:
        pause = 1
        while True:
            self._wake.clear()
            waiting = sorted(self._outbox.glob("*.json"))
            try:
                while waiting and await self._deliver(waiting[0]):
                    waiting.pop(0).unlink()
                    pause = 1
            except Exception as error:  # Its message may hold the URL, which is a secret.
                log.warning("The webhook was not reached (%s); trying again", type(error).__name__)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), pause if waiting else None)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _post(self, event: str, text: str, **about: object) -> None:
        if not self._url():
            return
        # Chat services read these three in `text` as markup.
        text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        with suppress(OSError):
            self._outbox.mkdir(exist_ok=True)
            with atomic_write(self._outbox / f"{time.time_ns()}.json") as file:
                file.write(json.dumps(to_json({"event": event, "text": text, **about})).encode())
        self._wake.set()

    async def _deliver(self, path: Path) -> bool:
        """Whether the matter is closed."""
        import httpx

        body, age = path.read_bytes(), time.time() - path.stat().st_mtime  # noqa: ASYNC240
        if not (url := self._url()) or age > _STALE_SECONDS:
            return True
        async with httpx.AsyncClient(timeout=20) as http:
            headers = {"Content-Type": "application/json"}
            status = (await http.post(url, content=body, headers=headers)).status_code
        if status >= 300:
            log.warning("The webhook answered %s", status)
        return status < 500 and status != 429
