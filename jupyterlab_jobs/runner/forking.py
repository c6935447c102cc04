"""Makes a cell's process by forking a runner that has the cell's imports done."""

from __future__ import annotations

import ctypes
import gc
import io
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from jupyterlab_jobs.model.readings import METRICS_VARIABLE
from jupyterlab_jobs.model.variables import JOB_ID

# No library reads these as it is imported.
_OF_EACH_JOB = (
    JOB_ID,
    METRICS_VARIABLE,
    "JUPYTERLAB_JOBS_ATTEMPT",
    "JUPYTERLAB_JOBS_CHECKPOINTS",
    "PWD",
)
_warmed_with: dict[str, str] = {}


class BecomeCell(BaseException):
    """Unwinds the runner's stack in the child that is to be the cell's process."""

    def __init__(
        self, command: list[str], cwd: Path, env: Mapping[str, str], pipes: list[int]
    ) -> None:
        self.plan = (command[-1], cwd, env, pipes)


@dataclass
class Forked:
    """As much of a `Popen` as a runner uses."""

    pid: int
    stdout: io.FileIO
    stderr: io.FileIO
    returncode: int | None = None


def allow(environment: Mapping[str, str]) -> None:
    """This process has imported what a cell needs, and was born with these variables."""
    _warmed_with.update(_lasting(environment))


def fork_cell(command: list[str], cwd: Path, env: Mapping[str, str]) -> Forked | None:
    """None unless this process is what that command would start."""
    if command[0] != sys.executable or _lasting(env) != _warmed_with:
        return None
    (out, their_out), (err, their_err) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        raise BecomeCell(command, cwd, env, [their_out, their_err])
    os.close(their_out)
    os.close(their_err)
    return Forked(pid, io.FileIO(out), io.FileIO(err))


def run_cell(scratch: str, cwd: Path, env: Mapping[str, str], pipes: list[int]) -> None:
    """In the forked child, once nothing of the runner is in use."""
    os.setpgid(0, 0)
    _mark_as(env[JOB_ID])
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect()  # Later, the runner's objects would close descriptors that are the cell's by then.
    for descriptor, pipe in enumerate(pipes, 1):
        os.dup2(pipe, descriptor)
    for name in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(OSError):
            if int(name) > 2:
                os.close(int(name))
    # The old ones remember that they wrote to a file.
    sys.stdout = sys.__stdout__ = _unbuffered(1)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _unbuffered(2)  # type: ignore[misc]
    os.environ.update({name: env[name] for name in _OF_EACH_JOB})
    os.chdir(cwd)
    _draw_new_seeds()
    import_module("jupyterlab_jobs.runner.cell.worker").main(scratch)


def _lasting(env: Mapping[str, str]) -> dict[str, str]:
    # Python sets LC_CTYPE for itself where the locale is C.
    return {k: v for k, v in env.items() if k not in (*_OF_EACH_JOB, "LC_CTYPE")}


def _mark_as(job_id: str) -> None:
    """/proc shows only the variables that a process was born with, so the id is written there."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    if len(os.environ.get(JOB_ID, "")) == len(job_id):
        ctypes.memmove(getenv(JOB_ID.encode()), job_id.encode(), len(job_id))


def _unbuffered(descriptor: int) -> Any:
    raw = io.FileIO(descriptor, "w", closefd=False)
    raw.name = ("<stdout>", "<stderr>")[descriptor - 1]
    return io.TextIOWrapper(raw, write_through=True)


def _draw_new_seeds() -> None:
    """Or every job would draw the same numbers. Python's own generator sees to this itself."""
    if random := sys.modules.get("numpy.random"):
        random.set_bit_generator(random.MT19937())
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
