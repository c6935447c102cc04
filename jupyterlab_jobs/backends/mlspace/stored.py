"""The passage of a notebook outside the cloud: an S3 store, which the nodes reach by signed URLs.

A job's folder there has its `parcel`, the service's `wishes`, the node's `news`, and at the end
the numbered parts of its results.
"""

from __future__ import annotations

import asyncio
import io
import json
import zipfile
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from math import inf
from typing import Any

from jupyterlab_jobs.backends.mlspace.brief import BRIEF, START, Brief, Post, Wishes
from jupyterlab_jobs.backends.mlspace.passage import Passage, Sight
from jupyterlab_jobs.backends.protocol import Observation
from jupyterlab_jobs.backends.remote import journal, stocking
from jupyterlab_jobs.backends.remote.base import Charge
from jupyterlab_jobs.backends.remote.bundle import bundle
from jupyterlab_jobs.backends.remote.discarding import Notes
from jupyterlab_jobs.backends.remote.frames import End, Frame, from_file
from jupyterlab_jobs.backends.remote.receiving import Receiver, stored_frames
from jupyterlab_jobs.backends.remote.store import SIGNED_SECONDS, Store, using_store
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.model.backends import Check
from jupyterlab_jobs.model.errors import JobsError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.storage.layout import Launch
from jupyterlab_jobs.storage.records import FORMAT, to_json

_VARIABLE = "JUPYTERLAB_JOBS_LOADER"
# It means the same whether or not a shell reads it. In hex, the loader needs no quotes either.
_COMMAND = f"python3 -c \"import os; exec(bytes.fromhex(os.environ['{_VARIABLE}']))\""
_LOADER = """
import io, sys, tempfile, time, urllib.request, zipfile
for pause in (1, 5, 20, 0):
    try:
        parcel = urllib.request.urlopen({url!r}, timeout=120).read()
        break
    except OSError as error:
        if not pause or 400 <= getattr(error, "code", 0) < 429:
            sys.exit("The job could not be fetched from the store: %s" % error)
        time.sleep(pause)
folder = tempfile.mkdtemp()
zipfile.ZipFile(io.BytesIO(parcel)).extractall(folder)
del os.environ[{variable!r}]
os.execvp("sh", ["sh", folder + "/" + {start!r}])
"""


