"""The interface of Cloud.ru ML Space's `client_lib`, for jobs on any backend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jupyterlab_jobs.client_lib.actions import get_job_status, job_status, jobs, kill, logs
from jupyterlab_jobs.client_lib.job import ImageBuildJob, Job
from jupyterlab_jobs.client_lib.parameters import (
    ClusterType,
    JobHealthAction,
    JobHealthParams,
    JobHealthSubAction,
    JobSharedMemorySizeClass,
    PriorityClass,
    RegionMT,
)
from jupyterlab_jobs.client_lib.regions import get_available_resources_count, get_instance_types

__all__ = [
    "ClusterType",
    "ImageBuildJob",
    "Job",
    "JobHealthAction",
    "JobHealthParams",
    "JobHealthSubAction",
    "JobSharedMemorySizeClass",
    "PriorityClass",
    "RegionMT",
    "get_available_resources_count",
    "get_instance_types",
    "get_job_status",
    "job_status",
    "jobs",
    "kill",
    "logs",
]

if not TYPE_CHECKING:  # A type checker would take any name for valid.

    def __getattr__(name: str) -> None:
        raise AttributeError(
            f"This client_lib has no {name}. It covers training jobs: {', '.join(__all__)}."
        )
