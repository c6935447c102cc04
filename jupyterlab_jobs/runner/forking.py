"""A cell's process that is forked from its runner-to-be, and has its shell ready ahead."""

from __future__ import annotations

import ctypes
import gc
import io
import json
import os
import signal
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from jupyterlab_jobs.model.envvars import JOB_ID
from jupyterlab_jobs.model.events import METRICS_VARIABLE
from jupyterlab_jobs.runner.unsent import seccomp
from jupyterlab_jobs.storage.layout import Home

# No library reads these as it is imported.
_OF_EACH_JOB = (
    JOB_ID,
    METRICS_VARIABLE,
    "JUPYTERLAB_JOBS_ATTEMPT",
    "JUPYTERLAB_JOBS_CHECKPOINTS",
    "PWD",
)


@dataclass
class Forked:
    """As much of a `Popen` as a runner uses."""

    pid: int
    stdout: io.FileIO
    stderr: io.FileIO
    returncode: int | None = None


@dataclass(frozen=True)
class _Waiting:
    pid: int
    line: socket.socket
    environment: dict[str, str]


_waiting: list[_Waiting] = []


def fork_ahead(environment: Mapping[str, str], let_go: Callable[[], None]) -> None:
    """`environment` is what this process was born with. The child calls `let_go`, and stays."""
    ours, theirs = socket.socketpair()
    if not (pid := os.fork()):
        ours.close()
        let_go()
        _be_cell(theirs)
    theirs.close()
    _waiting.append(_Waiting(pid, ours, _lasting(environment)))


def start_forked(
    command: list[str], cwd: Path, env: Mapping[str, str], listen: Callable[[int], None] | None
) -> Forked | None:
    """None unless the process that waits is what that command would start.

    With `listen`, it has its calls intercepted, and that is given the listener.
    """
    if not (_waiting and (command[0], _lasting(env)) == (sys.executable, _waiting[0].environment)):
        return None
    (out, their_out), (err, their_err) = os.pipe(), os.pipe()
    pipes = io.FileIO(out), io.FileIO(err)
    variables = {name: env[name] for name in _OF_EACH_JOB}
    plan = json.dumps([command[-1], str(cwd), variables, bool(listen)])
    try:
        socket.send_fds(_waiting[0].line, [plan.encode()], [their_out, their_err])
        if listen:
            listen(socket.recv_fds(_waiting[0].line, 1, 1)[1][0])
    except (OSError, IndexError):  # Somebody ended it as it waited.
        return None
    finally:
        os.close(their_out)
        os.close(their_err)
    (cell := _waiting.pop()).line.close()
    return Forked(cell.pid, *pipes)


def dismiss() -> None:
    """Or it would be taken for a process of the job."""
    while _waiting:
        (cell := _waiting.pop()).line.close()
        with suppress(ChildProcessError):
            os.waitpid(cell.pid, 0)


def _be_cell(line: socket.socket) -> NoReturn:
    os.setpgid(0, 0)
    # Whoever started the service may have had them ignored.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    worker = import_module("jupyterlab_jobs.runner.cell.worker")
    gc.disable()
    shell = worker.create_shell(str(Home(Path.cwd()).drafts / "ipython"))
    _draw_new_seeds()
    with line:
        message, pipes, _, _ = socket.recv_fds(line, 1 << 16, 2)
        if not message:
            os._exit(0)
        scratch, cwd, variables, is_intercepted = json.loads(message)
        if is_intercepted:
            socket.send_fds(line, [b"."], [listener := seccomp.install()])
            os.close(listener)
    _mark_as(variables[JOB_ID])
    os.environ.update(variables)
    os.chdir(cwd)
    for descriptor, pipe in enumerate(pipes, 1):
        os.dup2(pipe, descriptor)
        os.close(pipe)
    # The old ones remember that they wrote to a file.
    sys.stdout = sys.__stdout__ = _unbuffered(1)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _unbuffered(2)  # type: ignore[misc]
    worker.main(scratch, shell)
    sys.exit(0)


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
