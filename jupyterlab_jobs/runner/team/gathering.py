"""Starts a job's workers by the engine's own means, and takes their calls."""

from __future__ import annotations

import ipaddress
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from jupyterlab_jobs.model.distributed import Rendezvous
from jupyterlab_jobs.runner.piping import Poller
from jupyterlab_jobs.runner.processes import reaped, set_apart
from jupyterlab_jobs.runner.team.link import Link, LinkClosedError, Message
from jupyterlab_jobs.storage.layout import JobFolder, Launch
from jupyterlab_jobs.storage.records import write_record

_JOINING_SECONDS = 600  # from the first worker's call to the last one's
_LEAVING_SECONDS = 10
_LAST_WORDS = 600


@dataclass(eq=False)
class Member:
    index: int
    link: Link
    node: str
    ready: Message | None = None  # what it said when it was set up
    exit_code: int | None = None  # its launcher's
    results: Message | None = None
    is_connected: bool = True
    sample: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"Worker {self.index} on {self.node}"


class Gathering:
    """`hear` gets a `hello` of each worker first, and a `lost` if its link closes."""

    def __init__(
        self,
        poller: Poller,
        folder: JobFolder,
        launch: Launch,
        count: int,
        hear: Callable[[Member, Message, bytes], None],
    ) -> None:
        self.members: dict[int, Member] = {}
        self.expected = count + launch.has_guests  # The first guest says how many there are.
        self._poller = poller
        self._folder = folder
        self._hear = hear
        self._token = secrets.token_hex(32)
        self._last_call = float("inf")
        self._starters: dict[int, tuple[subprocess.Popen[bytes], Path]] = {}
        is_spread = bool(launch.starters)
        self._listener = _listen("" if is_spread else "127.0.0.1")
        poller.add(self._listener.fileno(), self._accept)
        hosts = [*[socket.gethostname()] * is_spread, "127.0.0.1"]
        port = self._listener.getsockname()[1]
        write_record(
            folder.rendezvous, Rendezvous(hosts, port, self._token, launch.home), sync=True
        )
        own = range(count if launch.has_guests or not is_spread else 0)
        for command in (*(_join_here(folder, index) for index in own), *launch.starters):
            self._start(command)

    @property
    def connected(self) -> list[Member]:
        return [member for member in self.members.values() if member.is_connected]

    @property
    def is_complete(self) -> bool:
        members = self.members.values()
        return len(members) >= self.expected and all(member.ready for member in members)

    def trouble(self) -> str | None:
        """Why some worker will never call."""
        ended = self._reap()
        if len(self.members) >= self.expected:
            return None
        for process, log in ended:
            said = " ".join(log.read_text(errors="replace").split())[-_LAST_WORDS:]
            return f"Its workers could not all be started: {said or f'exit {process.returncode}.'}"
        if time.monotonic() > self._last_call:
            return (
                f"Only {len(self.members)} of its {self.expected} workers came up in "
                f"{_JOINING_SECONDS // 60} minutes."
            )
        return None

    def addresses(self, count: int) -> list[str]:
        """At which the first `count` workers reach each other."""
        links = [self.members[index].link for index in range(count)]
        ours = next((link.own for link in links if not is_loopback(link.peer)), "127.0.0.1")
        return [ours if is_loopback(link.peer) else link.peer for link in links]

    def close(self) -> None:
        """A worker ends its processes and leaves when its link closes."""
        self._poller.remove(self._listener.fileno())
        self._listener.close()
        self._folder.rendezvous.unlink(missing_ok=True)
        is_expected = len(self.members) >= self.expected
        for member in self.connected:
            self._disconnect(member)
        deadline = time.monotonic() + (_LEAVING_SECONDS if is_expected else 1)
        while self._starters and time.monotonic() < deadline:
            self._reap()
            time.sleep(0.005)

    def _start(self, command: list[str]) -> None:
        path = self._folder.scratch / f"starter-{len(self._starters)}.log"
        with path.open("wb") as log:
            process = subprocess.Popen(
                command,
                cwd=Path(__file__).parents[3],  # where our package is
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=set_apart,  # noqa: PLW1509 - the runner has no threads
            )
        self._starters[process.pid] = (process, path)

    def _reap(self) -> list[tuple[subprocess.Popen[bytes], Path]]:
        ended = []
        for pid, returncode, _ in reaped():
            if starter := self._starters.pop(pid, None):
                starter[0].returncode = returncode
                ended.append(starter)
                os.write(sys.stderr.fileno(), starter[1].read_bytes())
        return ended

    def _accept(self) -> None:
        if not (link := Link.accept(self._listener, self._token)):
            return
        try:
            hello, _ = link.receive()
        except LinkClosedError:
            return
        if hello["index"] in self.members:
            link.close()
            return
        member = self.members[hello["index"]] = Member(hello["index"], link, hello["node"])
        self.expected = max(self.expected, 1 + hello["guests"])
        self._last_call = min(self._last_call, time.monotonic() + _JOINING_SECONDS)
        self._poller.add(link.fileno(), partial(self._read, member))
        self._hear(member, hello, b"")

    def _read(self, member: Member) -> None:
        try:
            message, data = member.link.receive()
        except LinkClosedError:
            self._disconnect(member)
            message, data = {"type": "lost"}, b""
        self._hear(member, message, data)

    def _disconnect(self, member: Member) -> None:
        member.is_connected = False
        self._poller.remove(member.link.fileno())
        member.link.close()


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def _listen(host: str) -> socket.socket:
    if not host and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((host, 0))


def _join_here(folder: JobFolder, index: int) -> list[str]:
    """A bundle of our code is a folder with a `__main__`, which adds what it brought along."""
    code = Path(__file__).parents[3]
    start = [str(code)] if (code / "__main__.py").exists() else ["-m"]
    arguments = ["jupyterlab_jobs.runner", "join", str(folder.rendezvous), str(index)]
    return [sys.executable, *start, *arguments]
