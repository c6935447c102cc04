"""What a job of several processes needs of its software, checked before it is submitted."""

from __future__ import annotations

import subprocess
from dataclasses import replace
from pathlib import Path

from jupyterlab_jobs.environments.install.installer import names_asked_for
from jupyterlab_jobs.environments.launchers import LAUNCHER_PACKAGES, check_script
from jupyterlab_jobs.model.distributed import WorkerGroup
from jupyterlab_jobs.model.errors import InputError
from jupyterlab_jobs.model.job import ResolvedPlacement
from jupyterlab_jobs.model.software import Software
from jupyterlab_jobs.model.text.units import format_size

_LAUNCHING_PROGRAMS = ("torchrun", "mpirun", "mpiexec", "srun", "horovodrun")
_JAVAS_OWN = 896 << 20


def for_team(
    team: WorkerGroup, software: Software, grant: ResolvedPlacement, program: str = ""
) -> Software:
    """`software` names its interpreter, and is not pinned yet."""
    if (name := Path(program).name) in _LAUNCHING_PROGRAMS:
        raise InputError(
            f"Each of the job's processes would start {name} anew. Give the command that is to "
            "run under it, as in: --workers 2 -- python train.py"
        )
    memory = grant.resources.memory
    if memory and team.executor_memory:
        room = (memory - _JAVAS_OWN) // (team.processes or 1)
        if team.executor_memory > room:
            raise InputError(
                f"A worker has {format_size(memory)}, which leaves {format_size(max(0, room))} "
                "for each executor. Lower --executor-memory, or raise --memory."
            )
    if not (package := LAUNCHER_PACKAGES.get(team.launcher)):
        return software
    is_brought = software.has_base_environment or package in names_asked_for(software)
    # Another machine may have a Spark of its own.
    if not (is_brought or grant.has_own_python or (grant.is_remote and package == "pyspark")):
        script = check_script(team.launcher, software.interpreter)
        done = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=False)
        if done.returncode:
            raise InputError(f"--launcher {team.launcher}: {done.stderr.strip()}")
    return replace(software, imports=sorted({*software.imports, package}))
