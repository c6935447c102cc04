"""A process that has done the imports, and forks each job's runner, which forks its cell.

It has run no job's code, so each job is as clean as in a new interpreter. It serves one set of
environment variables, and starts anew when a file that it has imported changes. Between
cells it keeps a spare runner and cell forked, which have run nothing either.
"""

from __future__ import annotations

import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import NoReturn

from jupyterlab_jobs.model.results import CellResults
from jupyterlab_jobs.model.spec import JobSpec, Libraries, Private
from jupyterlab_jobs.runner import forking
from jupyterlab_jobs.storage.layout import FORKSERVER_IDLE_SECONDS, Launch
from jupyterlab_jobs.storage.records import from_json, reader_of, to_json
from jupyterlab_jobs.util.host import IS_LINUX

_LULL_SECONDS = 0.2


@dataclass(frozen=True)
class Request:
    verb: str
    folder: str
    libraries: Libraries | None  # of a cell that is to be forked
    notify_pipe: int
    log: int

    def close(self) -> None:
        os.close(self.notify_pipe)
        os.close(self.log)


class _Imports:
    def __init__(self) -> None:
        self.environment = dict(os.environ)  # as it was born with
        self._libraries: dict[str, str] = {}
        self._versions: dict[str, tuple[int, int] | None] = {}
        self._count = 0

    def suits(self, libraries: Libraries | None) -> bool:
        """A library that the notebook has not imported yet may still be told how to start."""
        has_extra = libraries and not self._libraries.items() <= libraries.loaded.items()
        return not has_extra and all(_version(p) == was for p, was in self._versions.items())

    def load(self, libraries: Libraries | None) -> bool:
        """Whether anything was imported."""
        gc.disable()
        import_module("jupyterlab_jobs.runner.run")
        import_module("jupyterlab_jobs.runner.unsent.seccomp").is_available()
        for kind in (JobSpec, Launch, Private, CellResults):
            reader_of(kind)
        if libraries:
            import_module("jupyterlab_jobs.runner.cell.worker").warm_up()
            self._load_libraries(libraries)
        if has_grown := len(sys.modules) != self._count:
            self._count = len(sys.modules)
            files = (
                getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()]
            )
            paths = {*sys.path[1:], *(file for file in files if isinstance(file, str))}
            self._versions = {path: _version(path) for path in paths} | self._versions
            gc.freeze()
        gc.enable()
        return has_grown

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
    with socket.socket(fileno=os.dup(0)) as line:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _imports.load(None)
        request = from_json(Request, json.loads(pending[0])) if pending else _receive(line)
        if IS_LINUX:
            request = _serve(line, request)
    for descriptor in (1, 2):
        os.dup2(request.log, descriptor)
    return request


def _serve(line: socket.socket, request: Request) -> Request:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    spare: socket.socket | None = None
    while True:
        if not _imports.suits(request.libraries):
            _start_anew(line, request)
        has_grown = _imports.load(request.libraries)
        is_taken = spare and not has_grown and _hand_over(spare, request)
        if spare:
            spare.close()
        if not is_taken and not os.fork():
            _become_runner(line, request.libraries, request.close)
            return request
        request.close()
        spare = None
        # After a lull, so that it takes no time from this job, nor from a burst of them.
        if request.libraries and not select.select([line], [], [], _LULL_SECONDS)[0]:
            spare, theirs = socket.socketpair()
            with theirs:
                if not os.fork():
                    spare.close()
                    _become_runner(line, request.libraries, theirs.close)
                    return _receive(theirs, patience=None)
        request = _receive(line)


def _become_runner(
    line: socket.socket, libraries: Libraries | None, let_go: Callable[[], None]
) -> None:
    line.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    if libraries:
        forking.fork_ahead(_imports.environment, let_go)


def _hand_over(spare: socket.socket, request: Request) -> bool:
    with suppress(OSError):  # Somebody ended it as it waited.
        message = json.dumps([request.verb, request.folder, None]).encode()
        return bool(socket.send_fds(spare, [message], [request.notify_pipe, request.log]))
    return False


def _receive(line: socket.socket, patience: float | None = FORKSERVER_IDLE_SECONDS) -> Request:
    if not select.select([line], [], [], patience)[0]:
        line.shutdown(socket.SHUT_RD)  # The service cannot send now. What it has sent is served.
    message, descriptors, _, _ = socket.recv_fds(line, 1 << 16, 2)
    if not message:
        os._exit(0)
    verb, folder, libraries = json.loads(message)
    return Request(verb, folder, libraries and from_json(Libraries, libraries), *descriptors)


def _start_anew(line: socket.socket, request: Request) -> NoReturn:
    os.dup2(line.fileno(), 0)
    for descriptor in (request.notify_pipe, request.log):
        os.set_inheritable(descriptor, True)
    again = [sys.executable, "-m", "jupyterlab_jobs.runner", "wait", json.dumps(to_json(request))]
    os.execve(sys.executable, again, _imports.environment)


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - there are thousands
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
