"""A process that has done the imports, and forks each job's runner, which forks its cell.

It has run no job's code, so each job is as clean as in a new interpreter. It serves one set of
environment variables, and starts anew when a file that it has imported changes.
"""

from __future__ import annotations

import ctypes
import gc
import io
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from jupyterlab_jobs.model.layout import WARM_SECONDS, Launch
from jupyterlab_jobs.model.readings import METRICS_VARIABLE
from jupyterlab_jobs.model.records import from_json, reader_of, to_json
from jupyterlab_jobs.model.results import CellResults
from jupyterlab_jobs.model.spec import JobSpec, Libraries, Private
from jupyterlab_jobs.model.variables import JOB_ID

# No library reads these as it is imported.
_OF_EACH_JOB = (
    JOB_ID,
    METRICS_VARIABLE,
    "JUPYTERLAB_JOBS_ATTEMPT",
    "JUPYTERLAB_JOBS_CHECKPOINTS",
    "PWD",
)


@dataclass(frozen=True)
class Request:
    verb: str
    folder: str
    libraries: Libraries | None  # of a cell that is to be forked
    doorbell: int
    log: int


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


class _Imports:
    def __init__(self) -> None:
        self.environment = dict(os.environ)  # as it was born with
        self.serves_cells = False
        self._libraries: dict[str, str] = {}
        self._versions: dict[str, tuple[int, int] | None] = {}
        self._count = 0

    def suits(self, libraries: Libraries | None) -> bool:
        """A library that the notebook has not imported yet may still be told how to start."""
        has_extra = libraries and not self._libraries.items() <= libraries.loaded.items()
        return not has_extra and all(_version(p) == was for p, was in self._versions.items())

    def load(self, libraries: Libraries | None) -> None:
        gc.disable()
        import_module("jupyterlab_jobs.runner.run")
        for kind in (JobSpec, Launch, Private, CellResults):
            reader_of(kind)
        if libraries:
            import_module("jupyterlab_jobs.runner.cell.worker").warm_up()
            self.serves_cells = True
            self._load_libraries(libraries)
        if len(sys.modules) != self._count:
            self._count = len(sys.modules)
            files = (
                getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]
            )
            paths = {*sys.path[1:], *(file for file in files if isinstance(file, str))}
            self._versions = {path: _version(path) for path in paths} | self._versions
            gc.freeze()
        gc.enable()

    def _load_libraries(self, libraries: Libraries) -> None:
        missing = [module for module in libraries.used if module not in sys.modules]
        with suppress(Exception):  # The job will meet the same error, and show it.
            # The notebook may have found them on a path of its own.
            origins = {top: getattr(find_spec(top), "origin", "") for top in libraries.loaded}
            for module in missing if origins == libraries.loaded else ():
                import_module(module)
        self._libraries |= {k: file for k, file in libraries.loaded.items() if k in sys.modules}


_imports = _Imports()


def next_job(pending: list[str]) -> Request:
    """Returns in each child. `pending` is a request that the process before this one had read."""
    forks = sys.platform == "linux"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN if forks else signal.SIG_DFL)
    with socket.socket(fileno=os.dup(0)) as line:
        line.settimeout(WARM_SECONDS)
        _imports.load(None)
        request = from_json(Request, json.loads(pending[0])) if pending else _receive(line)
        while True:
            if not _imports.suits(request.libraries):
                _start_anew(request)
            _imports.load(request.libraries)
            if not forks or not os.fork():
                break
            os.close(request.doorbell)
            os.close(request.log)
            request = _receive(line)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if forks:
        os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(request.log, descriptor)
    return request


def fork_cell(command: list[str], cwd: Path, env: Mapping[str, str]) -> Forked | None:
    """None unless this process is what that command would start."""
    is_alike = command[0] == sys.executable and _lasting(_imports.environment) == _lasting(env)
    if not (_imports.serves_cells and is_alike):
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


def _receive(line: socket.socket) -> Request:
    try:
        message, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 2)
    except TimeoutError:  # From here on the service cannot send. What it has sent is still served.
        line.shutdown(socket.SHUT_RD)
        return _receive(line)
    if not message:
        os._exit(0)
    verb, folder, libraries = json.loads(message)
    return Request(verb, folder, libraries and from_json(Libraries, libraries), *descriptors)


def _start_anew(request: Request) -> NoReturn:
    for descriptor in (request.doorbell, request.log):
        os.set_inheritable(descriptor, True)
    again = [sys.executable, "-m", "jupyterlab_jobs.runner", "wait", json.dumps(to_json(request))]
    os.execve(sys.executable, again, _imports.environment)


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - there are thousands
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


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
