"""The configuration as it is now, and one backend for each place that has had jobs."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends import Backend, Listener, backend_class, settings_class
from jupyterlab_jobs.config.loader import LOCAL, Config, load_config
from jupyterlab_jobs.model.backends import READY, BackendState, Check
from jupyterlab_jobs.model.errors import InputError, JobsError, UnreachableError
from jupyterlab_jobs.model.job import Instance, Job
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import read_record

_CATALOGUE_SECONDS = 5


class Backends:
    def __init__(self, home: Home, listener: Listener) -> None:
        self._home = home
        self._listener = listener
        self._open: dict[tuple[str | None, ...], Backend[Any]] = {}
        self.settings = Config({LOCAL: settings_class(LOCAL)(name=LOCAL, type=LOCAL)})
        # Jobs must stay visible and killable while the configuration is broken.
        with suppress(InputError):
            self.reload()

    def reload(self) -> Config:
        self.settings = load_config(settings_class)
        for settings in self.settings.backends.values():
            if (backend := self._open.get(_key(settings))) and backend.settings != settings:
                backend.reconfigure(settings)
        return self.settings

    def all_open(self) -> list[Backend[Any]]:
        return list(self._open.values())

    def named(self, name: str) -> Backend[Any]:
        return self._with(self.settings.backend(name))

    def of(self, job: Job) -> Backend[Any]:
        """The one that the job was given to, even if the configuration has moved or lost it."""
        path = self._home.job(job.id).backend
        return self._stored_at(path) if path.exists() else self.named(job.backend)

    def resume_discarding(self) -> None:
        """Go on with removing deleted jobs' data from backends that did not answer then."""
        for path in self._home.service.glob("discards/*/backend.json"):
            with suppress(JobsError, OSError):
                self._stored_at(path).resume_discarding()

    def _stored_at(self, path: Path) -> Backend[Any]:
        stored = read_record(settings_class(read_record(BackendSettings, path).type), path)
        current = self.settings.backends.get(stored.name)
        return self._with(current if current and _key(current) == _key(stored) else stored)

    async def instances(self) -> list[Instance]:
        """Those of the configuration, and those of each catalogue that answers soon."""

        async def listed_by(name: str) -> list[Instance]:
            with suppress(JobsError, asyncio.TimeoutError):  # `state` says what is wrong.
                found = await asyncio.wait_for(self.named(name).catalogue(), _CATALOGUE_SECONDS)
                return [replace(each, name=f"{name}/{each.name}") for each in found]
            return []

        settings = self.reload()
        names = [name for name, each in settings.backends.items() if each.has_catalogue]
        theirs = chain.from_iterable(await asyncio.gather(*map(listed_by, names)))
        return [
            *settings.instances.values(),
            *(i for i in theirs if i.name not in settings.instances),
        ]

    async def state(self, name: str) -> BackendState:
        backend = self.named(name)
        state = BackendState(name, backend.settings.type, READY)
        with suppress(JobsError):
            state = replace(state, has_sign_in=bool(backend.sign_in()))
        try:
            return replace(state, nodes=await backend.nodes())
        except JobsError as error:
            code = error.code if isinstance(error, UnreachableError) else UnreachableError.code
            return replace(state, state=code, message=str(error))

    async def check(self, name: str, private: Private) -> list[Check]:
        steps = []
        try:
            async for step in self.named(name).check(private):
                steps.append(step)  # noqa: PERF401 - those before an error are kept
        except JobsError as error:
            steps.append(Check("Connection", passed=False, detail=str(error)))
        return steps

    def _with(self, settings: BackendSettings) -> Backend[Any]:
        if (key := _key(settings)) not in self._open:
            self._open[key] = backend_class(settings.type)(settings, self._home, self._listener)
        return self._open[key]


def _key(settings: BackendSettings) -> tuple[str | None, ...]:
    return (settings.name, *settings.place)
