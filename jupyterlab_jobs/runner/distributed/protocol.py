"""The TCP connection between the coordinator and a worker, and what is sent over it.

A worker says `hello`, gets its `config`, fetches chunks, and says `ready`. When all are ready they
get `go`. They report on their ranks until they get `end`, and then send their `results`.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from jupyterlab_jobs.blobs import BlobStore, portable_digest
from jupyterlab_jobs.model.distributed import Rendezvous, WorkerGroup
from jupyterlab_jobs.model.spec import JobSpec, Private
from jupyterlab_jobs.storage.layout import Launch
from jupyterlab_jobs.storage.records import to_json
from jupyterlab_jobs.util.framing import decode_frame, encode_frame

Message = dict[str, Any]

_HANDSHAKE_SECONDS = 5
_STUCK_SECONDS = 120
# A node that loses power closes no connection. These options notice it within two minutes.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_USER_TIMEOUT": 1000 * _STUCK_SECONDS,
    "TCP_NODELAY": 1,
}


class LinkClosedError(Exception):
    """The other end is gone, or could not be reached."""


@dataclass
class WorkerLink:
    """One end of the connection. Each side proves that it has the job's token."""

    peer: str
    own: str  # this end's address
    _connection: Connection

    @classmethod
    def accept(cls, listener: socket.socket, token: str) -> WorkerLink | None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            return cls._handshake(
                listener.accept()[0], token, (deliver_challenge, answer_challenge)
            )
        return None

    @classmethod
    def connect(cls, rendezvous: Rendezvous) -> WorkerLink:
        causes = []
        for host in rendezvous.hosts:
            try:
                sock = socket.create_connection((host, rendezvous.port), 20)
                steps = (answer_challenge, deliver_challenge)
                return cls._handshake(sock, rendezvous.token, steps, timeout=_STUCK_SECONDS)
            except (OSError, EOFError, AuthenticationError, AssertionError) as error:
                causes.append(f"{host}:{rendezvous.port} ({error or 'closed'})")
        raise LinkClosedError(
            f"{socket.gethostname()} cannot reach the job's first node at {', '.join(causes)}. "
            "The nodes must be able to connect to each other on any port."
        )

    @classmethod
    def _handshake(
        cls, sock: socket.socket, token: str, steps: Any, timeout: int = _HANDSHAKE_SECONDS
    ) -> WorkerLink:
        def set_timeout(seconds: int) -> None:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

        with sock:
            sock.setblocking(True)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            connection: Connection = Connection(os.dup(sock.fileno()))
            set_timeout(timeout)
            for step in steps:
                step(connection, token.encode())
            set_timeout(_STUCK_SECONDS)
            peer, own = sock.getpeername()[0], sock.getsockname()[0]
            return cls(peer.removeprefix("::ffff:"), own.removeprefix("::ffff:"), connection)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, kind: str, data: bytes = b"", /, **keys: Any) -> None:
        """Send a message. If the other end is gone, the next `receive` raises."""
        try:
            self._connection.send_bytes(encode_frame({"type": kind, **to_json(keys)}, data))
        except OSError:  # Half a message may have gone, so no other must follow.
            with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as sock:
                sock.shutdown(socket.SHUT_RDWR)

    def receive(self) -> tuple[Message, bytes]:
        try:
            return decode_frame(self._connection.recv_bytes())
        except (OSError, EOFError):
            raise LinkClosedError from None

    def wait(self) -> tuple[Message, bytes]:
        """Receive a message, with no limit on how long the other end may take to send it."""
        self._connection.poll(None)
        return self.receive()

    def send_chunks(self, store: BlobStore, refs: Iterable[str]) -> None:
        for ref in refs:
            data = store.read_chunk(ref)
            self.send("chunk", data, ref=ref, portable=portable_digest(data))


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


@dataclass(frozen=True)
class WorkerConfig:
    """The first message to a worker, which describes the job."""

    spec: JobSpec
    launch: Launch
    private: Private
    group: WorkerGroup
    root: str  # the job's working folder
    marker: str  # a file beside it. A worker that can see this file shares that folder
    sizes: dict[str, int]  # of the chunks that the job needs


@dataclass(frozen=True)
class Topology:
    """Where the workers are, which each is told once all are ready."""

    addresses: list[str]  # by worker
    port: int  # a free one on worker 0
    secret: str
