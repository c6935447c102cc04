"""Sees a job through on ML Space."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jupyterlab_jobs.backends.mlspace import options, submitting, verdicts
from jupyterlab_jobs.backends.mlspace.api import Api, NoImageError, State
from jupyterlab_jobs.backends.mlspace.catalogue import Catalogue, InstanceType
from jupyterlab_jobs.backends.mlspace.following import Following
from jupyterlab_jobs.backends.mlspace.images import Builds, Recipe, as_seen_inside
from jupyterlab_jobs.backends.mlspace.mounted import Mounted
from jupyterlab_jobs.backends.mlspace.session import Session
from jupyterlab_jobs.backends.mlspace.settings import MlSpaceSettings
from jupyterlab_jobs.backends.mlspace.stored import Stored
from jupyterlab_jobs.backends.mlspace.submitting import Ticket
from jupyterlab_jobs.backends.mlspace.tracking import Tracker
from jupyterlab_jobs.backends.protocol import Listener, Observation, Request
from jupyterlab_jobs.backends.remote import frames, journal
from jupyterlab_jobs.backends.remote.base import Charge, RemoteBackend
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.model.backends import Check, Node
from jupyterlab_jobs.model.errors import InputError, SignInError, StorageError, UnreachableError
from jupyterlab_jobs.model.job import Instance, Job, Outcome, Reason, Resources, Status, now
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.model.text.units import format_count
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json, read_record

_PLATFORM = "linux-x86_64"
_JOBS_AT_FULL_PACE = 8
_ERRAND_SECONDS = 90  # A client waits for little more.
_NOTHING = ["/bin/sh", "-c", ":"]  # the command of a job that only prepares its software


class MlSpaceBackend(RemoteBackend[MlSpaceSettings]):
    settings_class = MlSpaceSettings
    runs_teams = True

    def __init__(self, settings: MlSpaceSettings, home: Home, listener: Listener) -> None:
        super().__init__(settings, home, listener)
        self._session = Session(settings, lambda: self.environment, self.answered)
        self._api = Api(self._session)
        self._catalogue = Catalogue(self._session)
        self._builds = Builds(self._session, home.service / f"images-{self.key}")
        self._passage = Stored(self) if settings.store else Mounted(self)
        self._fetching: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def reconfigure(self, settings: MlSpaceSettings) -> None:
        self.settings = self._session.settings = settings

    async def offer(self, request: Request, private: Private) -> Resources:
        await super().offer(request, private)
        return (await self._catalogue.choose(request)).size

    async def vet(self, request: Request) -> None:
        request.check_options(self.settings.name, options.NAMES)
        options.as_fields(request.options)
        if request.resources.disk:
            raise InputError("ML Space takes no --disk. Name a preset: --option tmp-storage=KEY.")
        try:
            if isinstance(self._passage, Mounted):
                await asyncio.to_thread(self._passage.open)
            await self._catalogue.choose(request)
        except SignInError as error:  # Nothing waits for keys to be mended.
            raise InputError(str(error)) from None

    async def has_room(self, request: Request) -> bool:
        available = (await self._catalogue.choose(request, now=True)).available
        return available is None or available >= request.workers

    async def catalogue(self) -> list[Instance]:
        types = await self._catalogue.types({})
        return [Instance(each.key, self.settings.name, **vars(each.size)) for each in types]

    async def nodes(self) -> list[Node]:
        return list(map(_as_node, await self._catalogue.types({}, now=True)))

    async def check(self, private: Private) -> AsyncIterator[Check]:
        self.use_environment_of(private)
        self._session.forget_refusal()  # The user asks for one more try.
        types, settings = await self._catalogue.types({}, now=True), self.settings
        yield Check("Connection", passed=True, detail=f"{settings.endpoint}, as {settings.profile}")
        yield Check(f"Region {settings.region}", True, format_count(len(types), "instance type"))
        yield await asyncio.to_thread(self._passage.check)
        try:
            chosen = await self._catalogue.choose(Request())
            yield Check("A job's default", True, f"{chosen.key}, in {self._base_image({}, chosen)}")
        except InputError as error:
            yield Check("A job's default", passed=False, detail=str(error))

    async def close(self) -> None:
        await super().close()
        await self._session.close()

    async def see_through(self, charge: Charge) -> Outcome:
        path = charge.folder.launch
        ticket = await submitting.open_ticket(self._api, path, charge.job)
        if not (ticket.name or (ticket.tries and await self._shows_life(charge, ticket))):
            if outcome := await self._submit(charge, ticket):
                return outcome
            ticket = read_record(Ticket, path)
        charge.folder.accepted.touch()
        parts = (self._passage, self._tracker(ticket), self.settings)
        following = Following(charge, ticket.tag, *parts)
        outcome, state = await following.to_the_end(partial(self.show, charge))
        outcome = outcome or await self._from_log(charge, state, following.has_started)
        return verdicts.judged(outcome, state, is_killed=bool(charge.stop))

    async def tidy(self, charge: Charge) -> None:
        tag = read_record(Ticket, charge.folder.launch).tag
        await asyncio.to_thread(self._passage.tidy, charge.job, tag)

    async def erase(self, deleted: list[Remains]) -> list[str]:
        return await asyncio.to_thread(self._passage.erase, deleted)

    async def fetch_held(self, job: Job, private: Private) -> None:
        """By a job of the smallest type, since nothing else reaches the NFS."""
        passage = self._passage
        assert isinstance(passage, Stored)
        self.use_environment_of(private)
        folder = self.home.job(job.id)
        path = folder.root / "errand.json"
        async with self._fetching[job.id]:
            if not path.exists() and await asyncio.to_thread(self._has_results, job):
                return
            if not (ticket := await submitting.open_ticket(self._api, path, job)).name:
                spec = read_record(JobSpec, folder.spec)
                smallest = (await self._catalogue.types(job.options))[0]
                image = spec.software.image or self._base_image(job.options, smallest)
                body = self._body(job.options, smallest, image, 1)
                body |= await passage.send_errand(job, ticket.tag, spec)
                await submitting.submit(self._api, path, ticket, job, body)
            state = await self._tracker(read_record(Ticket, path)).until_ended(_ERRAND_SECONDS)
            if not state:
                raise StorageError(
                    f"The results of job {job.id} are on their way. Try again later."
                )
            output = partial(journal.append, folder)
            if end := await passage.results(job.id, ticket.tag, lambda _: None, output):
                await asyncio.to_thread(self.store.sync, [job.results or ""])
            await asyncio.to_thread(passage.tidy, job, ticket.tag)
            path.unlink()
        if not end:
            raise StorageError(
                f"The results of job {job.id} did not come. The log of {state.name} in ML Space "
                f"says why, and `jupyter jobs doctor {self.settings.name}` may."
            )

    def _has_results(self, job: Job) -> bool:
        with suppress(StorageError):
            return all(map(self.store.has, self.store.closure([job.results or ""])))
        return False

    async def _shows_life(self, charge: Charge, ticket: Ticket) -> bool:
        """A job that ML Space does not list may have started all the same."""
        try:
            sight = await self._passage.look(charge, ticket.tag, is_last=False)
        except StorageError as error:
            raise UnreachableError(f"It may have been submitted. {error}") from None
        return bool(sight.seen or sight.outcome)

    def _tracker(self, ticket: Ticket) -> Tracker:
        return Tracker(self._api, ticket, lambda: max(1, len(self._charges) / _JOBS_AT_FULL_PACE))

    async def _submit(self, charge: Charge, ticket: Ticket) -> Outcome | None:
        """How the job ended, if it needs no node."""
        job, software = charge.job, charge.spec.software
        recipe = Recipe.of(software, self.settings.site)
        if charge.stop:
            if recipe:
                await self._builds.abandon(recipe)
            return Outcome.killed()
        request = Request(job.resources, job.options, instance=job.instance)
        chosen = await self._catalogue.choose(request)
        if recipe:
            image = await self._build(charge, recipe)
            if charge.spec.command == _NOTHING:
                return Outcome(Status.COMPLETED, now(), exit_code=0)
        else:
            image = software.image or self._base_image(job.options, chosen)
        self.show(charge, Observation(Status.QUEUED))
        body = self._body(job.options, chosen, image, job.workers)
        body |= await self._stage(charge, ticket.tag, chosen.size, is_built=bool(recipe))
        try:
            sending = submitting.submit(self._api, charge.folder.launch, ticket, job, body)
            await self.hand_over(charge, sending)
        except NoImageError:
            if not recipe:
                raise
            self._builds.forget(recipe)
            raise InputError(f"Its image, {image}, is gone. Restart it to build anew.") from None
        return None

    async def _build(self, charge: Charge, recipe: Recipe) -> str:
        seen = Observation(Status.STARTING, Reason.BUILDING, "ML Space is building its image.")
        image, log = await self._builds.image(recipe, partial(self.show, charge, seen))
        at = journal.sizes(charge.folder)
        self.mirror(charge, at, journal.system_lines(at, f"{log}\nIts image is {image}.".strip()))
        return image

    async def _stage(
        self, charge: Charge, tag: str, size: Resources, *, is_built: bool
    ) -> dict[str, Any]:
        # The job's record lacks the size, if ML Space did not answer when it was submitted.
        job = replace(charge.job, resources=size)
        cargo = await self.pack(replace(charge, job=job), self.settings.far_dir, _PLATFORM)
        software, site = as_seen_inside(charge.spec.software, cargo.launch.site)
        software = replace(software, pip=[]) if is_built else software
        # ML Space's own switch also cuts off a store, so there the runner does it.
        is_cut_off = software.no_internet and not self.settings.store
        software = replace(software, no_internet=False) if is_cut_off else software
        spec, launch = replace(charge.spec, software=software), replace(cargo.launch, site=site)
        order = Order(job, spec, cargo.private, launch)
        self.note_traces(charge.folder, tags=[tag])
        return {
            **await self._passage.send(charge, tag, order, cargo.sizes),
            "internet": not is_cut_off,
        }

    def _base_image(self, given: dict[str, str], chosen: InstanceType) -> str:
        name, settings = options.BASE_IMAGE, self.settings
        return (
            given.get(name) or settings.image or settings.options.get(name) or chosen.usual_image()
        )

    def _body(
        self, given: dict[str, str], chosen: InstanceType, image: str, workers: int
    ) -> dict[str, Any]:
        return {
            **options.as_fields(self.settings.options | given),
            "type": "binary",
            "instance_type": chosen.key,
            "base_image": image,
            "n_workers": workers,
            "processes_per_worker": 1,  # By default there is one for each GPU.
        }

    async def _from_log(self, charge: Charge, state: State, has_started: bool) -> Outcome:
        """For a job whose files say nothing of its end."""
        log = ""
        with suppress(InputError):
            log = await self._api.log(state.name)
        # The job's own output is in that log too, so only its last frame counts.
        found = frames.from_line(frames.MARK + log.rpartition(frames.MARK)[2].partition("\n")[0])
        if self.settings.store and found and "end" in found[0]:
            return from_json(frames.End, found[0]["end"]).outcome
        if has_started:
            work = Home.at(self.settings.far_dir).job(charge.job.id).work
            return verdicts.vanished(state, str(work))
        return verdicts.never_started(state, log, self._passage.hint)


def _as_node(each: InstanceType) -> Node:
    """ML Space shows no machines, so a type stands for those of its kind."""
    if each.available is None:
        return Node(each.key, each.size, Resources(), "on demand")
    free = each.size.times(min(each.available, 1))
    return Node(each.key, each.size, free, f"{each.available} free", available=each.available)
