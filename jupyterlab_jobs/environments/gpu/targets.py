"""The GPU that a job's packages are for. A login node has none, and must foresee it."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from jupyterlab_jobs.environments.gpu.builds import framework_of
from jupyterlab_jobs.environments.gpu.devices import GpuModel, visible_gpus, visible_ids
from jupyterlab_jobs.environments.gpu.frameworks import frameworks_of
from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.model.job import Job
from jupyterlab_jobs.model.software import Software
from jupyterlab_jobs.storage.layout import Home, Launch
from jupyterlab_jobs.storage.records import find_record, read_record, write_record

_AMD = re.compile(r"(?<![a-z])mi\d{2,3}|instinct|radeon", re.IGNORECASE)
_BLACKWELL = re.compile(r"(?<![a-z\d])g?b[123]0|rtx.?(50[6-9]0|pro)|blackwell", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    card: GpuModel | None = None  # None: the job has no GPU
    frameworks: Collection[str] = ()  # those that the job computes with
    needs_gpu: bool = False  # It asked for one, and does not just happen to see one.
    is_unforeseen: bool = False  # by the login node


@dataclass(frozen=True)
class _Seen:
    cards: list[GpuModel] = field(default_factory=list)


def find_targets(
    software: Software, launch: Launch, env: Mapping[str, str], *, is_ahead: bool
) -> list[Target]:
    """One on the node that runs the job. Ahead of that, one for each card that it may get."""
    target = Target(None, frameworks_of(software, env), bool(launch.gpus))
    if not (software.pip or any(framework_of(package.name) for package in software.packages)):
        return [target]
    home = Home.at(launch.home)
    job = find_record(Job, home.job(launch.job_id).record) if launch.is_batch else None
    if is_ahead and job:
        expected = [replace(target, card=card) for card in _expected(home, job)]
        return expected if launch.gpus else [target, *expected]
    if not (cards := _cards_here(launch, env)):
        # No driver answers, so it takes what was built ahead. The check that follows says more.
        guesses = (*(_expected(home, job) if job else ()), GpuModel())
        return [replace(target, card=guesses[0]) if launch.gpus else target]
    card = min(cards, key=lambda each: each.capability or 0)
    return [replace(target, card=card, is_unforeseen=bool(job and _remember(home, job, card)))]


def _cards_here(launch: Launch, env: Mapping[str, str]) -> list[GpuModel]:
    if launch.has_guests:  # Ray gives each of the job's tasks its GPUs later.
        return visible_gpus({k: v for k, v in env.items() if k != "CUDA_VISIBLE_DEVICES"})
    if visible_ids(env) or launch.gpus or env.get("SLURM_JOB_GPUS"):
        return visible_gpus(env)
    # Slurm says when it gives GPUs, though a node may show those of other jobs.
    is_given_none = launch.gpus == 0 or (launch.is_batch and "SLURM_JOB_ID" in env)
    return [] if is_given_none else visible_gpus(env)


def _expected(home: Home, job: Job) -> list[GpuModel]:
    """Those that such jobs have had, or else a guess from the request."""
    if seen := _seen(_file(home, job)):
        return seen
    options = (f"{name}={value}" for name, value in job.options.items())
    asked = " ".join((job.resources.gpu_type or "", *options))
    if not (job.resources.gpus or re.search(r"gres=\S*gpu|gpus\S*=", asked)):
        return []
    return [
        GpuModel(
            capability=100 if _BLACKWELL.search(asked) else None, is_amd=bool(_AMD.search(asked))
        )
    ]


def _remember(home: Home, job: Job, card: GpuModel) -> bool:
    """Whether it is news. It replaces the same model with another driver."""
    path = _file(home, job)
    if card in (seen := _seen(path)):
        return False
    with suppress(OSError, StorageError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(path, _Seen([*(each for each in seen if each.name != card.name), card]))
    return True


def _seen(path: Path) -> list[GpuModel]:
    with suppress(OSError, StorageError):
        return read_record(_Seen, path).cards
    return []


def _file(home: Home, job: Job) -> Path:
    """One for the jobs that may get the same nodes."""
    placing = ("partition", "queue", "constraint", "gres", "clusters", "nodelist")
    options = sorted((k, v) for k, v in job.options.items() if k in placing or "gpu" in k)
    kind = ascii((job.backend, bool(job.resources.gpus), job.resources.gpu_type, options))
    return home.root / "cards" / f"{hashlib.sha256(kind.encode()).hexdigest()[:16]}.json"
