"""Queues jobs, starts their runners, and reads how they ended."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass

from jupyterlab_jobs.backends.local import machine
from jupyterlab_jobs.backends.local.queue import Need, Room
from jupyterlab_jobs.backends.local.runner_process import RunnerProcess
from jupyterlab_jobs.backends.protocol import Listener, Observation
from jupyterlab_jobs.model.errors import ServiceError, StorageError
from jupyterlab_jobs.model.job import Job, Outcome, Reason, Resources, Status
from jupyterlab_jobs.model.layout import Home, JobFolder, Launch
from jupyterlab_jobs.model.records import find_record, read_record, write_record
from jupyterlab_jobs.model.settings import BackendSettings
from jupyterlab_jobs.model.spec import Private

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "LOKY_MAX_CPU_COUNT",
)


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


class LocalBackend:
    def __init__(self, settings: BackendSettings, home: Home, listener: Listener) -> None:
        self.settings = settings
        self._home = home
        self._listener = listener
        self._charges: dict[str, _Charge] = {}

    async def offer(self, wanted: Resources, private: Private) -> Resources:
        """Never refuses: a request for more than the machine has gets what there is."""
        return Resources(
            wanted.cpus and min(wanted.cpus, self._cpus),
            wanted.memory and min(wanted.memory, self._memory),
            wanted.gpus and min(wanted.gpus, len(await self._usable_gpus(private))),
        )

    async def launch(self, job: Job) -> None:
        folder = self._home.job(job.id)
        cpus, memory, gpus = (
            job.resources.cpus or 1,
            job.resources.memory or 0,
            job.resources.gpus or 0,
        )
        usable = await self._usable_gpus(read_record(Private, folder.private)) if gpus else []
        charge = self._charges[job.id] = _Charge(job, folder, Need(cpus, memory, gpus, usable))
        if launch := find_record(Launch, folder.launch):
            runner = RunnerProcess(folder, launch, self._listener)
            runner.listen()
            # With neither, the last service died before the runner began, so the job queues again.
            if runner.is_alive() or folder.claim.exists():
                charge.runner = runner
        if not charge.runner and len(usable) < gpus:
            charge.fail(Reason.SETUP_FAILED, "The GPUs that it was granted are no longer there.")

    async def poll(self) -> dict[str, Observation]:
        room = Room(self.settings.cpus or max(2, self._cpus), self._memory)
        for charge in self._charges.values():
            if charge.runner and not charge.outcome:
                self._check(charge, charge.runner)
            if charge.runner and not charge.outcome:
                room.take(charge.need, charge.runner.launch.gpu_ids)
        seen, position = {}, 0
        for job_id, charge in self._charges.items():
            if not charge.runner and not charge.outcome:
                verdict = room.consider(charge.need)
                if verdict.waits_for:
                    position += 1
                    message = f"It waits for free {' and '.join(verdict.waits_for)}."
                    seen[job_id] = Observation(Status.QUEUED, Reason.RESOURCES, message, position)
                    continue
                self._start(charge, verdict.gpu_ids)
            seen[job_id] = self._observe(charge)
        return seen

    async def cancel(self, job_id: str, *, force: bool) -> None:
        charge = self._charges[job_id]
        if charge.runner:
            charge.runner.stop(force=force)
        elif not charge.outcome:
            charge.outcome = Outcome.killed()

    async def release(self, job_id: str) -> None:
        self._charges.pop(job_id).folder.doorbell.unlink(missing_ok=True)

    @property
    def _cpus(self) -> int:
        return self.settings.cpus or machine.cpu_count()

    @property
    def _memory(self) -> int:
        return self.settings.memory or machine.memory_size()

    async def _usable_gpus(self, private: Private) -> list[str]:
        environment = os.environ if private.environment is None else private.environment
        try:
            return await asyncio.to_thread(machine.usable_gpus, self.settings.gpu_ids, environment)
        except subprocess.TimeoutExpired:
            raise ServiceError("nvidia-smi does not answer. Check the GPU driver.") from None

    def _start(self, charge: _Charge, gpu_ids: list[str]) -> None:
        job, env = charge.job, {}
        if job.resources.gpus is not None:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu_ids)
        if job.resources.cpus and job.resources.cpus < machine.cpu_count():
            env |= dict.fromkeys(_THREAD_LIMITS, str(job.resources.cpus))
        launch = Launch(
            job.id,
            job.attempt,
            str(self._home.root),
            job.lineage,
            socket.gethostname(),
            env,
            gpu_ids,
            job.resources.gpus,
        )
        try:
            write_record(charge.folder.launch, launch, sync=True)
            charge.runner = RunnerProcess(charge.folder, launch, self._listener)
            charge.runner.spawn("run")
        except OSError as error:
            charge.fail(Reason.SETUP_FAILED, f"Its runner could not be started: {error}")

    def _check(self, charge: _Charge, runner: RunnerProcess) -> None:
        alive = (
            runner.is_alive()
        )  # first, so that a runner that ends meanwhile is not taken for lost
        with suppress(StorageError):
            charge.outcome = find_record(Outcome, charge.folder.outcome)
        if alive or charge.outcome:
            return
        if not charge.recovering:
            charge.recovering = True
            with suppress(OSError):
                runner.spawn("recover")
                return
        charge.fail(Reason.LOST, f"Its runner left no record. See {charge.folder.runner_log}.")

    def _observe(self, charge: _Charge) -> Observation:
        started = charge.runner.started() if charge.runner else None
        live = Status.RUNNING if started else Status.STARTING
        return Observation(
            charge.outcome.status if charge.outcome else live,
            started_at=started.at if started else None,
            gpu_ids=charge.runner.launch.gpu_ids if charge.runner else [],
            outcome=charge.outcome,
        )
