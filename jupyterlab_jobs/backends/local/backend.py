"""Queues jobs, starts their runners, and reads how they ended."""

from __future__ import annotations

import asyncio
import os
import shutil
import subprocess
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from jupyterlab_jobs.backends.checks import folder_check
from jupyterlab_jobs.backends.local.machine import Machine, MachineSettings, limits
from jupyterlab_jobs.backends.local.queue import Need, Room
from jupyterlab_jobs.backends.local.runner_process import RunnerProcess
from jupyterlab_jobs.backends.local.starter import Starter, Warmth
from jupyterlab_jobs.backends.protocol import Backend, Listener, Observation, Request
from jupyterlab_jobs.environments.launchers import check_script
from jupyterlab_jobs.model.backends import Check, Node
from jupyterlab_jobs.model.errors import InputError, StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Resources, Status
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.model.text.units import describe_resources
from jupyterlab_jobs.storage.layout import Home, JobFolder, Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record
from jupyterlab_jobs.util.host import host_id

_LEAST_FREE_BYTES = 1 << 20
# Further back a job has no number, or each start would change the whole queue.
_MOST_PLACES = 50
_FAR_BACK = Observation(Status.QUEUED, Reason.RESOURCES, "It waits for free CPUs.")


@dataclass
class _Charge:
    job: Job
    folder: JobFolder
    need: Need
    runner: RunnerProcess | None = None
    recovering: bool = False
    outcome: Outcome | None = None

    def fail(self, reason: Reason, message: str) -> None:
        self.outcome = Outcome.failed(reason, message)


class LocalBackend(Backend[MachineSettings]):
    settings_class = MachineSettings
    is_remote = False
    runs_teams = reaches_ports = True

    def __init__(self, settings: MachineSettings, home: Home, listener: Listener) -> None:
        super().__init__(settings, home, listener)
        self._charges: dict[str, _Charge] = {}
        self._starter = Starter(home.root)

    async def offer(self, request: Request, private: Private) -> Resources:
        """A request for more than the machine has gets what there is."""
        request.check_options(self.settings.name)
        return await asyncio.to_thread(self._offer, request, _environment(private))

    async def launch(self, job: Job) -> None:
        folder = self.home.job(job.id)
        environment = _environment(read_record(Private, folder.private))
        need = await asyncio.to_thread(self._machine.need, job.resources, environment, job.workers)
        charge = self._charges[job.id] = _Charge(job, folder, need)
        if launch := find_record(Launch, folder.launch):
            runner = RunnerProcess(folder, launch, self.listener)
            runner.listen()
            # With neither, the last service died before the runner began, so the job queues again.
            if runner.is_alive() or folder.claim.exists():
                charge.runner = runner
        if not charge.runner and len(need.usable_gpus) < need.gpus:
            charge.fail(Reason.SETUP_FAILED, "The GPUs that it was granted are no longer there.")

    async def poll(self) -> dict[str, Observation]:
        room = self._machine.room()
        for charge in self._charges.values():
            if charge.runner and not charge.outcome:
                self._check(charge, charge.runner)
            if charge.runner and not charge.outcome:
                room.take(charge.need, charge.runner.launch.gpu_ids)
        seen, position = {}, 0
        for job_id, charge in self._charges.items():
            if charge.runner or charge.outcome:
                seen[job_id] = self._observe(charge)
            elif position >= _MOST_PLACES and room.is_full:
                seen[job_id] = _FAR_BACK
            elif waits := self._start_if_free(charge, room):
                position += 1
                seen[job_id] = Observation(Status.QUEUED, Reason.RESOURCES, waits, position)
            else:
                seen[job_id] = self._observe(charge)
        return seen

    async def cancel(self, job_id: str, *, force: bool) -> None:
        charge = self._charges[job_id]
        if charge.runner:
            charge.runner.stop(force=force)
        elif not charge.outcome:
            charge.outcome = Outcome.killed()

    async def release(self, job_id: str) -> None:
        self._charges.pop(job_id).folder.notify_pipe.unlink(missing_ok=True)

    async def nodes(self) -> list[Node]:
        running = [charge.need for charge in self._charges.values() if charge.runner]
        return [await asyncio.to_thread(self._machine.node, running)]

    async def check(self, private: Private) -> AsyncIterator[Check]:
        yield folder_check(self.home.root)
        total = (await self.nodes())[0].total
        yield Check("Machine", passed=True, detail=", ".join(describe_resources(total).values()))

    @property
    def _machine(self) -> Machine:
        return Machine(self.settings)

    def _offer(self, request: Request, environment: Mapping[str, str]) -> Resources:
        wanted, team, machine = request.resources, request.team, self._machine
        if team and wanted.gpus is None and team.launcher != "spark":
            # Each worker gets its share of the GPUs that a job of one process would see.
            wanted = replace(
                wanted, gpus=len(machine.usable_gpus(environment)) // team.workers or None
            )
        whole = machine.at_most(wanted.times(request.workers), environment, self.home.root)
        given = whole.shared_by(request.workers)
        machine.check_team(team, given.gpus)
        if team and not request.brings_software:
            script = ["sh", "-c", check_script(team.launcher, None)]
            done = subprocess.run(
                script, env=environment, capture_output=True, text=True, check=False
            )
            if done.returncode:
                raise InputError(f"--launcher {team.launcher}: {done.stderr.strip()}")
        return replace(given, cpus=wanted.cpus and max(1, given.cpus or 0))

    def _start_if_free(self, charge: _Charge, room: Room) -> str | None:
        """Why it waits, if it does."""
        if (verdict := room.consider(charge.need)).waits_for:
            return verdict.message
        if shutil.disk_usage(self.home.root).free < _LEAST_FREE_BYTES:
            return f"It waits for room on the disk of {self.home.root}."
        self._start(charge, verdict.gpu_ids)
        return None

    def _start(self, charge: _Charge, gpu_ids: list[str]) -> None:
        job, folder = charge.job, charge.folder
        launch = Launch(
            job.id,
            job.attempt,
            str(self.home.root),
            job.lineage,
            host_id(),
            limits(job.resources, gpu_ids),
            gpu_ids,
            job.resources.gpus,
            job.resources.cpus,
            job.resources.memory,
            earlier=job.attempts,
            seconds_used=job.usage.seconds,
        )
        try:
            write_record(charge.folder.launch, launch, sync=True)
            charge.runner = RunnerProcess(charge.folder, launch, self.listener)
            spec, private = read_record(JobSpec, folder.spec), read_record(Private, folder.private)
            charge.runner.spawn(self._starter, "run", Warmth.of(spec, private, launch))
        except (OSError, StorageError, ValueError) as error:
            charge.fail(Reason.SETUP_FAILED, f"Its runner could not be started: {error}")

    def _check(self, charge: _Charge, runner: RunnerProcess) -> None:
        # First, so that a runner that ends meanwhile is not taken for lost.
        alive = runner.is_alive()
        with suppress(StorageError):
            charge.outcome = find_record(Outcome, charge.folder.outcome)
        if alive or charge.outcome:
            return
        if not charge.recovering:
            charge.recovering = True
            with suppress(OSError):
                runner.recover(self._starter)
                return
        charge.fail(Reason.LOST, f"Its runner left no record. See {charge.folder.runner_log}.")

    def _observe(self, charge: _Charge) -> Observation:
        started = charge.runner.started() if charge.runner else None
        if charge.outcome:
            return Observation(charge.outcome.status, started=started, outcome=charge.outcome)
        return Observation.under_way(charge.folder, started)


def _environment(private: Private) -> Mapping[str, str]:
    return os.environ if private.environment is None else private.environment
