"""Sees a job through on a Ray cluster."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from functools import partial

from jupyterlab_jobs.backends.protocol import Listener, Observation, Request
from jupyterlab_jobs.backends.ray import erasing
from jupyterlab_jobs.backends.ray.api import Api, RayJob
from jupyterlab_jobs.backends.ray.demands import demands, resource_keys
from jupyterlab_jobs.backends.ray.errands import Errands
from jupyterlab_jobs.backends.ray.following import Follower
from jupyterlab_jobs.backends.ray.frames import MOST_IN_LOG
from jupyterlab_jobs.backends.ray.sending import Sender, new_submission_id
from jupyterlab_jobs.backends.ray.settings import RaySettings
from jupyterlab_jobs.backends.ray.spreading import has_ray_code, with_the_clusters_ray
from jupyterlab_jobs.backends.ray.verdicts import gave_up_waiting, judged
from jupyterlab_jobs.backends.remote.base import Charge, RemoteBackend
from jupyterlab_jobs.backends.remote.frames import End
from jupyterlab_jobs.backends.remote.receiving import Receiver, stored_frames
from jupyterlab_jobs.backends.remote.store import using_store
from jupyterlab_jobs.backends.remote.wire import Order, Remains
from jupyterlab_jobs.model.backends import Check, Node
from jupyterlab_jobs.model.errors import InputError, JobsError, StorageError, UnreachableError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Status
from jupyterlab_jobs.model.spec import Private
from jupyterlab_jobs.model.text.units import format_count, format_size
from jupyterlab_jobs.storage.layout import Home, JobFolder
from jupyterlab_jobs.storage.records import find_record, read_record, write_record

_STARTING_SECONDS = 5


@dataclass(frozen=True)
class _Ticket:
    submission_id: str
    node_ip: str | None = None  # if its results may be left there


class _StoppedInQueueError(Exception):
    """Ray goes on calling such a job pending, and ends it when its turn comes."""


class RayBackend(RemoteBackend[RaySettings]):
    settings_class = RaySettings
    runs_teams = True
    discard_seconds = 0  # It takes a job on each node, so those of many deletions go together.

    def __init__(self, settings: RaySettings, home: Home, listener: Listener) -> None:
        super().__init__(settings, home, listener)
        self._api = Api(settings, lambda: self.environment, self.answered)
        self._follower = Follower(self._api)
        self._salt = home.service / f"salt-{self.key}"
        self._errands = Errands(self._api, self._follower, self._sender)

    def reconfigure(self, settings: RaySettings) -> None:
        self.settings = self._api.settings = settings

    async def vet(self, request: Request) -> None:
        wanted = demands(request)
        nodes = [node["resources_total"] for node in (await self._api.node_resources()).values()]
        fitting = sum(all(has.get(name, 0) >= wanted[name] for name in wanted) for has in nodes)
        if not (self.settings.autoscaling or fitting >= request.workers):
            words = (
                f"{format_size(n) if k == 'memory' else f'{n:g}'} {k}" for k, n in wanted.items()
            )
            raise InputError(
                f"{request.too_few(self.settings.name, fitting, ', '.join(words))} "
                "If the cluster adds nodes on demand, set `autoscaling: true`."
            )

    async def nodes(self) -> list[Node]:
        return await self._api.nodes()

    async def check(self, private: Private) -> AsyncIterator[Check]:
        self.use_environment_of(private)
        yield Check("Connection", passed=True, detail=f"Ray {await self._api.version()}")
        yield Check("Nodes", passed=True, detail=format_count(len(await self.nodes()), "node"))
        try:
            await asyncio.to_thread(self._try_store)
            limit = f"none, so only results up to {format_size(MOST_IN_LOG)} return"
            yield Check("Store", passed=True, detail=self.settings.store or limit)
        except JobsError as error:
            yield Check("Store", passed=False, detail=str(error))

    async def close(self) -> None:
        await super().close()
        await self._errands.close()
        await self._api.close()

    async def see_through(self, charge: Charge) -> Outcome:
        while True:
            ticket = find_record(_Ticket, charge.folder.launch)
            is_new = not (ticket and await self._got_through(charge, ticket))
            if is_new and charge.stop:
                return Outcome.killed()
            if is_new or not ticket:
                ticket = await self._submit(charge, ticket)
            charge.folder.accepted.touch()
            try:
                if outcome := await self._follow(charge, ticket.submission_id, is_new=is_new):
                    return outcome
            except _StoppedInQueueError:
                return Outcome.killed()
            self._errands.delete_when_ended(ticket.submission_id)
            charge.folder.accepted.unlink()
            write_record(charge.folder.launch, _Ticket(new_submission_id(charge.job.id)), sync=True)

    async def tidy(self, charge: Charge) -> None:
        submission_id = read_record(_Ticket, charge.folder.launch).submission_id
        node_ip = (await self._api.job(submission_id)).node_ip
        self.note_traces(charge.folder, nodes=[node_ip] if node_ip else [])
        self._errands.delete_when_ended(submission_id)
        await asyncio.to_thread(self._clear_store, charge.job.id)

    async def fetch_held(self, job: Job, private: Private) -> None:
        self.use_environment_of(private)
        if not self.settings.store:
            raise StorageError(f"Job {job.id}: {job.message}")
        node_ip = read_record(_Ticket, self.home.job(job.id).launch).node_ip
        receiver = Receiver(self.store, lambda _: None, lambda *_: None)
        # A fetch that was cut short may have moved them to the store already.
        end = await self._from_store(job, receiver) or await self._fetch(job, node_ip, receiver)
        if not end:
            raise StorageError(f"The results of job {job.id} are no longer on its node, {node_ip}.")
        if end.outcome.results_held:
            raise StorageError(f"Job {job.id}: {end.outcome.message}")
        await asyncio.to_thread(self.store.sync, [job.results or ""])
        await asyncio.to_thread(self._clear_store, job.id)

    def traces(self, folder: JobFolder) -> dict[str, list[str]]:
        names = super().traces(folder)
        if ticket := find_record(_Ticket, folder.launch):
            names["submission"] = [ticket.submission_id]
            names["nodes"] = sorted({*names.get("nodes", ()), *filter(None, [ticket.node_ip])})
        return names

    async def erase(self, deleted: list[Remains]) -> list[str]:
        # Ray does not notice that an unpacked package has been emptied, so none is used again.
        self._salt.write_text(os.urandom(8).hex())
        roots = [ref for charge in self._charges.values() for ref in charge.spec.refs]
        in_use = await asyncio.to_thread(self.store.names_needed_by, roots)
        return await erasing.erase(self._api, self._errands, self.environment, deleted, in_use)

    def _sender(self) -> Sender:
        if not self._salt.exists():
            self._salt.write_text(os.urandom(8).hex())
        return Sender(self._api, self.store, self.environment, self._salt.read_text())

    async def _got_through(self, charge: Charge, ticket: _Ticket) -> bool:
        if charge.folder.accepted.exists():
            return True
        return (await self._api.job(ticket.submission_id)).status != "UNKNOWN"

    async def _submit(self, charge: Charge, ticket: _Ticket | None) -> _Ticket:
        job, sender = charge.job, self._sender()
        if has_guests := has_ray_code(charge.spec, self.settings.site):
            charge.spec = with_the_clusters_ray(charge.spec, await self._api.version())
        cargo = await self.pack(charge, "", f"linux-{self.settings.architecture}")
        launch = replace(cargo.launch, has_guests=has_guests)
        brief = replace(
            sender.brief(job.id, job.lineage),
            order=Order(job, charge.spec, cargo.private, launch),
            targets=await sender.targets(job.id),
            may_vanish=self.settings.autoscaling,
        )
        count = self.progress(charge, "Sending", sum(cargo.sizes.values()))
        brief, packages = await sender.inputs(brief, cargo.sizes, count)
        is_spread = has_guests or job.workers > 1
        self.note_traces(charge.folder, packages=packages, nodes=[erasing.ANY_NODE] * is_spread)
        body = await sender.submission("run", brief, packages)
        if job.workers == 1:  # Several take theirs together, in a placement group.
            body |= resource_keys(demands(Request(job.resources, job.options)))
        ticket = ticket or _Ticket(new_submission_id(job.id))
        write_record(charge.folder.launch, ticket, sync=True)
        await self.hand_over(charge, self._api.submit(ticket.submission_id, body))
        self.show(charge, Observation(Status.QUEUED, engine_id=ticket.submission_id))
        return ticket

    async def _follow(self, charge: Charge, submission_id: str, *, is_new: bool) -> Outcome | None:
        """None if Ray gave up waiting for room, and the job must be submitted again."""
        began = time.monotonic()

        def on_status(status: RayJob) -> None:
            if status.status == "PENDING" and charge.stop:
                raise _StoppedInQueueError
            is_waiting = status.status == "PENDING" and not charge.seen.started
            if is_waiting and time.monotonic() - began > _STARTING_SECONDS:
                message = "It waits for a node with free resources."
                self.show(charge, Observation(Status.QUEUED, Reason.RESOURCES, message))

        def on_seen(seen: Observation) -> None:
            self.show(charge, replace(seen, engine_id=submission_id))

        if charge.stop:
            await self._stop(charge, submission_id)
        receiver = Receiver(self.store, on_seen, partial(self.mirror, charge))
        is_small = is_new or (charge.stop and not charge.folder.output.exists())
        end = await receiver.take(
            self._follower.frames(submission_id, on_status, is_new=bool(is_small))
        )
        if end and end.is_in_store:
            end = await self._from_store(charge.job, receiver)
        if end and not (end.outcome.results_held or end.outcome.is_lost_or_signalled):
            return self._ended(charge, end.outcome, end)
        status = await self._follower.when_ended(submission_id)
        if gave_up_waiting(status) and not (end or charge.stop):
            return None
        end = end or await self._salvage(charge.job, status, receiver)
        if end:
            write_record(charge.folder.launch, _Ticket(submission_id, status.node_ip), sync=True)
        return self._ended(
            charge, judged(status, end, has_started=charge.folder.output.exists()), end
        )

    def _ended(self, charge: Charge, outcome: Outcome, end: End | None) -> Outcome:
        charge.folder.runner_log.write_text(end.last_words if end else "", errors="replace")
        is_cut_short = not outcome.results or outcome.is_lost_or_signalled
        if charge.stop and (is_cut_short or outcome.reason is Reason.KILLED):
            message = outcome.message if outcome.results_held else Outcome.killed().message
            return outcome.with_cause(Reason.KILLED, message)
        return outcome

    async def _stop(self, charge: Charge, submission_id: str) -> None:
        await self._api.stop(submission_id)
        status = await self._api.job(submission_id)
        if status.status == "PENDING":
            raise _StoppedInQueueError
        if charge.stop and charge.stop.force and not status.ended:
            await self._errands.force(charge.job, status.node_ip)

    async def _salvage(self, job: Job, status: RayJob, receiver: Receiver) -> End | None:
        """For a job whose log has no end, since its relay or its node is gone."""
        if end := await self._from_store(job, receiver):
            return end
        if status.status == "SUCCEEDED" and await self._api.is_alive(status.node_ip):
            raise UnreachableError(f"{self.settings.name} does not give the job's whole log.")
        return await self._fetch(job, status.node_ip, receiver)

    async def _fetch(self, job: Job, node_ip: str | None, receiver: Receiver) -> End | None:
        end = await self._errands.fetch(job, node_ip, receiver)
        return await self._from_store(job, receiver) if end and end.is_in_store else end

    async def _from_store(self, job: Job, receiver: Receiver) -> End | None:
        if not self.settings.store:
            return None
        return await receiver.take(
            stored_frames(self.settings.store, self.environment, job.id, job.id)
        )

    def _clear_store(self, name: str) -> None:
        if self.settings.store:
            with using_store(self.settings.store, self.environment) as store:
                store.remove(name)

    def _try_store(self) -> None:
        if self.settings.store:
            with using_store(self.settings.store, self.environment) as store:
                store.put("doctor/probe", b"")
                store.remove("doctor")
