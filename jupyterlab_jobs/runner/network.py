"""Takes the network away from a process and all that it starts, but for a loopback of its own."""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

REFUSAL = (
    "--no-internet needs Linux with user namespaces, which this account cannot make where the job "
    "runs. Ask for them to be allowed, or run it in an --image, whose engine cuts the network."
)


def cut() -> None:
    """Call between fork and exec. Raises if it could not be done."""
    unshare, user, group = ctypes.CDLL(None).unshare, os.geteuid(), os.getegid()
    # Root needs no user namespace, in which it would lose its right to others' files.
    if unshare(_CLONE_NEWNET):
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError(REFUSAL)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
