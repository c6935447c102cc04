"""Holds a sandbox's namespaces until its input ends, then removes the sandbox's folder.

It runs as a script, in a session of its own, so it cleans up after a caller that was killed. The
first line of input lists the mounts. The reply is the id of the sandbox's first process. When that
process ends, the kernel kills all others in the sandbox and drops its mounts and its network.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import traceback
from pathlib import Path

NEW_MOUNTS, NEW_UTS, NEW_IPC = 0x20000, 0x4000000, 0x8000000
NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE, DETACH = 1, 0x20, 0x1000, 0x4000, 0x40000, 2
OPEN_TREE, MOVE_MOUNT, MOUNT_SETATTR = 428, 429, 442
CLONE_TREE, FROM_DESCRIPTOR, EMPTY_PATH, ID_MAP, HERE = 1, 4, 0x1000, 0x100000, -100

libc = ctypes.CDLL(None, use_errno=True)


def call(function, *arguments):
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value)
        for value in arguments
    ]
    if (result := getattr(libc, function)(*converted)) < 0:
        raise OSError(
            ctypes.get_errno(), f"{function}{arguments}: {os.strerror(ctypes.get_errno())}"
        )
    return result


def mount_new(target, kind, options=""):
    call("mount", kind, target, kind, 0, options)


def mount_folder(target, source):
    call("mount", source, target, "", BIND | RECURSIVE, "")


def mount_read_only(target, source):
    call("mount", source, target, "", BIND, "")
    call("mount", "", target, "", REMOUNT | BIND | READ_ONLY, "")


def mount_as_user(target, source, uid):
    """Root's files show as the user's, and the reverse: one person owns both sides of a disk."""
    with subprocess.Popen(
        ["cat"],
        stdin=subprocess.PIPE,
        preexec_fn=lambda: call("unshare", NEW_USERS),  # noqa: PLW1509
    ) as holder:
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{holder.pid}/{name}").write_text(f"0 {uid} 1")
        mapping = os.open(f"/proc/{holder.pid}/ns/user", os.O_RDONLY)
    tree = call("syscall", OPEN_TREE, HERE, source, CLONE_TREE | os.O_CLOEXEC)
    change = struct.pack("4Q", ID_MAP, 0, 0, mapping)
    call("syscall", MOUNT_SETATTR, tree, "", EMPTY_PATH, change, len(change))
    call("syscall", MOVE_MOUNT, tree, "", HERE, target, FROM_DESCRIPTOR)


MOUNTS = {
    "new": mount_new,
    "folder": mount_folder,
    "read-only": mount_read_only,
    "as-user": mount_as_user,
}


def isolate(root, hostname, mounts):
    call("unshare", NEW_MOUNTS | NEW_NETWORK | NEW_UTS | NEW_IPC)
    call("mount", "", "/", "", RECURSIVE | PRIVATE, "")
    mount_new("/proc", "proc")
    socket.sethostname(hostname)
    # With 127.0.0.1 alone, getaddrinfo takes the machine to have no IPv4.
    loopback = "link set lo up\naddress add 127.0.0.2/8 dev lo\n"
    subprocess.run(["ip", "-batch", "-"], input=loopback, text=True, check=True)
    mount_folder(root, root)
    for how, far_path, *details in mounts:
        target = root / far_path.lstrip("/")
        target.mkdir(parents=True, exist_ok=True)
        MOUNTS[how](target, *details)
    # Not chroot, under which the kernel refuses the user namespaces that containers need.
    os.chdir(root)
    call("pivot_root", ".", ".")
    call("umount2", ".", DETACH)
    os.chdir("/")


def be_first_process(root, plan, ready):
    try:
        isolate(root, **plan)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.write(ready, b".")
        os.execvp("head", ["head", "-c1"])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(folder):
    try:
        plan = json.loads(sys.stdin.readline() or sys.exit())
        call("unshare", NEW_PIDS)
        waiting, ready = os.pipe()
        if not (first := os.fork()):
            be_first_process(folder / "root", plan, ready)
        os.close(ready)
        try:
            if os.read(waiting, 1):
                print(first, flush=True)
        finally:
            os.waitpid(first, 0)
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