class Stored(Passage):
    longest_pause = 2
    hint = "Its nodes must reach the store, and start within the life of a signed URL."

    def check(self) -> Check:
        try:
            with self._store() as store:
                store.put("doctor/probe", b"")
                store.remove("doctor")
        except JobsError as error:
            return Check("Store", passed=False, detail=str(error))
        return Check("Store", passed=True, detail=self._place[0])

    async def send(
        self, charge: Charge, tag: str, order: Order, sizes: dict[str, int]
    ) -> dict[str, Any]:
        backend = self._backend
        count = backend.progress(charge, "Sending", sum(sizes.values()))
        keep, blobs = backend.settings.keep, backend.store
        sources = await stocking.into_store(*self._place, keep, order.job.id, blobs, sizes, count)
        return await asyncio.to_thread(self._parcel, self._brief(order.job, tag), order, sources)

    async def send_errand(self, job: Job, tag: str, spec: JobSpec) -> dict[str, Any]:
        """For a job that posts what `job` left on the NFS. The log is wanted from its start."""
        brief = replace(self._brief(job, tag), workers=1, is_errand=True)
        order = Order(job, spec, Private(), Launch(job.id, job.attempt, brief.dir, job.lineage))
        return await asyncio.to_thread(self._parcel, brief, order, {})

    async def look(self, charge: Charge, tag: str, *, is_last: bool) -> Sight:
        before, seen = journal.sizes(charge.folder), list[Observation]()
        mirror = partial(self._backend.mirror, charge)
        news = await asyncio.to_thread(self._exchange, tag, Wishes(list(before), charge.stop))
        end = await Receiver(self._backend.store, seen.append, mirror).take(_frames_in(news))
        if end or is_last:
            end = await self.results(charge.job.id, tag, seen.append, mirror)
        if end:
            charge.folder.runner_log.write_text(end.last_words, errors="replace")
        has_news = journal.sizes(charge.folder) != before
        return Sight(seen[-1] if seen else None, end.outcome if end else None, has_news and not end)

    async def results(
        self,
        job_id: str,
        tag: str,
        on_seen: Callable[[Observation], None],
        on_output: Callable[[journal.Sizes, journal.Piece], None],
    ) -> End | None:
        receiver = Receiver(self._backend.store, on_seen, on_output)
        end = await receiver.take(stored_frames(*self._place, tag, job_id))
        self._on_the_nfs.remove(end.discarded if end else [])
        return end

    def tidy(self, job: Job, tag: str) -> None:
        self._wished.pop(tag, None)
        with self._store() as store:
            store.remove(tag)

    def erase(self, deleted: list[Remains]) -> list[str]:
        """Only a job reaches the NFS, and costs money, so the next one is given that part."""
        with self._store() as store:
            deleted = [each for each in deleted if not _is_live(store, each)]
            for tag in (tag for remains in deleted for tag in remains.traces.get("tags", ())):
                store.remove(tag)
            stocking.release(store, job_ids := [remains.job_id for remains in deleted])
        for remains in deleted:
            self._on_the_nfs.add(remains)
        return job_ids

    @property
    def _on_the_nfs(self) -> Notes:
        return Notes(self._backend.home.service / f"on-the-nfs-{self._backend.key}")

    @cached_property
    def _wished(self) -> dict[str, Wishes]:
        return {}

    @property
    def _place(self) -> tuple[str, Mapping[str, str]]:
        return self._backend.settings.store or "", self._backend.environment

    def _store(self) -> AbstractContextManager[Store]:
        return using_store(*self._place)

    def _exchange(self, tag: str, wishes: Wishes) -> bytes:
        with self._store() as store:
            if self._wished.get(tag) != wishes:
                store.put(f"{tag}/wishes", json.dumps(to_json(wishes)).encode())
                self._wished[tag] = wishes
            return store.get(f"{tag}/news") or b""

    def _parcel(self, brief: Brief, order: Order, sources: dict[str, str]) -> dict[str, Any]:
        blobs, tag = self._backend.store, brief.tag
        with self._store() as store:
            post = Post(
                order,
                blobs.sizes(sources),
                stocking.portable_digests(blobs, sources),
                sources,
                wishes=store.address(f"{tag}/wishes"),
                news=store.address(f"{tag}/news", to_write=True),
                targets=store.targets(tag),
                pause=min(self.longest_pause, self._backend.settings.poll),
                deleted=self._on_the_nfs.read(),
            )
            text = json.dumps({"format": FORMAT, **to_json(replace(brief, post=post))})
            with zipfile.ZipFile(parcel := io.BytesIO(bundle().data), "a") as archive:
                archive.writestr(BRIEF, text, zipfile.ZIP_DEFLATED)
                archive.writestr(START, self._start_script(None))
            store.put(f"{tag}/parcel", parcel.getvalue())
            url = store.address(f"{tag}/parcel")
        loader = _LOADER.format(url=url, variable=_VARIABLE, start=START)
        return {"script": _COMMAND, "env_variables": {_VARIABLE: loader.encode().hex()}}


def _is_live(store: Store, remains: Remains) -> bool:
    """Whether a forgotten job has yet to post its results, and its signed URLs still let it."""
    folders = map(store.ages, remains.traces.get("tags", ()) if remains.may_be_live else ())
    return any("0" not in ages and ages.get("parcel", inf) < SIGNED_SECONDS for ages in folders)


async def _frames_in(data: bytes) -> AsyncGenerator[Frame]:
    for frame in from_file(io.BytesIO(data)):
        yield frame
