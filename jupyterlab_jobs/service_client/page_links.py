"""Links to a job's page in JupyterLab. Each Jupyter server records its address while it runs."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jupyterlab_jobs.model.errors import StorageError
from jupyterlab_jobs.storage.layout import Home
from jupyterlab_jobs.storage.records import read_record, write_record

PAGE_PATH = "jupyterlab-jobs/jobs/"


@dataclass(frozen=True)
class _ServerRecord:
    """A running Jupyter server, and the home whose jobs it shows."""

    url: str
    home: str
    host: str
    pid: int


def announce_server(url: str) -> None:
    """Record this server's address. `url` ends with a slash, and holds no token."""
    record = _ServerRecord(url, str(Home.default().root), socket.gethostname(), os.getpid())
    with suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        write_record(_own_record(), record)


def withdraw_server() -> None:
    with suppress(OSError):
        _own_record().unlink()


def page_url(home: Home, job_id: str) -> str | None:
    """Return a job's page on the server that was last started or opened in a browser."""
    found = []
    for path in _folder().glob("jobs-server-*.json"):
        with suppress(OSError, StorageError):
            record = read_record(_ServerRecord, path)
            if (record.home, record.host) == (str(home.root), socket.gethostname()):
                os.kill(record.pid, 0)  # sends nothing, and raises if it is gone
                found.append((path.stat().st_mtime, record.url))
    return f"{max(found)[1]}{PAGE_PATH}{job_id}" if found else None


def _own_record() -> Path:
    return _folder() / f"jobs-server-{os.getpid()}.json"


def _folder() -> Path:
    from jupyter_core.paths import jupyter_runtime_dir

    return Path(jupyter_runtime_dir())
