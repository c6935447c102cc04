"""Puts a job's inputs where a node can get them."""

from __future__ import annotations

import asyncio
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from jupyterlab_jobs.backends.ray.api import Api
from jupyterlab_jobs.backends.ray.frames import BRIEF, Brief
from jupyterlab_jobs.backends.remote import stocking
from jupyterlab_jobs.backends.remote.base import each_at_once
from jupyterlab_jobs.backends.remote.bundle import archive, bundle
from jupyterlab_jobs.backends.remote.frames import SAVING_SECONDS
from jupyterlab_jobs.backends.remote.script import find_python
from jupyterlab_jobs.backends.remote.store import using_store
from jupyterlab_jobs.blobs import BlobStore
from jupyterlab_jobs.model.errors import InputError, StorageError
from jupyterlab_jobs.model.text.units import format_size
from jupyterlab_jobs.storage.records import FORMAT, to_json

_MOST_IN_PACKAGES = 512 << 20  # Ray's head holds them in memory.
_TO_STORE_FROM = 128 << 20
_LOOKED_FOR_FROM = 4 << 20  # in the store, which has the large results of earlier jobs
_ALONE_FROM = 1 << 20
_GROUP_BYTES = 16 << 20
# Ray would otherwise kill a stopped cell three seconds into saving its variables.
_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": str(SAVING_SECONDS)}


class Sender:
    def __init__(
        self, api: Api, blobs: BlobStore, environment: Mapping[str, str], salt: str
    ) -> None:
        """Packages of inputs are reused only among jobs that were sent with the same `salt`."""
        self._salt = salt
        self._api = api
        self._settings = api.settings
        self._blobs = blobs
        self._environment = environment

    def brief(self, job_id: str, lineage: str | None) -> Brief:
        settings = self._settings
        return Brief(settings.dir, job_id, lineage, settings.keep, settings.setup)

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
        portable = await asyncio.to_thread(stocking.portable_digests, self._blobs, sizes)
        brief = replace(brief, sizes=sizes, portable=portable)
        if store and total > _LOOKED_FOR_FROM:
            place = (store, self._environment, self._settings.keep, brief.job_id)
            is_large = total > _TO_STORE_FROM
            with nullcontext() if is_large else suppress(StorageError):
                sources = await stocking.into_store(
                    *place, self._blobs, sizes, count, uploads=is_large
                )
                brief = replace(brief, sources=sources)
        packages = []

        async def upload(refs: list[str]) -> None:
            files = ((ref, self._blobs.read_chunk(ref)) for ref in refs)
            uri = await self._api.package(
                " ".join((self._salt, *refs)), lambda: archive(files, zipfile.ZIP_STORED)
            )
            packages.append(uri)
            count(sum(map(sizes.__getitem__, refs)))

        await each_at_once(
            upload, _groups({r: n for r, n in sizes.items() if r not in brief.sources})
        )
        return brief, sorted(packages)

    async def targets(self, job_id: str) -> list[str]:
        def sign(location: str) -> list[str]:
            with using_store(location, self._environment) as store:
                return store.targets(job_id)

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


def new_submission_id(job_id: str, purpose: str = "run") -> str:
    return f"jobs-{job_id}-{purpose}-{os.urandom(3).hex()}"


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
