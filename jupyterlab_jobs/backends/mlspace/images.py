"""Has ML Space build images with further packages, which takes no paid node."""

from __future__ import annotations

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from jupyterlab_jobs.backends.mlspace.api import InDoubtError, Session, json_field
from jupyterlab_jobs.environments.choice import choose_environment
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.software import PackageIndex, SiteSoftware, Software
from jupyterlab_jobs.storage.records import find_record, write_record

_LOG_TAIL_CHARACTERS = 1500


@dataclass(frozen=True)
class Recipe:
    """A base image, and the packages to add to it."""

    base: str
    packages: tuple[str, ...]

    @classmethod
    def of(cls, software: Software, site: SiteSoftware) -> Recipe | None:
        """Return None unless a build would do all that the job asks for. Then the node does."""
        choice = choose_environment(software, site, is_remote=True)
        has_own_source = software.pip_wheels or software.index != PackageIndex()
        is_plain = not (has_own_source or choice.interpreter or site.wheels or site.index_url)
        is_wanted = software.pip and is_plain
        return cls(choice.image, tuple(software.pip)) if choice.image and is_wanted else None


def as_seen_inside(software: Software, site: SiteSoftware) -> tuple[Software, SiteSoftware]:
    """Tell the runner to use the Python that it finds, since it is in the image already."""
    choice = choose_environment(software, site, is_remote=True)
    if choice.image:
        software = replace(software, image=None, python=choice.interpreter or "python3")
    return software, replace(site, image=None)


@dataclass(frozen=True)
class _Build:
    name: str
    image: str
    is_done: bool = False


class ImageBuilds:
    """Keeps one build for each recipe, whichever jobs and services wait for it."""

    def __init__(self, session: Session, folder: Path) -> None:
        self._session = session
        self._folder = folder
        self._locks: defaultdict[Recipe, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def image(self, recipe: Recipe, on_building: Callable[[], None]) -> tuple[str, str]:
        """Return the image's name, and the build's log if this call saw it built."""
        path = self._path(recipe)
        if not ((build := find_record(_Build, path)) and build.is_done):
            on_building()
        async with self._locks[recipe]:
            build = find_record(_Build, path) or await self._start(recipe)
            if build.is_done:
                return build.image, ""
            has_succeeded = await self._wait_for(build, recipe)
            log = (await self._session.text(f"build-image/jobs/{build.name}/logs")).strip()
            if not has_succeeded:
                self.forget(recipe)
                raise InputError(
                    f"ML Space could not add {', '.join(recipe.packages)} to {recipe.base}:\n"
                    f"{log[-_LOG_TAIL_CHARACTERS:]}\nCheck their names and versions."
                )
            write_record(path, replace(build, is_done=True), sync=True)
            return build.image, log

    async def abandon(self, recipe: Recipe) -> None:
        """Stop a build for which no other job waits."""
        build = find_record(_Build, self._path(recipe))
        if build and not (build.is_done or self._locks[recipe].locked()):
            async with self._locks[recipe]:
                await self._session.call("DELETE", f"build-image/jobs/{build.name}", allow=[404])
                self.forget(recipe)

    def forget(self, recipe: Recipe) -> None:
        self._path(recipe).unlink(missing_ok=True)

    async def _start(self, recipe: Recipe) -> _Build:
        text = "".join(f"{line}\n" for line in recipe.packages).encode()
        form = {"from_image": recipe.base}
        files = {"requirements": ("requirements.txt", text)}
        try:
            response = await self._session.call("POST", "build-image/jobs", files=files, data=form)
            build = _Build(json_field(response, "job_name"), json_field(response, "destination"))
        except InDoubtError as error:  # A build has no label by which it could be found again.
            raise InputError(f"Its image's build may not have begun. {error} Restart it.") from None
        self._folder.mkdir(exist_ok=True)
        write_record(self._path(recipe), build, sync=True)
        return build

    async def _wait_for(self, build: _Build, recipe: Recipe) -> bool:
        while True:
            reply = await self._session.call("GET", f"build-image/jobs/{build.name}", allow=[404])
            if reply.status_code == 404:
                self.forget(recipe)
                raise InputError(f"ML Space no longer knows its build, {build.name}. Restart it.")
            counters = reply.json()
            if counters.get("succeeded") or (counters.get("failed") and not counters.get("active")):
                return bool(counters.get("succeeded"))
            await asyncio.sleep(self._session.settings.poll)

    def _path(self, recipe: Recipe) -> Path:
        return self._folder / f"{hashlib.sha256(ascii(recipe).encode()).hexdigest()[:24]}.json"
