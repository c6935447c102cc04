"""The command of a job with one process, and the variables that its launcher would have set."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jupyterlab_jobs.api.keywords import plain
from jupyterlab_jobs.api.notices import warn
from jupyterlab_jobs.client_lib.names import JobType, member, whole
from jupyterlab_jobs.client_lib.places import Places
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import Resources

if TYPE_CHECKING:
    from jupyterlab_jobs.client_lib.job import Job

DEFAULT = "default"
_MIB = 1 << 20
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
_COUNT_RETRIES = "export MLSPACE_JOB_RETRY_COUNT=$((JUPYTERLAB_JOBS_ATTEMPT - 1))"


def check_workers(job: Job, gpus: int) -> None:
    kind, workers = member(JobType, "type", job.type), whole("n_workers", job.n_workers, 1)
    if kind is JobType.pytorch_elastic:
        raise InputError(
            'type="pytorch_elastic" needs several workers, and a job here has one. '
            'Use type="pytorch2" with n_workers=1, and max_retry to recover from failures.'
        )
    if workers > 1:
        raise InputError(f"n_workers={workers}: a job here has one worker. Set n_workers=1.")
    if job.processes_per_worker not in (DEFAULT, None):
        processes, why = whole("processes_per_worker", job.processes_per_worker, 1), ""
    else:
        processes, why = 1 if kind is JobType.spark else gpus, ", one for each GPU"
    if processes > 1:
        raise InputError(
            f"processes_per_worker is {processes}{why}, and a job here has one process. Set "
            'processes_per_worker=1. With type="binary", that process may be torchrun or mpirun.'
        )
    unused = {
        "elastic_min_workers": job.elastic_min_workers != DEFAULT,
        "elastic_max_workers": job.elastic_max_workers != DEFAULT,
        "elastic_max_restarts": job.elastic_max_restarts != 5,
        "pytorch_use_env": job.pytorch_use_env and kind not in _TORCH,
        "spark_executor_memory": job.spark_executor_memory and kind is not JobType.spark,
    }
    for name in filter(unused.get, unused):
        warn(f'{name} has no effect with type="{kind}".')


def variables(job: Job) -> dict[str, str]:
    given = _texts("env_variables", job.env_variables)
    if job.type == JobType.spark:
        return given
    return _MPI_VARIABLES | (_TORCH_VARIABLES if job.type in _TORCH else {}) | given


def command(job: Job, places: Places, resources: Resources) -> list[str]:
    script = plain("script", job.script)
    if not script.strip():
        raise InputError("script is empty. Give the path of a Python file.")
    flags = [f"--{key}={places.value(text)}" for key, text in _texts("flags", job.flags).items()]
    steps = [_COUNT_RETRIES]
    if places.checkpoints:
        steps.append(f"mkdir -p {shlex.quote(places.checkpoints)}")
    if job.type == JobType.binary:
        line = " ".join((places.line(script).rstrip(), *map(shlex.quote, flags)))
        start, words = 'exec "$(command -v bash || echo sh)" -c "$1"', [line, *_inner(line)]
    else:
        path = places.script(script)
        program = _spark(job, resources) if job.type == JobType.spark else [sys.executable]
        start, words = 'exec "$@"', [*program, path, *_local_rank(job, path), *flags]
    return ["/bin/sh", "-c", " && ".join((*steps, start)), "sh", *words]


def _inner(line: str) -> list[str]:
    """The scripts of `bash -c '...'`. As arguments of their own, they have their files found."""
    with suppress(ValueError):
        return [word for flag, word in pairwise(shlex.split(line)) if flag in ("-c", "-lc")]
    return []


def _local_rank(job: Job, script: str) -> list[str]:
    if job.type not in (JobType.pytorch, JobType.pytorch2) or job.pytorch_use_env:
        return []
    # PyTorch 2 changed the spelling. A script that knows only one of them gets that one.
    spellings = ["--local_rank", "--local-rank"][:: 1 if job.type == JobType.pytorch else -1]
    source = b""
    with suppress(OSError):
        source = Path(script).read_bytes()
    return [f"{next((each for each in spellings if each.encode() in source), spellings[0])}=0"]


def _spark(job: Job, resources: Resources) -> list[str]:
    """On one machine Spark's driver is its executor too."""
    room = resources.memory and resources.memory // _MIB - 512
    if job.spark_executor_memory is None:
        memory = room and room / 1.2
    else:
        memory = job.spark_executor_memory * 1024
        if memory <= 0 or (room and memory >= room - 384):
            limit = f" and under {(room - 384) / 1024:.2f}" if room else ""
            raise InputError(f"spark_executor_memory must be above 0{limit} GB on this instance.")
    sized = [f"--driver-memory={memory:.0f}m"] if memory else []
    return ["spark-submit", f"--master=local[{resources.cpus or '*'}]", *sized]


def _texts(name: str, given: Mapping[str, Any] | None) -> dict[str, str]:
    if not isinstance(given or {}, Mapping):
        raise InputError(f"{name} takes a dict, not {type(given).__name__}.")
    return {
        key: _unquoted(plain(f"{name}[{key!r}]", value)) for key, value in (given or {}).items()
    }


def _unquoted(text: str) -> str:
    """ML Space hands values to a shell, so one with spaces comes in quotes of its own."""
    with suppress(ValueError):
        if text[:1] in ("'", '"') and text[-1] == text[0] and len(words := shlex.split(text)) == 1:
            return words[0]
    return text
