"""Puts a job's inputs where a node can get them."""

from __future__ import annotations

import asyncio
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from jupyterlab_jobs.backends.ray.api import Api
from jupyterlab_jobs.backends.ray.frames import BRIEF, SAVING_SECONDS, Brief
from jupyterlab_jobs.backends.ray.store import using_store
from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.backends.remote.bundle import archive, bundle
from jupyterlab_jobs.backends.remote.script import find_python
from jupyterlab_jobs.blobs import PORTABLE, BlobStore, digest_of
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.records import FORMAT, to_json
from jupyterlab_jobs.model.units import format_size

_MOST_IN_PACKAGES = 512 << 20  # Ray's head holds them in memory.
_TO_STORE_FROM = 128 << 20
_ALONE_FROM = 1 << 20
_GROUP_BYTES = 16 << 20
_PARTS = 64
# Ray would otherwise kill a stopped cell three seconds into saving its variables.
_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": str(SAVING_SECONDS)}


class Sender:
    def __init__(self, api: Api, blobs: BlobStore, environment: Mapping[str, str]) -> None:
        self._api = api
        self._settings = api.settings
        self._blobs = blobs
        self._environment = environment

    def brief(self, job: Job) -> Brief:
        settings = self._settings
        return Brief(settings.dir, job.id, job.lineage, settings.keep, settings.setup)

    async def inputs(
        self, brief: Brief, sizes: dict[str, int], count: Callable[[int], None]
    ) -> tuple[Brief, list[str]]:
        """The brief that says where they are, and the packages among those places."""
        total, store = sum(sizes.values()), self._settings.store
        if total > _MOST_IN_PACKAGES and not store:
            raise InputError(
                f"Its inputs ({format_size(total)}) are more than Ray takes "
                f"({format_size(_MOST_IN_PACKAGES)}). Set the backend's `store` to an s3:// URL "
                "or a shared folder, then restart the job."
            )
        portable = await asyncio.to_thread(self._portable, list(sizes))
        brief = replace(brief, sizes=sizes, portable=portable)
        if store and total > _TO_STORE_FROM:
            return replace(brief, sources=await self._into_store(store, sizes, count)), []
        packages = []

        async def upload(refs: list[str]) -> None:
            files = ((ref, self._blobs.read_chunk(ref)) for ref in refs)
            uri = await self._api.package(
                " ".join(refs), lambda: archive(files, zipfile.ZIP_STORED)
            )
            packages.append(uri)
            count(sum(map(sizes.__getitem__, refs)))

        await each_at_once(upload, _groups(sizes))
        return brief, sorted(packages)

    async def targets(self, job_id: str) -> list[str]:
        def sign(location: str) -> list[str]:
            with using_store(location, self._environment) as store:
                return [store.address(f"{job_id}/{part}", to_write=True) for part in range(_PARTS)]

        return await asyncio.to_thread(sign, self._settings.store) if self._settings.store else []

    async def submission(self, verb: str, brief: Brief, packages: list[str]) -> dict[str, Any]:
        """Uploads the relay and its brief, and returns the request that would start it."""
        code = await asyncio.to_thread(bundle)
        text = json.dumps({"format": FORMAT, **to_json(brief)}).encode()
        code_uri, brief_uri = await asyncio.gather(
            self._api.package(code.name, lambda: code.data),
            self._api.package(
                os.urandom(16).hex(), lambda: archive([(BRIEF, text)], zipfile.ZIP_DEFLATED)
            ),
        )
        python = find_python([self._settings.python, "python"])
        absent = "The node has no Python 3.10 or newer on PATH."
        relay = "jupyterlab_jobs.backends.ray.relay"
        environment = {"working_dir": brief_uri, "py_modules": [code_uri, *packages]}
        return {
            "entrypoint": f'{python}; exec "${{python:?{absent}}}" -m {relay} {verb}',
            "runtime_env": {**environment, "env_vars": _VARIABLES},
        }

    def _portable(self, refs: list[str]) -> dict[str, str]:
        return {ref: _portable_digest(self._blobs, ref) for ref in refs}

    async def _into_store(
        self, location: str, sizes: dict[str, int], count: Callable[[int], None]
    ) -> dict[str, str]:
        def fresh() -> set[str]:
            with using_store(location, self._environment) as store:
                return store.fresh_inputs(self._settings.keep)

        def put(ref: str) -> str:
            with using_store(location, self._environment) as store:
                if ref not in there:
                    store.put(f"inputs/{ref}", self._blobs.read_chunk(ref))
                return store.address(f"inputs/{ref}")

        async def send(ref: str) -> None:
            sources[ref] = await asyncio.to_thread(put, ref)
            count(sizes[ref])

        there, sources = await asyncio.to_thread(fresh), dict[str, str]()
        await each_at_once(send, sizes)
        return sources


def new_submission_id(job_id: str, purpose: str = "run") -> str:
    return f"jobs-{job_id}-{purpose}-{os.urandom(3).hex()}"


@lru_cache(maxsize=1 << 14)
def _portable_digest(blobs: BlobStore, ref: str) -> str:
    return digest_of(blobs.read_chunk(ref), like=PORTABLE)


def _groups(sizes: dict[str, int]) -> list[list[str]]:
    """A large chunk has a package of its own, so that it is reused whatever goes with it."""
    groups = [[ref] for ref, size in sizes.items() if size >= _ALONE_FROM]
    room = 0
    for ref in sorted(ref for ref, size in sizes.items() if size < _ALONE_FROM):
        if room <= 0:
            groups.append([])
            room = _GROUP_BYTES
        groups[-1].append(ref)
        room -= sizes[ref] + 200  # with its entry in the archive
    return groups
