"""A submission's first record, with all that its user should know from the start."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from jupyterlab_jobs.backends import Backend
from jupyterlab_jobs.model.job import Job, ResolvedPlacement, Status, StatusChange, now
from jupyterlab_jobs.model.spec import JobSpec
from jupyterlab_jobs.model.sweep import TrialCounts
from jupyterlab_jobs.util.disk import folder_id

_KEEP_IT_RUNNING = (
    "The service starts this job, so this machine must be on and awake at that time. "
    "If the service is stopped, `jupyter jobs service start` brings it back."
)


def first_record(
    job_id: str,
    spec: JobSpec,
    grant: ResolvedPlacement,
    backend: Backend[Any],
    *,
    parent: Job | None,
    after: list[Job],
) -> Job:
    created, notices = now(), list(grant.notices)
    if parent and parent.started_at and parent.backend != grant.backend:
        also = ", as does any file of its own that looks secret" * grant.is_remote
        notices.append(f"What is in $JUPYTERLAB_JOBS_CHECKPOINTS stays on {parent.backend}{also}.")
    count = len(spec.sweep.points) if spec.sweep else 0
    defers = backend.defers and not spec.sweep
    awaited = {job.backend for job in after if not job.status.ended}
    if (spec.start_at or awaited) and not (defers and awaited <= {grant.backend}):
        notices.append(_KEEP_IT_RUNNING)
    if unseen := [job.id for job in after if not job.pulled]:
        notices.append(
            f"It gets its files and variables as they are now, without the results of {unseen[0]}. "
            "To pass data on, use --mount or s3:// in both jobs."
        )
    if spec.stall and spec.stall.action == "notify" and grant.is_remote:
        notices.append("A stall is noted in the log. To hear of it, the service must be running.")
    if spec.max_attempts > 1 and grant.is_remote and not backend.requeues:
        notices.append("Errors are retried on the node. A lost job is retried by the service.")
    if spec.sweep and spec.sweep.max_parallel and grant.is_remote:
        notices.append("The service starts each later trial, so this machine must stay awake.")
    inherited_id = parent.folder_id if parent and parent.folder == spec.folder else ""
    return Job(
        id=job_id,
        name=spec.name,
        desc=spec.desc,
        kind="cell" if spec.cell else "lab" if spec.serves else "command",
        folder=spec.folder,
        folder_id=inherited_id or folder_id(Path(spec.folder)),
        notebook=spec.notebook,
        detached=spec.detached or parent is not None,
        **placed(spec, grant),
        trials=TrialCounts(count, unsent=count) if count else None,
        trial=parent.trial if parent else None,
        notices=notices,
        max_attempts=spec.max_attempts,
        start_at=spec.start_at,
        after=[job.id for job in after],
        parent=parent.id if parent else None,
        lineage=parent.lineage if parent else job_id,
        created_at=created,
        history=[StatusChange(Status.QUEUED, created)],
    )


def placed(spec: JobSpec, grant: ResolvedPlacement) -> dict[str, Any]:
    """The fields of a record that say where it runs."""
    names = ("backend", "is_remote", "instance", "price_per_hour", "resources", "options")
    team = spec.team and spec.team.with_default_processes(grant.resources.gpus)
    return {**{name: getattr(grant, name) for name in (*names, "fallbacks")}, "team": team}
