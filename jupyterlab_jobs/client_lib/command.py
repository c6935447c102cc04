"""Turns a job's `type` and `script` into a launcher, a command and environment variables."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from jupyterlab_jobs.client_lib.parameters import (
    DEFAULT,
    JobParameters,
    JobType,
    enum_member,
    whole_number,
)
from jupyterlab_jobs.client_lib.paths import JobPaths
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.options.definitions import JobOptions
from jupyterlab_jobs.options.value_types import as_text
from jupyterlab_jobs.python_api.client import warn

_GIB = 1 << 30
_TORCH = (JobType.pytorch, JobType.pytorch2, JobType.torchrun)
_MPI_VARIABLES = {
    f"OMPI_COMM_WORLD_{name}": value
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "SIZE": "1", "LOCAL_SIZE": "1"}.items()
}
_TORCH_VARIABLES = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
    # Any free port: nobody else has to find it, and jobs that share a node do not collide.
    "MASTER_PORT": "0",
}
_EXPORT_MPI_RANKS = (
    "export OMPI_COMM_WORLD_RANK=$RANK OMPI_COMM_WORLD_LOCAL_RANK=$LOCAL_RANK "
    "OMPI_COMM_WORLD_SIZE=$WORLD_SIZE OMPI_COMM_WORLD_LOCAL_SIZE=$LOCAL_WORLD_SIZE"
)
_EXPORT_RETRY_COUNT = "export MLSPACE_JOB_RETRY_COUNT=$((JUPYTERLAB_JOBS_ATTEMPT - 1))"


def worker_options(job: JobParameters, gpus: int) -> JobOptions:
    """Return the options for several processes. One process needs no launcher, and gets none."""
    kind = enum_member(JobType, "type", job.type)
    workers = whole_number("n_workers", job.n_workers, 1)
    if job.processes_per_worker not in (DEFAULT, None):
        processes = whole_number("processes_per_worker", job.processes_per_worker, 1)
    else:
        processes = 1 if kind is JobType.spark else gpus or 1
    is_elastic = kind is JobType.pytorch_elastic
    unused = {
        "elastic_min_workers": job.elastic_min_workers != DEFAULT and not is_elastic,
        "elastic_max_workers": job.elastic_max_workers != DEFAULT and not is_elastic,
        "elastic_max_restarts": job.elastic_max_restarts != 5 and not is_elastic,
        "pytorch_use_env": job.pytorch_use_env and kind not in _TORCH,
        "spark_executor_memory": job.spark_executor_memory and kind is not JobType.spark,
    }
    for name in filter(unused.get, unused):
        warn(f'{name} has no effect with type="{kind}".')
    size: JobOptions = {"workers": workers, "processes_per_worker": processes}
    if kind is JobType.spark:
        return {**size, "launcher": "spark", "executor_memory": _executor_memory(job)}
    if is_elastic:
        return {**size, **_elastic(job, workers)}
    if workers * processes == 1:
        return {}
    return {**size, "launcher": "torchrun" if kind in _TORCH else "mpi"}


def _elastic(job: JobParameters, workers: int) -> JobOptions:
    if workers < 2:
        raise InputError('type="pytorch_elastic" needs n_workers=2 or more.')
    if job.elastic_max_workers not in (DEFAULT, workers):
        raise InputError(f"elastic_max_workers must equal n_workers, which is {workers}.")
    least = 1 if job.elastic_min_workers == DEFAULT else job.elastic_min_workers
    if (least := whole_number("elastic_min_workers", least, 1)) > workers:
        raise InputError(f"elastic_min_workers must be at most n_workers, which is {workers}.")
    restarts = whole_number("elastic_max_restarts", job.elastic_max_restarts, 0)
    return {"launcher": "elastic", "min_workers": least, "max_restarts": restarts}


def _executor_memory(job: JobParameters) -> int | None:
    if job.spark_executor_memory is None:
        return None
    if job.spark_executor_memory < 0.5:
        raise InputError("spark_executor_memory must be at least 0.5 GB, as Spark demands.")
    return int(job.spark_executor_memory * _GIB)


def job_variables(job: JobParameters, workers: JobOptions) -> dict[str, str]:
    """Return the job's variables. A single process also gets those that a launcher would set."""
    given = _texts("env_variables", job.env_variables)
    if workers:
        return given
    return _MPI_VARIABLES | (_TORCH_VARIABLES if job.type in _TORCH else {}) | given


def job_command(job: JobParameters, paths: JobPaths, workers: JobOptions) -> list[str]:
    script = as_text("script", job.script)
    if not script.strip():
        raise InputError("script is empty. Give the path of a Python file.")
    flags = [f"--{key}={paths.value(text)}" for key, text in _texts("flags", job.flags).items()]
    steps = [_EXPORT_RETRY_COUNT]
    if workers.get("launcher") in ("torchrun", "elastic"):
        steps.append(_EXPORT_MPI_RANKS)
    if paths.checkpoints:
        steps.append(f"mkdir -p {shlex.quote(paths.checkpoints)}")
    if job.type == JobType.binary:
        line = " ".join((paths.line(script).rstrip(), *map(shlex.quote, flags)))
        start, words = 'exec "$(command -v bash || echo sh)" -c "$1"', [line, *_inner_scripts(line)]
    else:
        path = paths.script(script)
        program = "spark-submit" if job.type == JobType.spark else sys.executable
        start = f'p=$1 s=$2 && shift 2 && exec "$p" "$s" {_local_rank(job, path)} "$@"'
        words = [program, path, *flags]
    return ["/bin/sh", "-c", " && ".join((*steps, start)), "sh", *words]


def _inner_scripts(line: str) -> list[str]:
    """Return the scripts of `bash -c '...'`. As separate arguments, their files are found."""
    with suppress(ValueError):
        return [word for flag, word in pairwise(shlex.split(line)) if flag in ("-c", "-lc")]
    return []


def _local_rank(job: JobParameters, script: str) -> str:
    if job.type not in (JobType.pytorch, JobType.pytorch2) or job.pytorch_use_env:
        return ""
    # PyTorch 2 changed the spelling. A script that knows only one of them gets that one.
    spellings = ["--local_rank", "--local-rank"][:: 1 if job.type == JobType.pytorch else -1]
    source = b""
    with suppress(OSError):
        source = Path(script).read_bytes()
    spelling = next((each for each in spellings if each.encode() in source), spellings[0])
    return f'"{spelling}=$LOCAL_RANK"'


def _texts(name: str, given: Mapping[str, Any] | None) -> dict[str, str]:
    if not isinstance(given or {}, Mapping):
        raise InputError(f"{name} takes a dict, not {type(given).__name__}.")
    return {
        key: _unquoted(as_text(f"{name}[{key!r}]", value)) for key, value in (given or {}).items()
    }


def _unquoted(text: str) -> str:
    """Remove the quotes that ML Space code puts around a value, which there goes to a shell."""
    with suppress(ValueError):
        if text[:1] in ("'", '"') and text[-1] == text[0] and len(words := shlex.split(text)) == 1:
            return words[0]
    return text
