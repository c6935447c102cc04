"""The line between a job's runner and one of its workers. Each proves it has the token."""

from __future__ import annotations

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
from jupyterlab_jobs.model.distributed import Rendezvous
from jupyterlab_jobs.storage.records import to_json
from jupyterlab_jobs.util.framing import decode_frame, encode_frame

Message = dict[str, Any]

_HANDSHAKE_SECONDS = 5
_STUCK_SECONDS = 120
# A node that loses its power closes nothing. This finds it out in two minutes.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 30,
    "TCP_KEEPINTVL": 10,
    "TCP_USER_TIMEOUT": 1000 * _STUCK_SECONDS,
    "TCP_NODELAY": 1,
}


class LinkClosedError(Exception):
    pass


@dataclass
class Link:
    peer: str
    own: str  # this end's address
    _connection: Connection

    @classmethod
    def accept(cls, listener: socket.socket, token: str) -> Link | None:
        with suppress(OSError, EOFError, AuthenticationError, AssertionError):
            return cls._over(listener.accept()[0], token, (deliver_challenge, answer_challenge))
        return None

    @classmethod
    def dial(cls, invitation: Rendezvous) -> Link:
        causes = []
        for host in invitation.hosts:
            try:
                line = socket.create_connection((host, invitation.port), 20)
                steps = (answer_challenge, deliver_challenge)
                return cls._over(line, invitation.token, steps, patience=_STUCK_SECONDS)
            except (OSError, EOFError, AuthenticationError, AssertionError) as error:
                causes.append(f"{host}:{invitation.port} ({error or 'closed'})")
        raise LinkClosedError(
            f"{socket.gethostname()} cannot reach the job's first node at {', '.join(causes)}. "
            "The nodes must be able to connect to each other on any port."
        )

    @classmethod
    def _over(
        cls, line: socket.socket, token: str, steps: Any, patience: int = _HANDSHAKE_SECONDS
    ) -> Link:
        def give_up_after(seconds: int) -> None:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                line.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

        with line:
            line.setblocking(True)
            line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEP_ALIVE.items():
                if hasattr(socket, name):
                    line.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
            connection: Connection = Connection(os.dup(line.fileno()))
            give_up_after(patience)
            for step in steps:
                step(connection, token.encode())
            give_up_after(_STUCK_SECONDS)
            peer, own = (end[0].removeprefix("::ffff:") for end in _ends(line))
            return cls(peer, own, connection)

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send(self, kind: str, data: bytes = b"", /, **keys: Any) -> None:
        """If the other end is gone, the next `receive` says so."""
        try:
            self._connection.send_bytes(encode_frame({"type": kind, **to_json(keys)}, data))
        except OSError:  # Half a message may have gone, so no other must follow.
            with suppress(OSError), socket.socket(fileno=os.dup(self.fileno())) as line:
                line.shutdown(socket.SHUT_RDWR)

    def receive(self) -> tuple[Message, bytes]:
        try:
            return decode_frame(self._connection.recv_bytes())
        except (OSError, EOFError):
            raise LinkClosedError from None

    def wait(self) -> tuple[Message, bytes]:
        """However long the other end has other work."""
        self._connection.poll(None)
        return self.receive()

    def send_chunks(self, store: BlobStore, refs: Iterable[str]) -> None:
        for ref in refs:
            data = store.read_chunk(ref)
            self.send("chunk", data, ref=ref, portable=portable_digest(data))


def _ends(line: socket.socket) -> tuple[Any, Any]:
    return line.getpeername(), line.getsockname()
