"""Finds a home's service by its address file, which is also its lease on the home."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.model.errors import ServiceError, StorageError
from jupyterlab_jobs.storage.layout import STALE_SECONDS, Home
from jupyterlab_jobs.storage.records import find_record
from jupyterlab_jobs.util.disk import is_locked
from jupyterlab_jobs.util.host import host_id


@dataclass(frozen=True)
class Address:
    """Where a running service listens, and how to tell that it is still alive."""

    url: str
    token: str
    pid: int
    host: str
    host_id: str
    version: str
    lock: str  # the name of the file that the service keeps locked
    config: str | None = None


def live_address(home: Home) -> Address | None:
    """Return the service that runs on this host, or None. Raises if another host serves it."""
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
    """Return a lock file for this host alone, since NFS locks may not span hosts."""
    return home.service / f"{purpose}-{host_id()}.lock"
