"""How a home's service is found: its address file, which is also its lease on the home."""

from __future__ import annotations

import fcntl
import os
import time
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.model.errors import ServiceError, StorageError
from jupyterlab_jobs.model.host import host_id
from jupyterlab_jobs.model.layout import STALE_SECONDS, Home
from jupyterlab_jobs.model.records import find_record


@dataclass(frozen=True)
class Address:
    url: str
    token: str
    pid: int
    host: str
    host_id: str
    version: str
    lock: str  # the name of the file that the service keeps locked
    config: str | None = None


def live_address(home: Home) -> Address | None:
    """The service that runs on this host, if there is one. Raises if another host has the home."""
    try:
        address = find_record(Address, home.address)
        age = time.time() - home.address.stat().st_mtime
    except (StorageError, FileNotFoundError):
        return None
    if address is None:
        return None
    if address.host_id == host_id():
        # Not by process id or port: after a crash those may be somebody else's.
        return address if is_locked(home.service / address.lock) else None
    if age > STALE_SECONDS:
        return None
    raise ServiceError(
        f"The jobs in {home.root} are served from the host {address.host}. Work there, or run "
        "`jupyter jobs service stop` there, or set JUPYTERLAB_JOBS_HOME to another folder. "
        f"If that host is gone, try again in {STALE_SECONDS - int(age)} s."
    )


def lock_path(home: Home, purpose: str) -> Path:
    """Locks are per host, since those on a network file system cannot be trusted to span hosts."""
    return home.service / f"{purpose}-{host_id()}.lock"


def lock(path: Path, operation: int) -> int | None:
    """Take an `flock`, which lasts until the descriptor is closed. None if it is taken."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, operation)
    except BaseException as error:
        os.close(descriptor)
        if isinstance(error, BlockingIOError):
            return None
        raise
    return descriptor


def is_locked(path: Path) -> bool:
    descriptor = lock(path, fcntl.LOCK_SH | fcntl.LOCK_NB)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is None
