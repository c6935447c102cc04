"""What the service can ask of the agent. A tuple is a value and the bytes that follow it."""

from __future__ import annotations

import asyncio
import platform
import socket
import sys
import threading
import time
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.backends.agent import requests
from jupyterlab_jobs.backends.agent.doctor import site_checks
from jupyterlab_jobs.backends.agent.far_job import FarJob
from jupyterlab_jobs.backends.agent.statuses import Statuses
from jupyterlab_jobs.backends.protocol import Observation, Request
from jupyterlab_jobs.backends.remote import far_home, holds, journal
from jupyterlab_jobs.backends.remote.endings import stderr_tail
from jupyterlab_jobs.backends.remote.renaming import add_name
from jupyterlab_jobs.backends.remote.wire import Hello, Order, Remains
from jupyterlab_jobs.backends.schedulers import create_scheduler
from jupyterlab_jobs.backends.schedulers.base import BatchSettings
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.backends import Check, Node
from jupyterlab_jobs.model.job import Status
from jupyterlab_jobs.model.spec import Kill
from jupyterlab_jobs.storage.records import from_json, to_json
from jupyterlab_jobs.util.disk import exists_now

_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = {Status.QUEUED: 2.0}
_LONGEST_PAUSE_UNDER_WAY = 0.5
# sshd may take hours to notice that a laptop has gone. Its agent must not poll all that time.
_WATCH_SECONDS = 60


class Operations:
    def hello(self, settings: dict[str, Any]) -> Hello:
        self._scheduler = scheduler = create_scheduler(settings)
        self._home = home = scheduler.home
        self._store = BlobStore(home.blobs)
        self._statuses = Statuses(scheduler)
        self._jobs: dict[str, FarJob] = {}
        keep = scheduler.settings.keep
        threading.Thread(target=far_home.sweep, args=[home, keep], daemon=True).start()
        return Hello(
            home=str(home.root),
            platform=f"{sys.platform}-{platform.machine()}",
            host=socket.gethostname(),
            python=f"Python {platform.python_version()} at {sys.executable}",
            scratch_variable=scheduler.scratch_variable,
        )

    def vet(self, request: dict[str, Any]) -> None:
        self._scheduler.vet(given := from_json(Request, request))
        self._scheduler.vet_launcher(given)

    def nodes(self) -> list[Node]:
        return self._scheduler.nodes()

    def check(self) -> list[Check]:
        return list(site_checks(self._scheduler))

    def missing(self, job_id: str, sizes: dict[str, int]) -> list[str]:
        return holds.missing_for(self._home, job_id, sizes)

    def add_name(self, ref: str, portable: str) -> bool:
        return add_name(self._store, ref, portable)

    def put(self, ref: str, portable: str, data: bytes = b"") -> None:
        self._store.receive(ref, data, portable)

    def closure(self, ref: str) -> dict[str, int]:
        return self._store.sizes(self._store.closure([ref]))

    def get(self, ref: str) -> tuple[None, bytes]:
        return None, self._store.path(ref).read_bytes()  # The service checks the digest.

    def has(self, job_id: str) -> bool:
        return exists_now(self._home.job(job_id).launch)  # A fault of the disk is not a no.

    def submit(self, order: dict[str, Any]) -> None:
        """The first look at the job hands it in."""
        given = from_json(Order, order)
        self._drop(given.job.id)
        folder, settings = self._home.job(given.job.id), self._scheduler.settings
        starters = self._scheduler.starters(folder, given.job) if given.job.workers > 1 else []
        is_batch = isinstance(settings, BatchSettings)
        launch = replace(given.launch, starters=starters, is_batch=is_batch)
        far_home.create_job(self._home, replace(given, launch=launch), settings)

    def stop(self, job_id: str, force: bool) -> None:
        self._job(job_id).stop(Kill(force))

    async def watch(
        self, job_id: str, at: list[int], known: dict[str, Any] | None, taken: list[str]
    ) -> tuple[dict[str, Any], bytes]:
        """Returns early for output beyond `at`, a status not `known` or a request not `taken`."""
        job, began = self._job(job_id), time.monotonic()
        while True:
            seen, piece, asked = await asyncio.to_thread(_glance, job, journal.Sizes(*at))
            is_news = piece.size or to_json(seen) != known or set(asked) != set(taken)
            if is_news or time.monotonic() - began > _WATCH_SECONDS:
                said = stderr_tail(job.folder) if seen.outcome else ""
                news = {"seen": seen, "events": len(piece.events), "said": said, "requests": asked}
                return news, b"".join(piece)
            longest = _LONGEST_PAUSE.get(seen.status, _LONGEST_PAUSE_UNDER_WAY)
            await asyncio.sleep(min(longest, _SHORTEST_PAUSE + (time.monotonic() - began) / 20))

    def take(self, job_id: str, name: str) -> tuple[bool, bytes]:
        request = requests.take(self._home.job(job_id), name)
        return request is not None, request or b""

    def answer(self, job_id: str, name: str, ref: str) -> None:
        requests.answer(self._home.job(job_id), name, ref)

    def remove(self, job_id: str, lineage: str) -> None:
        self._drop(job_id)
        far_home.remove_job(self._home, job_id, lineage)

    def discard(self, deleted: list[dict[str, Any]]) -> list[str]:
        for remains in deleted:
            self._drop(remains["job_id"])
        return far_home.discard_jobs(self._home, [from_json(Remains, each) for each in deleted])

    def _drop(self, job_id: str) -> None:
        if job := self._jobs.pop(job_id, None):
            job.forget()

    def _job(self, job_id: str) -> FarJob:
        folder = self._home.job(job_id)
        return self._jobs.setdefault(job_id, FarJob(folder, self._scheduler, self._statuses))


def _glance(job: FarJob, at: journal.Sizes) -> tuple[Observation, journal.Piece, list[str]]:
    """The status comes first, so that an ended job's output is whole."""
    seen = job.look()
    piece = job.journal.read(at, has_ended=bool(seen.outcome))
    return seen, piece, requests.unanswered(job.folder) if job.has_asked else []
