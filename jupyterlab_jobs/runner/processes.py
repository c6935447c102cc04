"""Finds and ends the processes of one job, those that left its session included."""

from __future__ import annotations

import ctypes
import os
import resource
import signal
import socket
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from jupyterlab_jobs.model.envvars import JOB_ID
from jupyterlab_jobs.util.host import IS_LINUX

_PR_SET_CHILD_SUBREAPER = 36
_PROC = Path("/proc")


class _Process(NamedTuple):
    pid: int
    parent: int
    marked: bool


class ProcessTree:
    """The runner's descendants, and where they can slip away, whatever carries the job's id.

    On Linux a runner adopts orphans, so a daemon remains its descendant. Elsewhere, and once the
    runner is dead, the id in a process's environment is what shows that the job started it.
    """

    def __init__(self, mark: str, variable: str = JOB_ID, *, has_engine: bool = False) -> None:
        self._mark = f"{variable}={mark}".encode()
        self._adopts = False
        # A container's helpers, or a launcher, must outlive the work that is under them.
        self.has_engine = has_engine

    def adopt_orphans(self) -> None:
        if IS_LINUX:
            self._adopts = ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0

    def members(self, *, everything: bool = False) -> list[int]:
        """Parents first: a shell that saw its child die would go on to its next command."""
        if self._adopts and not self.has_engine and not _has_children():
            return []  # and all of /proc need not be read
        children: dict[int, list[int]] = defaultdict(list)
        parents: dict[int, int] = {}
        pending = [os.getpid()] if everything or not self.has_engine else []
        for process in self._from_proc() if IS_LINUX else self._from_ps():
            children[process.parent].append(process.pid)
            parents[process.pid] = process.parent
            if process.marked:
                pending.append(process.pid)
        found: set[int] = set()
        while pending:
            found.add(pid := pending.pop())
            pending += children.pop(pid, [])
        return sorted(found - {os.getpid()}, key=lambda pid: _depth(pid, parents))

    def send(self, number: signal.Signals, *, everything: bool = False) -> bool:
        """Signal every member. False if there was none that we may signal."""
        reached = False
        for pid in self.members(everything=everything):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, number)
                reached = True
        return reached

    def kill(self, patience: float = 60) -> bool:
        """Kill until none is left, since one may fork meanwhile. False if some would not die."""
        deadline = time.monotonic() + patience
        while self.send(signal.SIGKILL, everything=True):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return True

    def _from_proc(self) -> Iterator[_Process]:
        for entry in os.scandir(_PROC):
            if not entry.name.isdigit():
                continue
            with suppress(OSError, ValueError, IndexError):  # It ended as we read.
                fields = Path(entry.path, "stat").read_bytes().rpartition(b")")[2].split()
                state, parent, threads = fields[0], int(fields[1]), int(fields[17])
                # A zombie with threads left is still letting go of its memory and its GPU.
                if state != b"Z" or threads > 1:
                    yield _Process(int(entry.name), parent, self._is_marked(entry.path))

    def _is_marked(self, folder: str) -> bool:
        if self._adopts and not self.has_engine:
            return False
        try:
            return self._mark in Path(folder, "environ").read_bytes().split(b"\0")
        except OSError:
            return False

    def _from_ps(self) -> Iterator[_Process]:
        command = ["ps", "-xwwE", "-o", "pid=,ppid=,stat=,command="]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as listing:
            lines = listing.communicate()[0].splitlines()
        for pid, parent, state, *words in map(bytes.split, lines):
            if int(pid) != listing.pid and not state.startswith(b"Z"):
                is_marked = self._mark in words or self._is_in_our_session(int(pid))
                yield _Process(int(pid), int(parent), is_marked)

    def _is_in_our_session(self, pid: int) -> bool:
        """macOS hides the variables of its own programs, such as `sleep`."""
        with suppress(OSError):
            return not self.has_engine and os.getsid(pid) == os.getpid()
        return False


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _depth(pid: int, parents: dict[int, int]) -> int:
    line = set()  # An id may be reused during the listing, which can make a ring.
    while pid in parents and pid not in line:
        line.add(pid)
        pid = parents[pid]
    return len(line)


def reaped() -> Iterator[tuple[int, int, resource.struct_rusage]]:
    """The id, the return code and the consumption of each child that has ended."""
    with suppress(ChildProcessError):
        while (ended := os.wait4(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1]), ended[2]


def set_apart(then: Callable[[], None] | None = None) -> None:
    """Its `kill 0` must not reach us. It stays in our session, by which PBS knows a job."""
    os.setpgid(0, 0)
    if then:
        then()


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def out_of_memory_kills() -> int:
    """How many processes the system has killed for memory since it started."""
    with suppress(OSError):
        for line in (_PROC / "vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0
