"""Cuts a process and its children off from the network, leaving them a loopback of their own."""

from __future__ import annotations

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def cut_off_network() -> None:
    """Enter a new network namespace, or raise OSError. Call it between fork and exec."""
    unshare, user, group = ctypes.CDLL(None).unshare, os.geteuid(), os.getegid()
    # Root needs no user namespace, in which it would lose its right to others' files.
    if unshare(_CLONE_NEWNET):
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise OSError("No network namespace could be created.")
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", _IFF_UP))
