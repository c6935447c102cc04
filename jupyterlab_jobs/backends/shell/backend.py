"""`host`, `slurm` and `pbs`: an agent over a shell. What differs is the agent's scheduler."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import replace
from functools import partial

from jupyterlab_jobs.backends.protocol import Listener, Observation, Request, Streams
from jupyterlab_jobs.backends.remote import journal
from jupyterlab_jobs.backends.remote.base import Charge, RemoteBackend
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.backends.schedulers.base import ShellSettings
from jupyterlab_jobs.backends.schedulers.host import HostSettings
from jupyterlab_jobs.backends.schedulers.pbs import PbsSettings
from jupyterlab_jobs.backends.schedulers.slurm import SlurmSettings
from jupyterlab_jobs.backends.shell.connector import Connected, Connector
from jupyterlab_jobs.backends.shell.link import Link
from jupyterlab_jobs.backends.shell.relaying import RequestRelay
from jupyterlab_jobs.backends.shell.ssh import quiet_environment
from jupyterlab_jobs.backends.shell.uploading import upload
from jupyterlab_jobs.model.backends import Check, Node, SignIn
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import from_json, read_record, write_record

_VETTED_SECONDS = 300
_BREATH_SECONDS = 0.01


class ShellBackend(RemoteBackend[ShellSettings]):
    defers = runs_teams = reaches_ports = relays_requests = True

    def __init__(self, settings: ShellSettings, home: Home, listener: Listener) -> None:
        super().__init__(settings, home, listener)
        self._vetted: dict[str, float] = {}
        self._connector = self._new_connector()

    def reconfigure(self, settings: ShellSettings) -> None:
        if settings.ssh_config != self.settings.ssh_config:
            self._connector.forget_refusal()
        super().reconfigure(settings)
        self._vetted.clear()
        self._connector.retire()
        self._connector = self._new_connector()

    async def vet(self, request: Request) -> None:
        request = replace(request, variables=self._connector.defaults_of(self.environment))
        link, _ = await self._connect(now=True)
        if time.monotonic() > self._vetted.get(repr(request), 0):
            await link.ask("vet", request=request)
            self._vetted[repr(request)] = time.monotonic() + _VETTED_SECONDS

    async def nodes(self) -> list[Node]:
        link, _ = await self._connect(now=True)
        return [from_json(Node, node) for node in await link.ask("nodes")]

    async def check(self, private: Private) -> AsyncIterator[Check]:
        self.use_environment_of(private)
        self._connector.forget_refusal()  # The user asks for one more try.
        link, hello = await self._connect(now=True)
        yield Check("Connection", passed=True, detail=f"{hello.host}, with {hello.python}")
        for step in await link.ask("check"):
            yield from_json(Check, step)

    def sign_in(self) -> SignIn:
        return self._connector.ssh.sign_in() if self._connector.ssh else super().sign_in()

    @asynccontextmanager
    async def connect(self, job: Job) -> AsyncIterator[Streams]:
        if not (ssh := self._connector.ssh):
            async with super().connect(job) as streams:
                yield streams
            return
        await self._connect(now=False)  # Its connection is shared, so nobody signs in again.
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *ssh.forward(job.address or ""),
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.DEVNULL,
            env=quiet_environment(self.environment),
        )
        assert process.stdout
        assert process.stdin
        try:
            yield process.stdout, process.stdin
        finally:
            with suppress(ProcessLookupError):
                process.terminate()

    async def erase(self, deleted: list[Remains]) -> list[str]:
        link, _ = await self._connect(now=False)
        return list(await link.ask("discard", deleted=deleted))

    async def close(self) -> None:
        await super().close()
        self._connector.retire()

    async def see_through(self, charge: Charge) -> Outcome:
        connected, job_id = await self._connect(now=False), charge.job.id
        link = connected.link
        if not (charge.may_be_there and await link.ask("has", job_id=job_id)):
            if charge.folder.accepted.exists():
                message = f"Its folder on {self.settings.name} is gone, perhaps in a purge."
                return Outcome.failed(Reason.LOST, message)
            if charge.stop:
                return Outcome.killed()
            await self._stage(connected, charge)
        charge.folder.accepted.touch()
        if charge.stop:
            await link.ask("stop", job_id=job_id, force=charge.stop.force)
        with closing(RequestRelay(link, self.store, charge)) as relay:
            outcome = await self._follow(link, charge, relay)
        try:
            if outcome.results:
                sizes = await link.ask("closure", ref=outcome.results)
                await self.receive(charge, sizes, partial(_get, link))
        except StorageError as error:
            return Outcome.failed(Reason.LOST, f"It ended, but its results are lost. {error}")
        return outcome

    async def tidy(self, charge: Charge) -> None:
        link, _ = await self._connect(now=False)
        await link.ask("remove", job_id=charge.job.id, lineage=charge.job.lineage)

    def _new_connector(self) -> Connector:
        refusal = self.home.service / f"refused-{self.key}"
        return Connector(self.settings, self.home, refusal, self.answered)

    async def _connect(self, *, now: bool) -> Connected:
        return await self._connector.connect(self.environment, now=now)

    async def _stage(self, connected: Connected, charge: Charge) -> None:
        link, hello = connected
        self.show(charge, Observation(Status.QUEUED))
        cargo = await self.pack(charge, hello.home, hello.platform)
        progress = partial(self.progress, charge, "Sending")
        await upload(link, self.store, charge.job.id, cargo.sizes, progress)
        scratch = hello.scratch_variable if charge.job.resources.disk else None
        launch = replace(cargo.launch, scratch_variable=scratch)
        submitters = read_record(Private, charge.folder.private).environment
        launch = replace(launch, env=self._connector.defaults_of(submitters) | launch.env)
        write_record(charge.folder.launch, launch, sync=True)
        order = Order(charge.job, charge.spec, cargo.private, launch)
        await self.hand_over(charge, link.ask("submit", order=order))

    async def _follow(self, link: Link, charge: Charge, relay: RequestRelay) -> Outcome:
        known = None
        while True:
            at = journal.sizes(charge.folder)
            news, data = await link.call(
                "watch", job_id=charge.job.id, at=at, known=known, taken=relay.taken
            )
            relay.update(news["requests"])
            self.mirror(charge, at, journal.Piece.split(data, news["events"]))
            seen = from_json(Observation, news["seen"])
            if not seen.outcome:
                known = news["seen"]
                self.show(charge, seen)
                await asyncio.sleep(_BREATH_SECONDS)
                continue
            # Until all is home, the job has not ended here.
            status = Status.RUNNING if seen.started else charge.seen.status
            self.show(charge, replace(seen, status=status, outcome=None))
            if not data:
                charge.folder.runner_log.write_text(news["said"], errors="replace")
                return seen.outcome


async def _get(link: Link, ref: str) -> bytes:
    return (await link.call("get", ref=ref))[1]


class HostBackend(ShellBackend):
    settings_class = HostSettings


class SlurmBackend(ShellBackend):
    settings_class = SlurmSettings
    requeues = True


class PbsBackend(ShellBackend):
    settings_class = PbsSettings
